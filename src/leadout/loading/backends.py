"""Chooses what runs a model. torch is imported only once it is needed."""

import logging
import os
import platform
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from leadout.backends.native.model import read_architecture
from leadout.checkpoints import Checkpoint
from leadout.checkpoints.gguf_checkpoint import GgufCheckpoint
from leadout.errors import LeadoutError, NotNativeError, missing_extra
from leadout.loading.memory import require_bytes, require_memory
from leadout.machine import default_threads
from leadout.model import Model
from leadout.settings import LoadSettings

log = logging.getLogger("leadout")


def is_transformers(value: object, kind: str) -> bool:
    """Whether `value` is of the transformers class named `kind`."""
    library = sys.modules.get("transformers")
    if library is None or isinstance(value, str | os.PathLike | None):
        return False
    return isinstance(value, getattr(library, kind))


def names_gpu(device: str | None) -> bool:
    return device is not None and device.partition(":")[0] != "cpu"


def choose_backend(checkpoint: Checkpoint, settings: LoadSettings) -> str:
    """What will run a target. One that cannot run is refused before its weights are fetched."""
    if settings.backend == "native" and names_gpu(settings.device):
        raise LeadoutError("backend=native runs on the CPU alone; leave out backend or device")
    reason = "backend=torch" if settings.backend == "torch" else f"device={settings.device}"
    if settings.backend != "torch" and not names_gpu(settings.device):
        if is_native(checkpoint, settings):
            require_memory(checkpoint, settings.weights, "weights")
            return "native"
        reason = f"{checkpoint.name}, whose architecture is not native,"
    if isinstance(checkpoint, GgufCheckpoint):
        raise LeadoutError(
            f"{checkpoint.name} is GGUF, which runs only on the native backend and the CPU; "
            "leave out backend and device, or use the model's safetensors"
        )
    require_torch(reason)
    from leadout.backends.torch.opening import model_class

    model_class(checkpoint)
    refuse_weights(settings)
    return "torch"


def is_native(checkpoint: Checkpoint, settings: LoadSettings) -> bool:
    """Raises where it is not, and torch is ruled out too."""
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


def refuse_weights(settings: LoadSettings) -> None:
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


def mention_gpu(checkpoint: Checkpoint, settings: LoadSettings) -> None:
    undecided = settings.backend == "auto" and not (settings.device or settings.weights)
    if undecided and not isinstance(checkpoint, GgufCheckpoint) and (device := visible_gpu()):
        log.warning("running on the CPU; --device %s would use the GPU", device)


def visible_gpu(root: Path = Path("/")) -> str | None:
    """The `device` of a GPU that this process seems to have."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return "mps"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    # NVIDIA's devices, AMD's (which torch calls cuda too), and NVIDIA's driver under WSL2.
    marks = ("dev/nvidia[0-9]*", "dev/kfd", "usr/lib/wsl/lib/libcuda.so*")
    return "cuda" if any(any(root.glob(mark)) for mark in marks) else None
