"""Token ids that a step can extend and compare without reading the whole context."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import overload

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
Path = tuple[int, ...]  # draft tokens, from the end of the committed text to a node of the tree


class _Store:
    """An array whose first `used` ids never change. The rest is spare room."""

    def __init__(self, ids: Ids) -> None:
        self.ids, self.used = ids, len(ids)
        self.distinct: set[int] = set()  # of the first `counted` ids
        self.counted = 0

    def write_after(self, ids: Sequence[int]) -> None:
        end = self.used + len(ids)
        if end > len(self.ids):
            self.ids = np.resize(self.ids, 2 * end)
        self.ids[self.used : end] = ids


class Tokens(Sequence[int]):
    """An immutable text: committed tokens, and perhaps a few drafts after them.

    A text shares its array with the text that it was made from. So extending it, cutting it and
    comparing the two take the same time whatever their length.
    """

    __slots__ = ("_committed", "_drafts", "_store")

    def __init__(self, store: _Store, committed: int, drafts: Path = ()) -> None:
        self._store, self._committed, self._drafts = store, committed, drafts

    @staticmethod
    def of(ids: Sequence[int]) -> "Tokens":
        return ids if isinstance(ids, Tokens) else Tokens(_Store(np.array(ids, np.int32)), len(ids))

    def __len__(self) -> int:
        return self._committed + len(self._drafts)

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> list[int]: ...
    def __getitem__(self, index: int | slice) -> int | list[int]:
        ids, committed = self._store.ids, self._committed
        if not isinstance(index, slice):
            at = range(len(self))[index]
            return int(ids[at]) if at < committed else self._drafts[at - committed]
        start, stop, step = index.indices(len(self))
        if step != 1:
            return [*self][index]
        drafts = self._drafts[max(start - committed, 0) : max(stop - committed, 0)]
        return [*ids[start : min(stop, committed)].tolist(), *drafts]

    def __iter__(self) -> Iterator[int]:
        return chain(self._store.ids[: self._committed].tolist(), self._drafts)

    def extended(self, ids: Iterable[int]) -> "Tokens":
        """This text, with `ids` committed after it."""
        store, added = self._store, [*self._drafts, *ids]
        if store.used != self._committed:
            store = _Store(store.ids[: self._committed].copy())
        store.write_after(added)
        store.used += len(added)
        return Tokens(store, store.used)

    def with_drafts(self, path: Path) -> "Tokens":
        return Tokens(self._store, self._committed, self._drafts + path) if path else self

    def prefix(self, length: int) -> "Tokens":
        drafts = self._drafts[: max(length - self._committed, 0)]
        return Tokens(self._store, min(length, self._committed), drafts)

    def array(self) -> Ids:
        """The ids, to be read at once: the next call on a related text may overwrite the drafts."""
        store = self._store
        if self._drafts and store.used != self._committed:
            return np.append(store.ids[: self._committed], np.array(self._drafts, np.int32))
        store.write_after(self._drafts)
        return store.ids[: len(self)]

    def distinct(self) -> set[int]:
        store = self._store
        if store.counted > self._committed:
            return set(self)
        store.distinct.update(store.ids[store.counted : self._committed].tolist())
        store.counted = self._committed
        return store.distinct.union(self._drafts)

    def equals(self, other: "Tokens") -> bool:
        return len(self) == len(other) == self.shared_length(other)

    def shared_length(self, other: "Tokens") -> int:
        """The length of the longest common prefix."""
        shared = min(self._committed, other._committed)
        if self._store is not other._store and shared:
            differs = self._store.ids[:shared] != other._store.ids[:shared]
            if differs[first := int(differs.argmax())]:
                return first
        end = min(len(self), len(other))
        while shared < end and self[shared] == other[shared]:
            shared += 1
        return shared
