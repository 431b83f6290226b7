"""One sequence's keys and values for a group of attention layers, in pages."""

import copy
from collections.abc import Collection, Sequence
from typing import Self

from leadout.errors import LeadoutError
from leadout.kernels import PAGE_SLOTS, Buffer, CacheShape, Cpu, Pages
from leadout.machine import available_memory, format_bytes

# The free memory is read again each time that a cache grows by this much.
GROWTH_BYTES = 64 << 20
# Pages kept past the last slot, or the drafts of every step would map and unmap them.
SPARE_PAGES = 2


class AttentionState:
    """Full attention, which keeps every slot."""

    def __init__(self, cpu: Cpu, shape: CacheShape) -> None:
        self._cpu, self._shape = cpu, shape
        self.pages: list[Buffer] = []
        self._first = 0  # the number of pages[0]
        self._shared = 0  # pages before this number may belong to a fork too

    def for_kernels(self) -> Pages:
        return Pages(self._first, self.pages)

    def reaches(self, length: int) -> bool:
        """Whether the state after the first `length` slots can be restored."""
        return True

    def commit(self, committed: int, filled: int, snapshots: Collection[int]) -> None:
        """`filled` counts the slots that have been written."""

    def keep(self, length: int, slots: Sequence[int]) -> None:
        if moved := [slot for place, slot in enumerate(slots, length) if slot != place]:
            first = length + len(slots) - len(moved)
            self.reserve(first, first + len(moved))
            self._cpu.move_slots(self._shape, self.for_kernels(), moved, first)
        del self.pages[(length + len(slots)) // PAGE_SLOTS + 1 + SPARE_PAGES - self._first :]
        self._shared = min(self._shared, self._end)

    def reserve(self, start: int, end: int) -> None:
        """Make slots [start, end) safe to write."""
        size = self._shape.page_bytes
        while self._shared > start // PAGE_SLOTS:
            own, index = Buffer(size), self._shared - 1 - self._first
            own.view()[:] = self.pages[index].view()
            self.pages[index] = own
            self._shared -= 1
        while self._end * PAGE_SLOTS < end:
            held = len(self.pages) * size
            if held // GROWTH_BYTES != (held + size) // GROWTH_BYTES:
                _require_memory(max(size, GROWTH_BYTES), end)
            self.pages.append(Buffer(size))

    def allocate(self, length: int) -> None:
        """Give an empty state the pages that the token after `length` slots attends to."""
        self.reserve(length, length)

    def fork(self) -> Self:
        """Pages are copied only when one of the two writes to them."""
        self._shared = self._end
        twin = copy.copy(self)
        twin.pages = [*self.pages]
        return twin

    @property
    def _end(self) -> int:
        return self._first + len(self.pages)


class WindowState(AttentionState):
    """Sliding-window attention. It holds the pages of the window, and those of its snapshots."""

    def __init__(self, cpu: Cpu, shape: CacheShape, window: int) -> None:
        super().__init__(cpu, shape)
        self._window = window
        # By length: the number of the first page that the next token would see, and the pages.
        self._snapshots: dict[int, tuple[int, list[Buffer]]] = {}

    def reaches(self, length: int) -> bool:
        return length == 0 or length in self._snapshots or self._first_seen(length) >= self._first

    def commit(self, committed: int, filled: int, snapshots: Collection[int]) -> None:
        settled = min(committed, filled)
        self._snapshots = {
            length: self._snapshots.get(length) or self._snapshot(length)
            for length in snapshots
            if length <= settled and self.reaches(length)
        }
        # One more page stays, because the next request often replaces the last few tokens.
        if (stale := self._first_seen(settled) - 1 - self._first) > 0:
            del self.pages[:stale]
            self._first += stale

    def keep(self, length: int, slots: Sequence[int]) -> None:
        if self._first_seen(length) < self._first:
            self._first, pages = self._snapshots[length] if length else (0, [])
            self.pages = [*pages]
            self._shared = self._end
        self._snapshots = {at: pages for at, pages in self._snapshots.items() if at <= length}
        super().keep(length, slots)

    def allocate(self, length: int) -> None:
        self._first = self._first_seen(length)
        super().allocate(length)

    def snapshot(self, length: int) -> list[Buffer] | None:
        """The pages that the token after `length` slots attends to, if they are still held."""
        if not self.reaches(length):
            return None
        return (self._snapshots.get(length) or self._snapshot(length))[1]

    def _first_seen(self, length: int) -> int:
        """The number of the first page that the token after `length` slots attends to."""
        return max(length + 1 - self._window, 0) // PAGE_SLOTS

    def _snapshot(self, length: int) -> tuple[int, list[Buffer]]:
        first, end = self._first_seen(length), -(-length // PAGE_SLOTS)
        return first, self.pages[first - self._first : end - self._first]


def _require_memory(needed: int, tokens: int) -> None:
    if needed > (available := available_memory()):
        raise LeadoutError(
            f"at {tokens} tokens the cache needs {format_bytes(needed)} more, but "
            f"{format_bytes(available)} is available; use fewer tokens or smaller weights"
        )
