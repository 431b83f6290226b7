"""The heads that publishers ship. A new kind takes a file here, and an entry in HEADS."""

from collections.abc import Mapping
from types import MappingProxyType

from leadout.backends.native.heads import dflash, eagle3, gemma4_assistant, mtp
from leadout.backends.native.heads.base import NativeHead
from leadout.checkpoints.heads import HeadKind

HEADS: Mapping[HeadKind, type[NativeHead]] = MappingProxyType(
    {
        "mtp": mtp.MtpHead,
        "assistant": gemma4_assistant.Gemma4Assistant,
        "block": dflash.DFlashHead,
        "eagle3": eagle3.Eagle3Head,
    }
)
