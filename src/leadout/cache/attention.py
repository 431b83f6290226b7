"""One sequence's keys and values for a group of attention layers, in pages."""

import copy
from collections.abc import Collection, Sequence
from typing import Self

from leadout.errors import OutOfMemoryError
from leadout.kernels import PAGE_SLOTS, CacheShape, Device, Page, Pages

# Pages kept past the last slot, or the drafts of every step would allocate and free them.
SPARE_PAGES = 2


class AttentionState:
    """Full attention, which keeps every slot."""

    def __init__(self, device: Device, shape: CacheShape) -> None:
        self._device, self._shape, self.pool = device, shape, device.pool(shape.page_bytes)
        self.pages: list[Page] = []
        self._first = 0  # the number of pages[0]
        self._shared = 0  # pages before this number may belong to a fork too

    def for_kernels(self) -> Pages:
        return self.pool.table(self.pages, self._first)

    def keep(self, length: int, slots: Sequence[int]) -> None:
        if moved := [slot for place, slot in enumerate(slots, length) if slot != place]:
            first = length + len(slots) - len(moved)
            self.reserve(first, first + len(moved))
            self._device.move_slots(self._shape, self.for_kernels(), moved, first)
        del self.pages[(length + len(slots)) // PAGE_SLOTS + 1 + SPARE_PAGES - self._first :]
        self._shared = min(self._shared, self._end)

    def reserve(self, start: int, end: int) -> None:
        """Make slots [start, end) safe to write."""
        try:
            while self._shared > start // PAGE_SLOTS:
                index = self._shared - 1 - self._first
                self.pages[index] = self.pool.allocate(copy_of=self.pages[index])
                self._shared -= 1
            while (self._first + len(self.pages)) * PAGE_SLOTS < end:
                self.pages.append(self.pool.allocate())
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"at {end} tokens {error}") from None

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

    def __init__(self, device: Device, shape: CacheShape, window: int) -> None:
        super().__init__(device, shape)
        self._window = window
        # By length: the number of the first page that the next token would see, and the pages.
        self._snapshots: dict[int, tuple[int, list[Page]]] = {}

    def reaches(self, length: int) -> bool:
        """Whether the state after the first `length` slots can be restored."""
        return length == 0 or length in self._snapshots or self._first_seen(length) >= self._first

    def commit(self, committed: int, filled: int, snapshots: Collection[int]) -> None:
        """`filled` counts the slots that have been written."""
        settled = min(committed, filled)
        self._snapshots = {
            length: self._snapshots.get(length) or self._snapshot(length)
            for length in snapshots
            if length in self._snapshots or (length <= settled and self.reaches(length))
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

    def snapshot(self, length: int) -> list[Page] | None:
        """The pages that the token after `length` slots attends to, if they are still held."""
        if not self.reaches(length):
            return None
        return (self._snapshots.get(length) or self._snapshot(length))[1]

    def snapshot_pages(self, lengths: Collection[int]) -> int:
        """How many pages the snapshots at these lengths hold. Those that overlap share theirs."""
        count = counted = 0
        for length in sorted(lengths):
            end = -(-length // PAGE_SLOTS)
            count, counted = count + end - max(self._first_seen(length), counted), end
        return count

    def _first_seen(self, length: int) -> int:
        """The number of the first page that the token after `length` slots attends to."""
        return max(length + 1 - self._window, 0) // PAGE_SLOTS

    def _snapshot(self, length: int) -> tuple[int, list[Page]]:
        first, end = self._first_seen(length), -(-length // PAGE_SLOTS)
        return first, self.pages[first - self._first : end - self._first]
