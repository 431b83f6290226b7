"""Keys and values, in pages that come and go with the tokens."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, cast

from leadout.cache.hidden_states import HiddenStates
from leadout.errors import LeadoutError
from leadout.kernels import PAGE_SLOTS, Buffer, CacheShape, Cpu, Floats, Pass
from leadout.machine import available_memory, format_bytes
from leadout.model import Span

# The free memory is read again each time that a cache grows by this much.
GROWTH_BYTES = 64 << 20
NO_CACHE = CacheShape(1, 1, 1, 2)  # for a pass without attention


@dataclass(frozen=True)
class Source:
    """An encoder's output, as the keys and values that the decoder attends to."""

    pages: Sequence[Buffer] = ()
    length: int = 0


class PagedCache:
    def __init__(self, cpu: Cpu, shape: CacheShape, source: Source | None = None) -> None:
        self._cpu, self._shape = cpu, shape
        self.source = source or Source()
        self.pages: list[Buffer] = []
        self.hidden = HiddenStates()
        self.trunk = 0  # the leading slots, each of which follows the one before
        self.parents: list[int] = []  # of the slots after them
        self._shared = 0  # leading pages that a fork may hold too

    def __len__(self) -> int:
        return self.trunk + len(self.parents)

    def extend(self, parents: Sequence[int]) -> None:
        """Make room for tokens that follow these slots."""
        self._reserve(len(self), len(self) + len(parents))
        self._link(parents)

    def keep(self, length: int, slots: Sequence[int] = ()) -> None:
        renumbered = {slot: length + index for index, slot in enumerate(slots)}
        parents = [renumbered.get(parent, parent) for parent in map(self._parent, slots)]
        if moved := [slot for slot in slots if renumbered[slot] != slot]:
            first = renumbered[moved[0]]
            self._reserve(first, first + len(moved))
            self._cpu.move_slots(self._shape, self.pages, moved, first)
        self.hidden.keep(length, slots)
        self.trunk = min(self.trunk, length)
        del self.parents[length - self.trunk :]
        self._link(parents)
        # Two spare pages stay, or the drafts of every step would map and unmap them.
        del self.pages[len(self) // PAGE_SLOTS + 3 :]
        self._shared = min(self._shared, len(self.pages))

    def fork(self) -> Self:
        """A second cache with the same contents. Pages are copied only when written to."""
        self._shared = len(self.pages)
        twin = copy.copy(self)
        twin.pages, twin.parents = [*self.pages], [*self.parents]
        twin.hidden = self.hidden.fork()
        return twin

    def _parent(self, slot: int) -> int:
        return slot - 1 if slot < self.trunk else self.parents[slot - self.trunk]

    def _link(self, parents: Sequence[int]) -> None:
        for parent in parents:
            if not self.parents and parent == self.trunk - 1:
                self.trunk += 1
            else:
                self.parents.append(parent)

    def _reserve(self, start: int, end: int) -> None:
        """Make slots [start, end) safe to write."""
        size = self._shape.page_bytes
        while self._shared > start // PAGE_SLOTS:
            self._shared -= 1
            own = Buffer(size)
            own.view()[:] = self.pages[self._shared].view()
            self.pages[self._shared] = own
        while len(self.pages) * PAGE_SLOTS < end:
            held = len(self.pages) * size
            if held // GROWTH_BYTES != (held + size) // GROWTH_BYTES:
                _require_memory(max(size, GROWTH_BYTES), end)
            self.pages.append(Buffer(size))


def run_spans(recorded: Pass, spans: Sequence[Span], *inputs: Floats) -> list[Floats]:
    batch = []
    for span in spans:
        cache = cast(PagedCache, span.cache)
        cache.extend(span.parents)
        own = [*cache.pages], cache.trunk, [*cache.parents]
        batch.append((span.tokens, span.scored, *own, cache.source.pages, cache.source.length))
    return recorded.run(batch, *inputs)


def run_rows(recorded: Pass, tokens: Sequence[int], *inputs: Floats) -> Floats:
    """The first result of a pass that was recorded for NO_CACHE."""
    span = Span(PagedCache(recorded.cpu, NO_CACHE), tokens, range(-1, len(tokens) - 1), 0)
    return run_spans(recorded, [span], *inputs)[0]


def _require_memory(needed: int, tokens: int) -> None:
    if needed > (available := available_memory()):
        raise LeadoutError(
            f"at {tokens} tokens the cache needs {format_bytes(needed)} more, but "
            f"{format_bytes(available)} is available; use fewer tokens or smaller weights"
        )
