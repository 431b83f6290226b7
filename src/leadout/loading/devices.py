"""Chooses between the CPU and a GPU for a native model. The text is the same on both."""

import logging
import os
import platform
import re
from functools import partial
from pathlib import Path

from leadout.backends.native.model import CACHE_FORMATS, NativeModel, read_architecture
from leadout.cache.paged import cache_bytes
from leadout.checkpoints import Checkpoint
from leadout.checkpoints.gguf_checkpoint import GgufCheckpoint
from leadout.errors import GpuError, LeadoutError, OutOfMemoryError
from leadout.kernels import CacheLayout, CpuDevice, Device, cuda
from leadout.loading.memory import require_memory
from leadout.settings import LoadSettings

# A model fits a GPU if the cache of a conversation this long does too, unless a context is given.
USUAL_CONTEXT = 8192

log = logging.getLogger("leadout")


def names_gpu(device: str | None) -> bool:
    return device is not None and device.partition(":")[0] != "cpu"


def cuda_index(device: str | None) -> int | None:
    """The number of the NVIDIA GPU that `device` names."""
    if device is None or device.partition(":")[0] != "cuda":
        return None
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device)):
        raise LeadoutError(f"device is {device!r}; name a GPU as cuda, or by its number as cuda:1")
    return int(match[1] or 0)


def tries_gpu(settings: LoadSettings) -> bool:
    """Whether a native model is first offered to a GPU."""
    if settings.device is not None:
        return cuda_index(settings.device) is not None
    return (cuda.mode() == "emulate" or visible_gpu() == "nvidia") and cuda.is_installed()


def load_target(checkpoint: Checkpoint, settings: LoadSettings, cpu: CpuDevice) -> NativeModel:
    """By default on a GPU, if there is one that holds the model and gives the CPU's bits."""
    weights, cache, context = settings.weights, settings.cache, settings.context
    load = partial(NativeModel, checkpoint, weights=weights, cache=cache, context=context)

    def on_gpu() -> NativeModel:
        gpu = cuda.open_gpu(cpu, cuda_index(settings.device) or 0)
        require_memory(checkpoint, weights, "weights", gpu, _cache_bytes(checkpoint, settings))
        model = load(gpu, self_check=True)
        log.info("running on %s, %s", gpu.name, gpu.driver.card.name)
        return model

    if tries_gpu(settings):
        try:
            return on_gpu()
        except (GpuError, OutOfMemoryError) as error:
            if settings.device:
                raise type(error)(f"{error}, or use device=cpu") from error
            log.warning("running on the CPU: %s", str(error))  # the error holds the GPU's memory
        require_memory(checkpoint, weights, "weights")
    elif settings.device is None:
        _mention_gpu(checkpoint, settings)
    return load(cpu)


def load_draft(
    checkpoint: Checkpoint,
    device: Device,
    cpu: CpuDevice,
    weights: str | None,
    settings: LoadSettings,
) -> NativeModel:
    """On its target's device, if it fits there."""
    load = partial(
        NativeModel, checkpoint, weights=weights, keep_quantized=True, cache=settings.cache
    )
    if device is not cpu:
        try:
            cache = _cache_bytes(checkpoint, settings)
            require_memory(checkpoint, weights, "draft_weights", device, cache)
            return load(device)
        except OutOfMemoryError as error:
            log.warning("drafting on the CPU: %s", str(error))
    require_memory(checkpoint, weights, "draft_weights")
    return load(cpu)


def _cache_bytes(checkpoint: Checkpoint, settings: LoadSettings) -> int:
    plan = read_architecture(checkpoint)
    tokens = min(settings.context or USUAL_CONTEXT, plan.context_length)
    return cache_bytes(CacheLayout(plan.layer_states, CACHE_FORMATS[settings.cache]), tokens)


def _mention_gpu(checkpoint: Checkpoint, settings: LoadSettings) -> None:
    """Says how to use a GPU that the kernels cannot try."""
    suits_torch = settings.backend == "auto" and not (
        settings.weights or isinstance(checkpoint, GgufCheckpoint)
    )
    if (kind := visible_gpu()) == "nvidia":
        log.warning(
            "running on the CPU; pip install '.[cuda]' in leadout's folder would use the GPU"
        )
    elif kind and suits_torch:
        device = "cuda" if kind == "amd" else kind
        log.warning("running on the CPU; --device %s would use the GPU, through torch", device)


def visible_gpu(root: Path = Path("/")) -> str | None:
    """The kind of GPU that this process seems to have: nvidia, amd or mps."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return "mps"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    # The second is NVIDIA's driver under WSL2.
    marks = {
        "dev/nvidia[0-9]*": "nvidia",
        "usr/lib/wsl/lib/libcuda.so*": "nvidia",
        "dev/kfd": "amd",
    }
    return next((kind for mark, kind in marks.items() if any(root.glob(mark))), None)
