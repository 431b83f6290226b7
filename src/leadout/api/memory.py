"""Refuses a model that cannot fit, before it is downloaded or allocated."""

from leadout.checkpoints import Checkpoint
from leadout.errors import LeadoutError
from leadout.machine import available_memory, format_bytes
from leadout.models.weights import estimate_bytes
from leadout.settings import WEIGHTS

WORKING_BYTES = 200 << 20  # activations, and the cache of a short conversation


def require_memory(checkpoint: Checkpoint, weights: str | None, option: str) -> None:
    def need(choice: str | None) -> int:
        return estimate_bytes(checkpoint, choice) + WORKING_BYTES

    if need(weights) <= (available := available_memory()):
        return
    advice = next(
        (
            f"{option}={choice} would fit, in {format_bytes(need(choice))}"
            for choice in WEIGHTS
            if need(choice) <= available
        ),
        f"choose a model of under {format_bytes(max(available - WORKING_BYTES, 0))}",
    )
    raise LeadoutError(
        f"{checkpoint.name} needs {format_bytes(need(weights))} of memory, but "
        f"{format_bytes(available)} is available; {advice}"
    )
