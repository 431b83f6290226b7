"""From a checkpoint to a transformers model. transformers is handed the config and the tensors,
and never the folder, in which it might find code or pickles."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from leadout.backends.torch.traits import one_line
from leadout.checkpoints import Checkpoint
from leadout.checkpoints.files import quoted
from leadout.checkpoints.folder import FolderCheckpoint
from leadout.checkpoints.multimodal import text_names
from leadout.errors import LeadoutError
from leadout.machine import format_bytes

# These config keys can make transformers download and run code, so they are removed.
_CODE_KEYS = ("attn_implementation", "experts_implementation", "fusion_config", "auto_map")
_UNSTORED_WEIGHTS = 1 << 24  # allows for computed tables, such as sinusoidal positions


def open_device(name: str | None) -> torch.device:
    """The device, with its index, after a check that it works."""
    try:
        probe = torch.zeros(1, device=name or "cpu")
        probe.item()
    except Exception as error:  # each kind of device fails in its own way
        raise LeadoutError(
            f"device {quoted(name)} cannot be used ({one_line(error)}); "
            "install a build of torch that supports it, or leave device out"
        ) from None
    return probe.device


def require_device_memory(name: str, needed: int, device: torch.device) -> None:
    if device.type == "cuda" and needed > (free := torch.cuda.mem_get_info(device)[0]):
        raise LeadoutError(
            f"{name} needs {format_bytes(needed)} on {device}, but {format_bytes(free)} is free; "
            "choose a smaller model, or quantize it with transformers and pass it to leadout.load"
        )


def model_class(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """The class that runs a checkpoint, and its config. No weights are fetched."""
    if checkpoint.is_quantized:
        # transformers would fetch and run kernels from the hub, or take four times the memory.
        raise LeadoutError(
            f"{checkpoint.name} is quantized, and torch runs only unquantized weights; "
            "leave out backend to run it natively, or use a BF16 version"
        )
    config = _config(checkpoint, checkpoint.config)
    classes: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if config.is_encoder_decoder:
        classes = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    # A multimodal wrapper, which transformers runs only with images.
    if type(config) not in classes:
        config = _config(checkpoint, checkpoint.text_config)
    if type(config) not in classes:
        raise LeadoutError(
            f"{checkpoint.name} is a {config.model_type} model, which does not write text from "
            "text; choose a causal or encoder-decoder language model"
        )
    chosen = classes[type(config)]
    if chosen.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    return chosen, config


def _config(checkpoint: Checkpoint, values: Mapping[str, Any]) -> Any:
    kind = values.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise LeadoutError(
            f"{checkpoint.name}: transformers {transformers.__version__} does not know "
            f"model_type = {quoted(kind)}; upgrade it, or choose another model"
        )
    with _blaming(checkpoint):
        return transformers.CONFIG_MAPPING[kind].from_dict(_without_code(values))


def open_module(checkpoint: Checkpoint, device: torch.device, float32: bool = False) -> Any:
    chosen, config = model_class(checkpoint)
    assert isinstance(checkpoint, FolderCheckpoint)
    entries = checkpoint.stored_entries
    with _blaming(checkpoint):
        files = {file: load_file(file) for file in checkpoint.weight_files}
        tensors = {name: files[entry.file][name] for name, entry in entries.items()}
        # The text model was taken out of a multimodal wrapper, so its tensors are renamed.
        if config.model_type != checkpoint.config["model_type"]:
            names = text_names(checkpoint.config, tensors)
            tensors = {ours: tensors[name] for name, ours in names.items()}
        _require_sizes(checkpoint.name, chosen, config, tensors)
        module, report = chosen.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=torch.float32 if float32 else _stored_dtype(tensors),
            generation_config=transformers.GenerationConfig(),
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        if report["missing_keys"]:
            raise _mismatch(checkpoint.name, f"has no tensor {min(report['missing_keys'])}")
        if report["mismatched_keys"]:
            name, stored, wanted = min(report["mismatched_keys"])
            cause = f"has {name} in shape {list(stored)}, not {list(wanted)}"
            raise _mismatch(checkpoint.name, cause)
        return module.to(device)


def _stored_dtype(tensors: Mapping[str, torch.Tensor]) -> torch.dtype:
    floats = (tensor for tensor in tensors.values() if tensor.is_floating_point())
    return max(floats, key=torch.numel).dtype


def _require_sizes(
    name: str, chosen: Any, config: Any, tensors: Mapping[str, torch.Tensor]
) -> None:
    """Refuse a config that is larger than its weights: transformers would allocate the rest."""
    if getattr(config.get_text_config(), "num_hidden_layers", 0) > len(tensors):
        raise _mismatch(name, "has too few tensors for the count of layers")
    with torch.device("meta"):
        wanted = chosen(config).num_parameters()
    stored = sum(map(torch.numel, tensors.values()))
    if wanted > 2 * stored + _UNSTORED_WEIGHTS:
        raise _mismatch(name, f"has {stored:,} weights, not the {wanted:,}")


def _mismatch(name: str, cause: str) -> LeadoutError:
    return LeadoutError(
        f"{name} {cause}, which its config calls for; "
        "use the config and weights of one and the same model"
    )


def _without_code(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_code(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if value.keys() == {"__float__"}:  # how transformers writes an infinity in JSON
        return float(value["__float__"])
    return {
        key: _without_code(item)
        for key, item in value.items()
        if not key.startswith("_") and key not in _CODE_KEYS
    }


@contextmanager
def _blaming(checkpoint: Checkpoint) -> Iterator[None]:
    """Turns transformers' many errors, reports and progress bars into at most one line."""
    logs: Any = transformers.logging
    verbosity, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity(logging.CRITICAL)
    logs.disable_progress_bar()
    try:
        yield
    except LeadoutError:
        raise
    except Exception as error:
        raise LeadoutError(
            f"transformers cannot load {checkpoint.name} ({one_line(error)}); "
            "check its files and the free memory, or choose another model"
        ) from error
    finally:
        logs.set_verbosity(verbosity)
        if bars:
            logs.enable_progress_bar()
