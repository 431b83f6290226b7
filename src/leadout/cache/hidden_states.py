"""What a head reads of its target."""

import copy
import weakref
from collections.abc import Sequence
from typing import Protocol, Self, cast

import numpy as np

from leadout.kernels import Floats, ResidentRow, ResidentRows, Rows
from leadout.model import Span


class Tappable(Protocol):
    """A model whose caches can keep, as `hidden`, what goes into some of its layers."""

    @property
    def layers(self) -> int:
        """0 if there are none that a head could read."""

    @property
    def width(self) -> int: ...

    @property
    def tapped(self) -> Sequence[int]: ...

    def tap(self, layers: Sequence[int]) -> list[int]:
        """Keep these too, in caches made from now on. Returns their places among those kept."""

    def embeddings(self, tokens: Sequence[int]) -> Floats: ...

    def output_weights(self, tokens: Sequence[int]) -> Floats:
        """The rows of the output layer."""


class HiddenStates:
    """For each slot of a cache, [tapped layer, width].

    A GPU's latest rows stay there, where a head reads them without a wait. Those that are kept
    go to the host during the next pass.
    """

    def __init__(self) -> None:
        self._rows: Floats = np.empty((0, 0, 0), np.float32)
        self._length = 0
        self._resident: dict[int, Sequence[ResidentRow]] = {}  # slots that `_rows` lacks

    def __getitem__(self, slots: Sequence[int]) -> Floats:
        self._store([slot for slot in self._resident if slot in slots])
        return self._rows[list(slots)]

    def joined(self, slots: Sequence[int], layers: Sequence[int]) -> Rows:
        """Those layers' states side by side, wherever they are."""
        if self._resident.keys().isdisjoint(slots):
            return np.take(self._rows[list(slots)], layers, 1).reshape(len(slots), -1)
        held = (self._resident.get(slot) or self._rows[slot] for slot in slots)
        return [tuple([states[layer] for layer in layers]) for states in held]

    def view(self, start: int, end: int) -> Floats:
        self._store([*self._resident])
        return self._rows[start:end]

    def append(self, rows: Floats) -> None:
        self._grow(len(rows), rows.shape[1:])
        self._rows[self._length - len(rows) : self._length] = rows

    def append_resident(self, rows: Sequence[Sequence[ResidentRow]], width: int) -> None:
        self._resident |= enumerate(rows, self._length)
        self._grow(len(rows), (len(rows[0]), width))

    def offload(self) -> None:
        """Start to move the resident rows to the host, without a wait."""
        self._store([slot for slot, row in self._resident.items() if row[-1].has_arrived])
        for row in self._resident.values():
            for state in row:
                state.prefetch()

    def keep(self, length: int, slots: Sequence[int]) -> None:
        if not self._length:
            return
        if self._resident:
            places = dict(zip(slots, range(length, length + len(slots)), strict=True))
            self._resident = {
                places.get(slot, slot): row
                for slot, row in self._resident.items()
                if slot < length or slot in places
            }
        self._rows[length : length + len(slots)] = self._rows[list(slots)]
        self._length = length + len(slots)
        if len(self._rows) > 2 * self._length + 128:  # a prefix was cut back to save memory
            self._rows = self._rows[: self._length].copy()

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._rows, twin._resident = self._rows[: self._length].copy(), dict(self._resident)
        return twin

    def _grow(self, count: int, shape: Sequence[int]) -> None:
        end = self._length + count
        if end > len(self._rows):
            grown = np.empty((end + end // 4 + 64, *shape), np.float32)
            if self._length:
                grown[: self._length] = self._rows[: self._length]
            self._rows = grown
        self._length = end

    def _store(self, slots: Sequence[int]) -> None:
        for slot in slots:  # all share one wait
            for state in self._resident[slot]:
                state.prefetch()
        for slot in slots:
            for layer, state in enumerate(self._resident[slot]):
                self._rows[slot, layer] = np.asarray(state)
            del self._resident[slot]


class KeepsHiddenStates(Protocol):
    """A Tappable model's cache."""

    hidden: HiddenStates


def keep_states(spans: Sequence[Span], states: Floats) -> None:
    """Give each span's cache its rows of a pass's states."""
    for span in spans:
        cast(KeepsHiddenStates, span.cache).hidden.append(states[: len(span.tokens)])
        states = states[len(span.tokens) :]


class ResidentStates:
    """Does the same for a GPU's passes, while each of them runs."""

    def __init__(self) -> None:
        self._latest = weakref.WeakSet[HiddenStates]()  # those that got rows from the last pass

    def offload(self) -> None:
        """By the next pass, the rejected drafts' rows have been dropped."""
        while self._latest:
            self._latest.pop().offload()

    def keep(self, spans: Sequence[Span], states: Sequence[ResidentRows]) -> None:
        """`states` has the rows of each tapped layer."""
        start = 0
        for span in spans:
            hidden, end = cast(KeepsHiddenStates, span.cache).hidden, start + len(span.tokens)
            rows = [[each[row] for each in states] for row in range(start, end)]
            hidden.append_resident(rows, states[0].width)
            self._latest.add(hidden)
            start = end
