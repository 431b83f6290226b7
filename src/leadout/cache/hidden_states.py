"""What a head reads of its target."""

import copy
from collections.abc import Sequence
from typing import Protocol, Self, cast

import numpy as np

from leadout.kernels import Floats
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
    """For each slot of a cache, [tapped layer, width]."""

    def __init__(self) -> None:
        self._rows: Floats = np.empty((0, 0, 0), np.float32)
        self._length = 0

    def __getitem__(self, slots: Sequence[int]) -> Floats:
        return self._rows[list(slots)]

    def view(self, start: int, end: int) -> Floats:
        return self._rows[start:end]

    def append(self, rows: Floats) -> None:
        end = self._length + len(rows)
        if end > len(self._rows):
            grown = np.empty((end + end // 4 + 64, *rows.shape[1:]), np.float32)
            if self._length:
                grown[: self._length] = self._rows[: self._length]
            self._rows = grown
        self._rows[self._length : end] = rows
        self._length = end

    def keep(self, length: int, slots: Sequence[int]) -> None:
        if self._length:
            self._rows[length : length + len(slots)] = self[slots]
            self._length = length + len(slots)
            if len(self._rows) > 2 * self._length + 128:  # a prefix was cut back to save memory
                self._rows = self._rows[: self._length].copy()

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._rows = self._rows[: self._length].copy()
        return twin


class KeepsHiddenStates(Protocol):
    """A Tappable model's cache."""

    hidden: HiddenStates


def keep_states(spans: Sequence[Span], states: Floats) -> None:
    """Give each span's cache its rows of a pass's states."""
    for span in spans:
        cast(KeepsHiddenStates, span.cache).hidden.append(states[: len(span.tokens)])
        states = states[len(span.tokens) :]
