"""Keys and values that stay where they are, as a CUDA graph needs.

All of a model's sequences share one pool of cells, and a cache is a list of its cells. So dropping
drafts and forking a prefix copy nothing, and one graph serves any request.
"""

import copy
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadout.backends.torch.graphs import bucket
from leadout.errors import LeadoutError

# Padding reads one cell and writes another, so that no request's NaN can reach its neighbours.
BLANK, SCRAP = range(2)
LEAST_CELLS = 2048

Indices = NDArray[np.int64]


class Pool:
    def __init__(self, moved: Callable[[], None]) -> None:
        self._moved = moved
        self.capacity = SCRAP + 1
        # By layer, and keys or values: [capacity, heads, head size]. The first pass sizes them.
        self.tensors: dict[tuple[int, str], Tensor] = {}
        self.caches: weakref.WeakSet[StaticCache] = weakref.WeakSet()
        self._free: Indices = np.empty(0, np.int64)

    def take(self, count: int) -> Indices:
        if count > len(self._free):
            self._collect(count)
        cells, self._free = self._free[:count], self._free[count:]
        return cells

    def _collect(self, count: int) -> None:
        """Whatever no living cache holds is free."""
        held = np.concatenate([[BLANK, SCRAP], *(cache.cells for cache in self.caches)])
        free = np.ones(self.capacity, bool)
        free[held] = False
        wanted = self.capacity - int(free.sum()) + count
        if wanted > self.capacity * 7 // 8:  # a pool that is nearly full would be searched often
            self._grow(bucket(wanted * 5 // 4, LEAST_CELLS))
        added = np.arange(len(free), self.capacity)
        self._free = np.concatenate([np.flatnonzero(free), added])

    def _grow(self, capacity: int) -> None:
        self._moved()
        try:
            for name in self.tensors:  # one at a time, so as never to hold two pools
                old = self.tensors[name][: self.capacity]
                new = old.new_zeros((capacity, *old.shape[1:]))
                new[: self.capacity] = old
                self.tensors[name] = new
        except torch.OutOfMemoryError:
            raise LeadoutError(
                f"the GPU has no room for a cache of {capacity} tokens; lower the context, "
                "max_batch or prefix_memory, or choose a smaller draft"
            ) from None
        self.capacity = capacity


@dataclass(frozen=True)
class PoolView:
    """What transformers' attention layers take for their cache during one pass."""

    pool: Pool
    written: Tensor  # [sequences, rows]: the cell of each new token
    read: Tensor  # [sequences, width]: each sequence's cells, the new ones among them

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        keys = self._through((layer_idx, "keys"), keys)
        return keys, self._through((layer_idx, "values"), values)

    def _through(self, name: tuple[int, str], states: Tensor) -> Tensor:
        """[sequences, heads, rows, head size] to [sequences, heads, width, head size]."""
        new = states.transpose(1, 2).flatten(0, 1)
        if name not in self.pool.tensors:
            self.pool.tensors[name] = new.new_zeros((self.pool.capacity, *new.shape[1:]))
        cells = self.pool.tensors[name].index_copy_(0, self.written.flatten(), new)
        return cells[self.read].transpose(1, 2)


class StaticCache:
    """By slot: its cell, its parent and its position. The arrays are replaced, never changed."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.cells: Indices = np.empty(0, np.int64)
        self.positions, self._parents = self.cells, self.cells
        pool.caches.add(self)

    def __len__(self) -> int:
        return len(self.cells)

    def add(self, parents: Sequence[int]) -> None:
        start, cells = len(self), self._pool.take(len(parents))
        positions = np.concatenate([self.positions, np.zeros_like(cells)])
        for slot, parent in enumerate(parents, start):
            positions[slot] = positions[parent] + 1 if parent >= 0 else 0
        self.cells, self.positions = np.concatenate([self.cells, cells]), positions
        self._parents = np.concatenate([self._parents, np.array(parents, np.int64)])

    def keep(self, length: int, slots: Sequence[int] = ()) -> None:
        kept = np.concatenate([np.arange(length), np.array(slots, np.int64)])
        parents = self._parents[kept]
        parents[length:] = np.where(parents[length:] < 0, -1, kept.searchsorted(parents[length:]))
        self.cells, self.positions, self._parents = self.cells[kept], self.positions[kept], parents

    def fork(self) -> Self:
        self._pool.caches.add(twin := copy.copy(self))
        return twin

    def mark_ancestors(self, slot: int, seen: NDArray[np.bool_]) -> None:
        """Set `seen` at the slot and at all that lead to it."""
        while slot >= 0 and self.positions[slot] != slot:
            seen[slot] = True
            slot = self._parents[slot]
        seen[: slot + 1] = True  # a slot that equals its position follows all those before it
