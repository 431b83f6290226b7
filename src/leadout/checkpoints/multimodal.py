"""The text model inside a checkpoint that also takes images or sound. The rest is never loaded."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

from leadout.checkpoints.tensors import TensorEntry


@dataclass(frozen=True)
class _Wrapper:
    """transformers' defaults for the keys that a multimodal config leaves out."""

    text_type: str
    ties_embeddings: bool


_WRAPPERS = MappingProxyType(
    {
        "gemma3": _Wrapper("gemma3_text", True),
        "gemma4": _Wrapper("gemma4_text", True),
        "gemma4_unified": _Wrapper("gemma4_unified_text", True),
        "mistral3": _Wrapper("mistral", True),
        "qwen3_5": _Wrapper("qwen3_5_text", False),
        "qwen3_5_moe": _Wrapper("qwen3_5_moe_text", False),
    }
)
# A Qwen3.5 text model that was saved by itself keeps the names that it had in its wrapper.
_WRAPPED_NAMES = (*_WRAPPERS, "qwen3_5_text", "qwen3_5_moe_text")
_NOT_TEXT = re.compile(
    r"(model\.)?(visual|multi_modal_projector|(vision|audio)_(tower|embedder)|embed_(vision|audio))\."
)
# transformers has written the text model's names in each of these ways.
_TEXT = re.compile(r"^(?:language_model\.|model\.(?=mtp\.)|(model\.)language_model\.(?:model\.)?)")


def unwrapped(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The text model's config, or `config` itself if it wraps none."""
    wrapper, text = _wrapper(config), config.get("text_config") or {}
    if wrapper is None or not isinstance(text, Mapping):
        return config
    merged = {"model_type": wrapper.text_type, "tie_word_embeddings": wrapper.ties_embeddings}
    merged |= text
    for key in ("tie_word_embeddings", "bos_token_id", "eos_token_id"):
        if config.get(key) is not None:
            merged[key] = config[key]
    return merged


def text_entries(
    config: Mapping[str, Any], entries: Mapping[str, TensorEntry]
) -> Mapping[str, TensorEntry]:
    """The text model's tensors, named as in a text-only checkpoint."""
    names = text_names(config, entries)
    return {ours: replace(entries[name], name=ours) for name, ours in names.items()}


def text_names(config: Mapping[str, Any], names: Iterable[str]) -> dict[str, str]:
    """Maps each text tensor's stored name to its name in a text-only checkpoint."""
    if config.get("model_type") not in _WRAPPED_NAMES:
        return {name: name for name in names}
    return {name: _TEXT.sub(r"\1", name) for name in names if not _NOT_TEXT.match(name)}


def vision_parameters(config: Mapping[str, Any]) -> int:
    """A slight underestimate of the parameters that `text_entries` drops, from the config alone."""
    vision = config.get("vision_config")
    if _wrapper(config) and isinstance(vision, Mapping):
        layers = vision.get("num_hidden_layers", vision.get("depth"))
        match layers, vision.get("hidden_size"), vision.get("intermediate_size"):
            case int(layers), int(width), int(inner) if min(layers, width, inner) > 0:
                return layers * width * (4 * width + 2 * inner)
    return 0


def _wrapper(config: Mapping[str, Any]) -> _Wrapper | None:
    return _WRAPPERS.get(str(config.get("model_type")))
