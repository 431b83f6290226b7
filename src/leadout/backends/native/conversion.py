"""GGUF types that have no kernel of their own, and are requantized on loading."""

import logging
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from leadout.checkpoints import Checkpoint
from leadout.checkpoints.tensors import BLOCKS
from leadout.kernels import Format

# Each is converted to the smallest format whose rounding error is well below the type's own.
CONVERTED = MappingProxyType(
    {
        **dict.fromkeys(("TQ1_0", "TQ2_0", "IQ1_S", "IQ1_M"), Format.Q4_0),
        **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S"), Format.Q4_0),
        **dict.fromkeys(("IQ3_XXS", "IQ3_S"), Format.Q5_0),
        "NVFP4": Format.Q6_0,
    }
)
_BITS = MappingProxyType({Format.Q4_0: 4.5, Format.Q5_0: 5.5, Format.Q6_0: 6.5})

log = logging.getLogger("leadout")


def dequantized(rows: NDArray[np.uint8], tensor_type: str) -> NDArray[np.uint8]:
    """The rows as F32."""
    import gguf

    with np.errstate(all="ignore"):  # packing reports values that are not finite
        values = gguf.dequantize(rows, gguf.GGMLQuantizationType[tensor_type])
    return np.ascontiguousarray(values, np.float32).view(np.uint8)


def added_bytes(checkpoint: Checkpoint) -> int:
    """How much more memory the converted tensors take than they do on disk."""
    return sum(
        int(count * (_BITS[CONVERTED[name]] / 8 - BLOCKS[name][1] / BLOCKS[name][0]))
        for name, count in checkpoint.parameters_by_type.items()
        if name in CONVERTED
    )


def announce(checkpoint: Checkpoint) -> None:
    types = sorted(CONVERTED.keys() & checkpoint.parameters_by_type.keys())
    if types:
        added = added_bytes(checkpoint)
        log.warning(
            "converting %s, which takes %.1f MB (%.0f%%) more memory than the file; "
            "K-quants, IQ4 and MXFP4 run as they are",
            ", ".join(f"{name} to {CONVERTED[name].name}" for name in types),
            added / 1e6,
            100 * added / checkpoint.stored_bytes,
        )
