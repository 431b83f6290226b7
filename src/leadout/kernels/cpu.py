"""Picks the instruction set and the threads."""

import os

import numpy as np
from numpy.typing import NDArray

from leadout.errors import LeadoutError
from leadout.kernels import _native
from leadout.machine import default_threads

Floats = NDArray[np.float32]

INSTRUCTION_SETS = tuple(_native.instruction_sets())  # those that this CPU runs, fastest first


def instruction_set() -> str:
    name = os.environ.get("LEADOUT_ISA") or INSTRUCTION_SETS[0]
    if name not in INSTRUCTION_SETS:
        raise LeadoutError(
            f"LEADOUT_ISA is {name!r}, but this CPU runs {', '.join(INSTRUCTION_SETS)}; "
            "choose one of those or unset it"
        )
    return name


def open_cpu(threads: int | None = None) -> _native.Cpu:
    name, count = instruction_set(), threads or default_threads()
    try:
        return _native.Cpu(name, count)
    except RuntimeError as error:
        raise LeadoutError(f"cannot start {count} threads ({error}); ask for fewer") from None


def distribution(
    logits: Floats, temperature: float, top_k: int = 0, top_p: float = 1, min_p: float = 0
) -> Floats:
    """Probabilities after each cut in turn. Raises ValueError with no finite largest logit."""
    return _native.distribution(instruction_set(), logits, temperature, top_k, top_p, min_p)


def log_softmax(logits: Floats) -> Floats:
    return _native.log_softmax(instruction_set(), logits)
