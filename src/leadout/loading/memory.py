"""Refuses a model that cannot fit, before it is downloaded or allocated."""

from leadout.backends.native.weights import estimate_bytes
from leadout.checkpoints import Checkpoint
from leadout.errors import OutOfMemoryError
from leadout.kernels import Device
from leadout.machine import available_memory, format_bytes
from leadout.settings import WEIGHTS

WORKING_BYTES = 200 << 20  # activations, and the cache of a short conversation


def require_memory(
    checkpoint: Checkpoint,
    weights: str | None,
    option: str,
    gpu: Device | None = None,
    elsewhere: int = 0,
) -> None:
    """In the host's memory, or in that of `gpu`. Another device holds `elsewhere` bytes of it."""
    besides, available = (
        (0, gpu.free_memory()) if gpu else (WORKING_BYTES, available_memory() + elsewhere)
    )

    def need(choice: str | None) -> int:
        return estimate_bytes(checkpoint, choice) + besides

    if need(weights) <= available:
        return
    fits = [
        f"{option}={choice} would fit, in {format_bytes(need(choice))}"
        for choice in WEIGHTS
        if need(choice) <= available and not checkpoint.is_quantized
    ]
    advice = fits[0] if fits else _smaller(available - besides)
    raise _too_large(
        checkpoint.name, need(weights), available, advice, "GPU memory" if gpu else "memory"
    )


def require_bytes(name: str, weight_bytes: int) -> None:
    """For weights that cannot be quantized."""
    if (needed := weight_bytes + WORKING_BYTES) > (available := available_memory()):
        raise _too_large(name, needed, available, _smaller(available - WORKING_BYTES), "memory")


def _smaller(room: int) -> str:
    return f"choose a model of under {format_bytes(max(room, 0))}"


def _too_large(name: str, needed: int, available: int, advice: str, of: str) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"{name} needs {format_bytes(needed)} of {of}, but "
        f"{format_bytes(available)} is available; {advice}"
    )
