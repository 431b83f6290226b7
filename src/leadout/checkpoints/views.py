"""Tensors that are a part of a stored tensor, or are computed from one when they are opened."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leadout.checkpoints.files import damaged, quoted
from leadout.checkpoints.tensors import StoredTensor, TensorEntry


@dataclass(frozen=True)
class ComputedEntry(TensorEntry):
    """A tensor that is not one contiguous range of the file. `size` is its bytes on disk."""

    compute: Callable[[], StoredTensor]

    def load(self) -> StoredTensor:
        return replace(self.compute(), name=self.name, shape=self.shape)


def computed(entry: TensorEntry, compute: Callable[[], StoredTensor]) -> ComputedEntry:
    return ComputedEntry(
        entry.name, entry.file, entry.type, entry.shape, entry.offset, entry.size, compute
    )


def rewritten(entry: TensorEntry, rewrite: Callable[[StoredTensor], StoredTensor]) -> ComputedEntry:
    return computed(entry, lambda: rewrite(entry.load()))


def with_values(stored: StoredTensor, values: NDArray[Any], tensor_type: str) -> StoredTensor:
    """A tensor like `stored` that holds `values`, whose last axis is a row."""
    data = np.ascontiguousarray(values).reshape(-1, values.shape[-1]).view(np.uint8)
    data.flags.writeable = False
    return replace(stored, type=tensor_type, data=data)


def part(entry: TensorEntry, name: str, start: int, stop: int) -> TensorEntry:
    """`entry[start:stop]`, which is one contiguous range of the file."""
    if not (entry.shape and entry.size and 0 <= start < stop <= entry.shape[0]):
        raise misshapen(entry)
    step, rest = divmod(entry.size, entry.shape[0])
    if rest:
        raise misshapen(entry)
    shape = stop - start, *entry.shape[1:]
    offset = entry.offset + start * step
    return TensorEntry(name, entry.file, entry.type, shape, offset, (stop - start) * step)


def reshaped(entry: TensorEntry, *shape: int) -> TensorEntry:
    if math.prod(shape) != math.prod(entry.shape):
        raise misshapen(entry)
    return replace(entry, shape=shape)


def misshapen(entry: TensorEntry) -> Exception:
    shape = quoted(list(entry.shape))
    return damaged(entry.file, f"tensor {quoted(entry.name)} cannot have the shape {shape}")
