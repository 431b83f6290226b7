"""Refuses a model that cannot fit, before it is downloaded or allocated."""

from leadout.backends.native.weights import estimate_bytes
from leadout.checkpoints import Checkpoint
from leadout.errors import LeadoutError
from leadout.machine import available_memory, format_bytes
from leadout.settings import WEIGHTS

WORKING_BYTES = 200 << 20  # activations, and the cache of a short conversation


def require_memory(checkpoint: Checkpoint, weights: str | None, option: str) -> None:
    def need(choice: str | None) -> int:
        return estimate_bytes(checkpoint, choice) + WORKING_BYTES

    if need(weights) <= (available := available_memory()):
        return
    fits = (
        f"{option}={choice} would fit, in {format_bytes(need(choice))}"
        for choice in WEIGHTS
        if need(choice) <= available and not checkpoint.is_quantized
    )
    raise _too_large(checkpoint.name, need(weights), available, next(fits, None))


def require_bytes(name: str, weight_bytes: int) -> None:
    """For weights that cannot be quantized."""
    if (needed := weight_bytes + WORKING_BYTES) > (available := available_memory()):
        raise _too_large(name, needed, available, None)


def _too_large(name: str, needed: int, available: int, advice: str | None) -> LeadoutError:
    advice = advice or f"choose a model of under {format_bytes(max(available - WORKING_BYTES, 0))}"
    return LeadoutError(
        f"{name} needs {format_bytes(needed)} of memory, but "
        f"{format_bytes(available)} is available; {advice}"
    )
