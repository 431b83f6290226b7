"""The record of how a draft was trained, which is kept under one key of its config."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.files import quoted
from leadout.errors import LeadoutError

KEY = "leadout_draft"
FORMAT_VERSION = 1

log = logging.getLogger("leadout")


def signature(names: Iterable[str], read: Callable[[str], ArrayLike]) -> str:
    """A hash of a model's final norm, taken from the vectors with these names. Fine-tuning changes
    it, and copying or quantizing does not."""
    norms = [
        name for name in names if name.endswith(".weight") and ("norm" in name or "ln" in name)
    ]
    values = np.asarray(read(max(norms)) if norms else (), np.float16)
    return hashlib.sha256(values.tobytes()).hexdigest()[:16]


def signature_of(checkpoint: Checkpoint) -> str:
    vectors = checkpoint.vector_sizes
    return signature(vectors, lambda name: checkpoint.tensor(name, (vectors[name],)).to_float32())


def stamp(target: str, target_signature: str) -> dict[str, Any]:
    return {
        KEY: {"format_version": FORMAT_VERSION, "target": target, "signature": target_signature}
    }


def check_stamp(draft: Checkpoint, target_signature: Callable[[], str] | None) -> None:
    if (record := draft.config.get(KEY)) is None:
        return
    version = record.get("format_version") if isinstance(record, Mapping) else None
    if version != FORMAT_VERSION:
        raise LeadoutError(
            f"{draft.name} is a trained draft of format {quoted(version)}, and this leadout reads "
            f"{FORMAT_VERSION}; upgrade leadout, or train it again"
        )
    if target_signature and record.get("signature") != target_signature():
        log.warning(
            "%s was trained for %s, not for this model, so expect poor guesses",
            draft.name,
            quoted(record.get("target")),
        )
