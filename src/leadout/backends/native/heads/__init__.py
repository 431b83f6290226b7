"""The heads that publishers ship. A new kind takes a file here, and an entry in HEADS."""

from leadout.backends.native.heads import dflash, eagle3, gemma4_assistant, mtp
from leadout.backends.native.heads.base import NativeHead
from leadout.checkpoints import Checkpoint

# EAGLE-3 comes last, as its authors' checkpoints have no mark that the others lack.
HEADS: tuple[type[NativeHead], ...] = (
    mtp.MtpHead,
    gemma4_assistant.Gemma4Assistant,
    dflash.DFlashHead,
    eagle3.Eagle3Head,
)


def head_kind(checkpoint: Checkpoint) -> type[NativeHead] | None:
    """None for a whole model."""
    return next((kind for kind in HEADS if kind.matches(checkpoint)), None)
