"""Chooses what runs a model. torch is imported only once it is needed."""

import os
import sys
from importlib.util import find_spec
from typing import Any

from leadout.backends.native.model import read_architecture
from leadout.checkpoints import Checkpoint
from leadout.checkpoints.gguf_checkpoint import GgufCheckpoint
from leadout.errors import LeadoutError, NotNativeError, missing_extra
from leadout.kernels import cuda
from leadout.loading.devices import cuda_index, names_gpu, tries_gpu
from leadout.loading.memory import require_bytes, require_memory
from leadout.machine import default_threads
from leadout.model import Model
from leadout.settings import LoadSettings


def is_transformers(value: object, kind: str) -> bool:
    """Whether `value` is of the transformers class named `kind`."""
    library = sys.modules.get("transformers")
    if library is None or isinstance(value, str | os.PathLike | None):
        return False
    return isinstance(value, getattr(library, kind))


def choose_backend(checkpoint: Checkpoint, settings: LoadSettings) -> str:
    """What will run a target. One that cannot run is refused before its weights are fetched."""
    device, is_gguf = settings.device, isinstance(checkpoint, GgufCheckpoint)
    if settings.backend == "torch":
        reason = "backend=torch"
    elif not is_native(checkpoint, settings):
        reason = f"{checkpoint.name}, whose architecture is not native,"
    elif not names_gpu(device) or (cuda_index(device) is not None and cuda.is_installed()):
        if not tries_gpu(settings):
            require_memory(checkpoint, settings.weights, "weights")
        return "native"
    else:
        reason = f"device={device}"
        needs_native = settings.backend == "native" or is_gguf or settings.quantizes
        if cuda_index(device) is not None and (needs_native or not find_spec("torch")):
            raise missing_extra(reason, "cuda")
        if settings.backend == "native":
            raise LeadoutError(
                f"backend=native runs on the CPU and on NVIDIA GPUs, not on {device}; "
                "leave out backend or device"
            )
    if is_gguf:
        raise LeadoutError(
            f"{checkpoint.name} is GGUF, which runs only on the native backend, on the CPU or an "
            "NVIDIA GPU; leave out backend and device, or use the model's safetensors"
        )
    require_torch(reason)
    from leadout.backends.torch.opening import model_class

    model_class(checkpoint)
    refuse_quantizing(settings)
    return "torch"


def is_native(checkpoint: Checkpoint, settings: LoadSettings) -> bool:
    """Raises if the kernels cannot run the model and the settings rule out torch."""
    try:
        read_architecture(checkpoint)
    except NotNativeError:
        if settings.backend == "native" or isinstance(checkpoint, GgufCheckpoint):
            raise
        return False
    return True


def require_torch(what: str) -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise missing_extra(what, "torch")


def refuse_quantizing(settings: LoadSettings) -> None:
    if settings.cache == "q8":
        raise LeadoutError(
            "cache=q8 needs the native backend, and this model runs on torch; leave it out"
        )
    if settings.weights:
        raise LeadoutError(
            f"weights={settings.weights} needs the native backend, and this model runs on torch; "
            "leave it out, or quantize the model with transformers and pass it to leadout.load"
        )


def open_on_torch(checkpoint: Checkpoint, device_name: str | None, float32: bool = False) -> Any:
    """The checkpoint as a transformers model, if it fits."""
    from leadout.backends.torch import opening

    device = opening.open_device(device_name)
    needed = 4 * checkpoint.parameter_count if float32 else checkpoint.stored_bytes
    if device.type == "cuda":
        opening.require_device_memory(checkpoint.name, needed, device)
    else:
        require_bytes(checkpoint.name, needed)
    return opening.open_module(checkpoint, device, float32)


def adapt(module: Any, context: int | None = None) -> Model:
    """A transformers model as a Model."""
    from leadout.backends.torch.model import TorchModel

    return TorchModel(module, context)


def set_torch_threads(threads: int | None) -> None:
    """torch counts the machine's cores, even where a cgroup grants fewer."""
    import torch

    torch.set_num_threads(threads or min(torch.get_num_threads(), default_threads()))
