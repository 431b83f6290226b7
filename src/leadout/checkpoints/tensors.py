"""Tensors as they are stored on disk."""

import math
import mmap
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from leadout.checkpoints.files import damaged, quoted, reading
from leadout.errors import LeadoutError

# The types that can be loaded: (values, bytes) in one block. Rows are whole blocks.
BLOCKS = MappingProxyType(
    {
        "F32": (1, 4),
        "F16": (1, 2),
        "BF16": (1, 2),
        "Q8_0": (32, 34),
        "Q4_0": (32, 18),
        "Q4_1": (32, 20),
        "Q5_0": (32, 22),
        "Q5_1": (32, 24),
        "Q4_K": (256, 144),
        "Q5_K": (256, 176),
        "Q6_K": (256, 210),
        "Q3_K": (256, 110),
        "Q2_K": (256, 84),
        "IQ4_NL": (32, 18),
        "IQ4_XS": (256, 136),
        "MXFP4": (32, 17),
        "NVFP4": (64, 36),
        "IQ3_S": (256, 110),
        "IQ3_XXS": (256, 98),
        "IQ2_S": (256, 82),
        "IQ2_XS": (256, 74),
        "IQ2_XXS": (256, 66),
        "IQ1_M": (256, 56),
        "IQ1_S": (256, 50),
        "TQ2_0": (256, 66),
        "TQ1_0": (256, 54),
    }
)
# Bytes per value. Only a head's table of token ids has one of these types.
INTEGERS = MappingProxyType({"I64": 8, "I32": 4})


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor's bytes. They are read from its file only when used."""

    name: str
    file: Path
    type: str
    shape: tuple[int, ...]
    data: NDArray[np.uint8] = field(repr=False)  # [all rows, bytes per row], read-only
    mapping: mmap.mmap | None = field(default=None, repr=False)  # None if made in memory

    def release(self) -> None:
        """Drops the file's pages from this process's memory. `data` reads them again if used."""
        if self.mapping:
            self.mapping.madvise(mmap.MADV_DONTNEED)

    def to_float32(self) -> NDArray[np.float32]:
        """A copy of the values of an F32, F16 or BF16 tensor, all finite."""
        if self.type == "BF16":
            bits = self.data.view("<u2").astype(np.uint32)
            bits <<= 16
            values = bits.view(np.float32)
        elif self.type in ("F32", "F16"):
            values = self.data.view("<f4" if self.type == "F32" else "<f2").astype(np.float32)
        else:
            raise LeadoutError(
                f"{self.file}: tensor {self.name} is {self.type}, but must be F32, F16 or BF16; "
                "use a file that leaves it unquantized"
            )
        if not np.isfinite(values).all():
            raise damaged(self.file, f"tensor {self.name} holds NaN or infinite values")
        return values.reshape(self.shape)


@dataclass(frozen=True)
class TensorEntry:
    """A header's entry for one tensor. The constructor checks that its shape and size agree."""

    name: str
    file: Path
    type: str
    shape: tuple[int, ...]
    offset: int
    size: int

    def __post_init__(self) -> None:
        if self.type in BLOCKS and stored_size(self.type, self.shape) != self.size:
            raise damaged(
                self.file,
                f"the size of tensor {quoted(self.name)} disagrees with its shape "
                f"{quoted(list(self.shape))} and type {self.type}",
            )

    def check_within(self, file_size: int) -> None:
        if self.offset + self.size > file_size:
            raise damaged(
                self.file,
                f"it is truncated, at {file_size} bytes, before the end of {quoted(self.name)}",
            )

    def load(self) -> StoredTensor:
        if self.type not in BLOCKS:
            raise unsupported_type(self.file, self.name, self.type)
        mapping, data = self._map() if self.size else (None, np.empty(0, np.uint8))
        if self.offset % math.gcd(BLOCKS[self.type][1], 4):
            mapping, data = None, data.copy()  # early safetensors files did not align their values
        rows = math.prod(self.shape[:-1])
        data = data.reshape(rows, self.size // max(rows, 1))
        data.flags.writeable = False
        return StoredTensor(self.name, self.file, self.type, self.shape, data, mapping)

    def integers(self) -> NDArray[np.int64]:
        width = INTEGERS.get(self.type)
        if not width or not 0 < self.size == width * math.prod(self.shape):
            raise damaged(self.file, f"tensor {quoted(self.name)} is not a list of integers")
        return self._map()[1].copy().view(f"<i{width}").astype(np.int64)

    def _map(self) -> tuple[mmap.mmap, NDArray[np.uint8]]:
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        with reading(self.file) as file:
            self.check_within(file.seek(0, 2))  # it may have shrunk since its header was read
            mapping = mmap.mmap(
                file.fileno(),
                lead + self.size,
                prot=mmap.PROT_READ,
                offset=self.offset - lead,
            )
        return mapping, np.frombuffer(mapping, np.uint8, offset=lead)


def check_layout(entries: Iterable[TensorEntry], file_size: int) -> None:
    """Refuse a file whose tensors overlap or run past its end."""
    end = 0
    for entry in sorted(entries, key=lambda entry: (entry.offset, entry.size)):
        entry.check_within(file_size)
        if entry.offset < end:
            raise damaged(entry.file, f"tensor {quoted(entry.name)} overlaps another")
        end = entry.offset + entry.size


def stored_size(tensor_type: str, shape: tuple[int, ...]) -> int | None:
    """Bytes on disk, or None if a row is not a whole number of blocks."""
    values, size = BLOCKS.get(tensor_type) or (1, INTEGERS[tensor_type])
    return None if shape and shape[-1] % values else math.prod(shape) // values * size


def unsupported_type(file: Path, name: str, tensor_type: str) -> LeadoutError:
    return LeadoutError(
        f"{file}: tensor {quoted(name)} has the unsupported type {quoted(tensor_type)}; "
        "use another quantization of the model, such as Q4_K_M"
    )
