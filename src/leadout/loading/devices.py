"""Chooses between the CPU and a GPU for a native model. The text is the same on both."""

import logging
import os
import platform
import re
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from leadout.backends.native.model import NativeModel
from leadout.backends.native.survey import UnloadedMatrix, survey
from leadout.backends.native.weights import estimate_bytes
from leadout.checkpoints import Checkpoint
from leadout.checkpoints.gguf_checkpoint import GgufCheckpoint
from leadout.errors import GpuError, LeadoutError, OutOfMemoryError
from leadout.kernels import CpuDevice, Device, cuda
from leadout.loading.gpu_room import cache_room, drafter_room
from leadout.loading.memory import require_memory
from leadout.machine import format_bytes
from leadout.model import Abilities
from leadout.settings import MEGABYTE, LoadSettings

if TYPE_CHECKING:
    from leadout.kernels.cuda.device import GpuDevice

# Padding makes weights larger on a GPU. A model that fits with this much to spare needs no survey.
PADDING = 1.5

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


def load_target(
    checkpoint: Checkpoint, settings: LoadSettings, cpu: CpuDevice, draft: object
) -> NativeModel:
    """By default, as much of it goes to a GPU as fits there beside the draft, if that is faster
    and the GPU gives the CPU's bits."""
    if tries_gpu(settings):
        try:
            return _on_gpu(checkpoint, settings, cpu, draft)
        except (GpuError, OutOfMemoryError) as error:
            if settings.device:
                raise type(error)(f"{error}, or use device=cpu") from error
            # A log record that kept the exception would keep the GPU's memory allocated.
            log.warning("running on the CPU: %s", str(error))
        require_memory(checkpoint, settings.weights, "weights")
    elif settings.device is None:
        _mention_gpu(checkpoint, settings)
    return _target_on(checkpoint, settings, cpu)


def _target_on(
    checkpoint: Checkpoint, settings: LoadSettings, device: Device, on_host: Collection[int] = ()
) -> NativeModel:
    return NativeModel(
        checkpoint,
        device,
        weights=settings.weights,
        cache=settings.cache,
        context=settings.context,
        self_check=device.name != "cpu",
        on_host=on_host,
    )


def _on_gpu(
    checkpoint: Checkpoint, settings: LoadSettings, cpu: CpuDevice, draft: object
) -> NativeModel:
    cap = settings.gpu_memory and settings.gpu_memory * MEGABYTE
    gpu = cuda.open_gpu(cpu, cuda_index(settings.device) or 0, cap)
    free = gpu.free_memory()
    if (cache := cache_room(checkpoint, settings, free)) > free:
        raise OutOfMemoryError(
            f"the cache of {checkpoint.name} needs {format_bytes(cache)} of GPU memory, but "
            f"{format_bytes(free)} is available; ask for a shorter context"
        )
    room = max(free - cache - drafter_room(checkpoint, draft, settings, free), 0)
    if estimate_bytes(checkpoint, settings.weights) * PADDING <= room:
        model, where = _target_on(checkpoint, settings, gpu), ""
    else:
        require_memory(checkpoint, settings.weights, "weights", elsewhere=room)
        model, where = _split(checkpoint, settings, cpu, gpu, room)
    log.info("running on %s, %s%s", gpu.name, gpu.driver.card.name, where)
    return model


def _split(
    checkpoint: Checkpoint, settings: LoadSettings, cpu: CpuDevice, gpu: "GpuDevice", room: int
) -> tuple[NativeModel, str]:
    """The model with `room` bytes of it on the GPU, and words that say what went where."""
    from leadout.kernels.cuda import placement, speeds
    from leadout.kernels.cuda.host_weights import Streamer

    placed = placement.place(survey(checkpoint, settings.weights, cpu), room)
    if not placed.left:
        return _target_on(checkpoint, settings, gpu), ""
    measured = speeds.measure(gpu)
    if not (settings.device or placed.beats_cpu(measured)):
        raise OutOfMemoryError(
            f"only {format_bytes(room)} of {checkpoint.name} would fit the GPU, which is too "
            "little to be faster; device=cuda uses it anyway"
        )
    if placed.staging_bytes:
        gpu.streamer = Streamer(gpu.allocate, placed.staging_bytes)
    numbers = {cast(UnloadedMatrix, matrix).number for matrix in placed.on_host}
    model = _target_on(checkpoint, settings, gpu, numbers)
    if gpu.streamer:
        # The threshold is raised only now, so that the self-check's short prefill was streamed too.
        gpu.streamer.rows = placed.streamed_rows(measured)
    streams = gpu.streamer and gpu.streamer.rows <= placement.STREAMED_ROWS
    model.prefill_rows = placement.STREAMED_ROWS if streams else Abilities.prefill_rows
    return model, f": {placed}"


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
            require_memory(checkpoint, weights, "draft_weights", device)
            return load(device)
        except OutOfMemoryError as error:
            log.warning("drafting on the CPU: %s", str(error))
    require_memory(checkpoint, weights, "draft_weights")
    return load(cpu)


def _mention_gpu(checkpoint: Checkpoint, settings: LoadSettings) -> None:
    """Says how to use a GPU that the kernels cannot try."""
    suits_torch = settings.backend == "auto" and not (
        settings.quantizes or isinstance(checkpoint, GgufCheckpoint)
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
