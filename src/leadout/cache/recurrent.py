"""One sequence's state for all the recurrent layers. csrc/recurrence.h describes the method."""

import copy
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Self

from leadout.kernels import Device, Page, RecurrentShape, RecurrentSpan

SPARE_INPUTS = 32  # pages kept for reuse, or the drafts of every step would allocate and free them


class RecurrentState:
    def __init__(self, device: Device, shape: RecurrentShape) -> None:
        self.pool, self._input_pool = device.pool(shape.state_bytes), device.pool(shape.input_bytes)
        self.state = self.pool.allocate()  # after the first `folded` slots
        self.folded = self._committed = 0
        self.inputs: list[Page] = []  # of each slot after those
        self._spare: list[Page] = []
        self._snapshots: dict[int, Page] = {}  # states by length; never written again
        self._wanted: Collection[int] = ()
        self._reserved: dict[int, Page] = {}  # for the snapshots that the next pass takes

    def reaches(self, length: int) -> bool:
        return length == 0 or length >= self.folded or length in self._snapshots

    def commit(self, committed: int, filled: int, snapshots: Collection[int]) -> None:
        self._committed, self._wanted = committed, snapshots
        self._snapshots = {at: state for at, state in self._snapshots.items() if at in snapshots}
        if self.folded in snapshots and self.folded not in self._snapshots:
            with suppress(MemoryError):  # a snapshot only saves time
                self._snapshots[self.folded] = self.pool.allocate(copy_of=self.state)

    def reserve(self, start: int, end: int) -> None:
        """Allocate what the pass that adds slots [start, end) needs."""
        while len(self._spare) < end - max(start, self._committed):
            self._spare.append(self._input_pool.allocate())
        due = [at for at in self._wanted if self.folded < at <= self._committed]
        self._reserved = {at: self.pool.allocate() for at in due}

    def for_kernels(self, start: int, end: int, trunk: int) -> RecurrentSpan:
        """Describes the pass that adds slots [start, end), and assumes that it will run."""
        folded, target = self.folded, max(min(self._committed, trunk), self.folded)
        inputs = self.inputs + [self._new_input() for _ in range(max(start, target), end)]
        taken = {at: page for at, page in self._reserved.items() if at <= target}
        done = min(start, target) - folded
        self.folded, self.inputs = target, inputs[done:]
        self._spare += inputs[:done]
        self._snapshots, self._reserved = self._snapshots | taken, {}
        state, kept = self.pool.table([self.state]), self._input_pool.table(inputs)
        return RecurrentSpan(state, folded, target, kept, [*taken.items()])

    def keep(self, length: int, slots: Sequence[int]) -> None:
        if length < self.folded:
            if length:
                self.pool.copy(self.state, self._snapshots[length])
            else:
                self.state = self.pool.allocate()
            self.folded = length
        inputs = [self.inputs[slot - self.folded] for slot in (*range(self.folded, length), *slots)]
        self._spare += {*self.inputs} - {*inputs}
        del self._spare[SPARE_INPUTS:]
        self.inputs, self._committed = inputs, min(self._committed, length)
        self._snapshots = {at: state for at, state in self._snapshots.items() if at <= length}

    def allocate(self, length: int) -> None:
        """Have a new state stand for `length` slots."""
        self.folded = self._committed = length

    def snapshot(self, length: int) -> list[Page] | None:
        """The state after `length` slots, if it is still held."""
        state = self.state if length == self.folded else self._snapshots.get(length)
        return None if state is None else [state]

    def snapshot_pages(self, lengths: Collection[int]) -> int:
        return len(lengths)

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.state, twin.inputs, twin._spare = (
            self.pool.allocate(self.state),
            [*map(self._input_pool.allocate, self.inputs)],
            [],
        )
        twin._snapshots, twin._reserved = {**self._snapshots}, {}
        return twin

    def _new_input(self) -> Page:
        return self._spare.pop() if self._spare else self._input_pool.allocate()
