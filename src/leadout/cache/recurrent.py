"""One sequence's state for all the recurrent layers. csrc/recurrence.h describes the method."""

import copy
from collections.abc import Collection, Sequence
from typing import Self

from leadout.kernels import Buffer, RecurrentShape, RecurrentSpan

SPARE_INPUTS = 32  # buffers kept for reuse, or the drafts of every step would map and unmap them


class RecurrentState:
    def __init__(self, shape: RecurrentShape) -> None:
        self._shape = shape
        self.state = Buffer(shape.state_bytes)  # after the first `folded` slots
        self.folded = self._committed = 0
        self.inputs: list[Buffer] = []  # of each slot after those
        self._spare: list[Buffer] = []
        self._snapshots: dict[int, Buffer] = {}  # states by length; never written again
        self._wanted: Collection[int] = ()

    def reaches(self, length: int) -> bool:
        return length == 0 or length >= self.folded or length in self._snapshots

    def commit(self, committed: int, filled: int, snapshots: Collection[int]) -> None:
        self._committed, self._wanted = committed, snapshots
        self._snapshots = {at: state for at, state in self._snapshots.items() if at in snapshots}
        if self.folded in snapshots and self.folded not in self._snapshots:
            self._snapshots[self.folded] = _copy(self.state)

    def for_kernels(self, start: int, end: int, trunk: int) -> RecurrentSpan:
        """Describes the pass that adds slots [start, end), and assumes that it will run."""
        folded, self.folded = self.folded, max(min(self._committed, trunk), self.folded)
        inputs = self.inputs + [self._new_input() for _ in range(max(start, self.folded), end)]
        done = min(start, self.folded) - folded
        self.inputs = inputs[done:]
        self._spare += inputs[:done]
        due = [at for at in self._wanted if folded < at <= self.folded]
        taken = {at: Buffer(self._shape.state_bytes) for at in due}
        self._snapshots |= taken
        return RecurrentSpan(self.state, folded, self.folded, inputs, [*taken.items()])

    def keep(self, length: int, slots: Sequence[int]) -> None:
        if length < self.folded:
            self.state.view()[:] = self._snapshots[length].view() if length else 0
            self.folded = length
        inputs = [self.inputs[slot - self.folded] for slot in (*range(self.folded, length), *slots)]
        self._spare += {*self.inputs} - {*inputs}
        del self._spare[SPARE_INPUTS:]
        self.inputs, self._committed = inputs, min(self._committed, length)
        self._snapshots = {at: state for at, state in self._snapshots.items() if at <= length}

    def allocate(self, length: int) -> None:
        """Have a new state stand for `length` slots."""
        self.folded = self._committed = length

    def snapshot(self, length: int) -> list[Buffer] | None:
        """The state after `length` slots, if it is still held."""
        state = self.state if length == self.folded else self._snapshots.get(length)
        return None if state is None else [state]

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.state, twin.inputs, twin._spare = _copy(self.state), [*map(_copy, self.inputs)], []
        twin._snapshots = {**self._snapshots}
        return twin

    def _new_input(self) -> Buffer:
        return self._spare.pop() if self._spare else Buffer(self._shape.input_bytes)


def _copy(buffer: Buffer) -> Buffer:
    twin = Buffer(len(buffer.view()))
    twin.view()[:] = buffer.view()
    return twin
