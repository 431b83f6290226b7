"""The native backend's cache: the state of every layer, for one sequence and its draft tree."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from leadout.cache.attention import SPARE_PAGES, AttentionState, WindowState
from leadout.cache.hidden_states import HiddenStates
from leadout.cache.protocol import BoundedCache
from leadout.cache.recurrent import SPARE_INPUTS, RecurrentState
from leadout.kernels import (
    PAGE_SLOTS,
    CacheLayout,
    Device,
    Floats,
    KernelSpan,
    Page,
    Pages,
    Pass,
    Pool,
)
from leadout.model import Span

# Each costs a window of pages or a recurrent state. The earliest ends the system prompt, and so is
# never evicted.
MAX_SNAPSHOTS = 4

Arrays = list[NDArray[Any]]


class PagedCache(BoundedCache):
    def __init__(self, device: Device, layout: CacheLayout) -> None:
        self.states = [
            WindowState(device, shape, kind.window)
            if kind.window
            else AttentionState(device, shape)
            for kind, shape in layout.groups.items()
        ]
        recurrent = layout.recurrent_shape
        self.recurrent = RecurrentState(device, recurrent) if recurrent else None
        self.source: PagedCache | None = None  # an encoder's output, or itself for a whole block
        self.hidden = HiddenStates()
        self._trunk = 0  # the leading slots, each of which follows the one before
        self._parents: list[int] = []  # of the slots after them
        self._snapshots: list[int] = []

    def __len__(self) -> int:
        return self._trunk + len(self._parents)

    def add(self, span: Span) -> KernelSpan:
        """Make room for the span's tokens, and describe it to the kernels."""
        start, end = len(self), len(self) + len(span.parents)
        for state in self.states:
            state.reserve(start, end)
        self._link(span.parents)
        pages, source = self._pages, self.source
        encoded = source._pages if source else []
        recurrent = self.recurrent.for_kernels(start, end, self._trunk) if self.recurrent else None
        return KernelSpan(
            span.tokens,
            span.scored,
            pages,
            self._trunk,
            self._parents,
            encoded,
            len(source or ()),
            recurrent,
        )

    def lend(self, tokens: Sequence[int], length: int) -> KernelSpan:
        """A head's rows, which all follow the first `length` slots and attend to them as their
        source. They take no slots."""
        parents = [length - 1] * len(tokens)
        return KernelSpan(tokens, len(tokens), [], length, parents, self._pages, length)

    def commit(self, length: int, snapshots: Sequence[int] = ()) -> None:
        if wanted := [at for at in snapshots if at >= len(self)]:
            self._snapshots = sorted({*self._snapshots, *wanted})
            del self._snapshots[1 : 1 - MAX_SNAPSHOTS]
        for state in self._parts:
            state.commit(length, len(self), self._snapshots)

    def reachable(self, length: int) -> int:
        candidates = length, *(at for at in reversed(self._snapshots) if at < length), 0
        return next(at for at in candidates if all(state.reaches(at) for state in self._parts))

    def keep(self, length: int, slots: Sequence[int] = ()) -> int:
        if (reached := self.reachable(length)) < length:
            length, slots = reached, ()
        renumbered = {slot: length + index for index, slot in enumerate(slots)}
        parents = [renumbered.get(parent, parent) for parent in map(self._parent, slots)]
        for state in self._parts:
            state.keep(length, slots)
        self.hidden.keep(length, slots)
        self._snapshots = [at for at in self._snapshots if at <= length]
        self._trunk = min(self._trunk, length)
        del self._parents[length - self._trunk :]
        self._link(parents)
        return length

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.states = [state.fork() for state in self.states]
        twin.recurrent = self.recurrent and self.recurrent.fork()
        twin._parents, twin.hidden = [*self._parents], self.hidden.fork()
        return twin

    def allocate(self, length: int, tapped: int, width: int) -> None:
        """Give an empty cache `length` slots, to be filled by `fill_page` and `fill_snapshot`."""
        for state in self._parts:
            state.allocate(length)
        if tapped:
            self.hidden.append(np.zeros((length, tapped, width), np.float32))
        self._trunk, self._snapshots = length, [length]

    def page(self, number: int) -> Arrays:
        """All that is kept for every slot, for the slots of one page. A GPU copies it over."""
        return [*_read(self._pages_numbered(number)), *self._hidden_rows(number)]

    def snapshot(self, length: int) -> Arrays | None:
        """The windows and the recurrent state at `length`, if they are still held."""
        pages = self._snapshot_pages(length)
        return None if pages is None else _read(pages)

    def fill_page(self, number: int, read: Callable[[Arrays], bool]) -> bool:
        """`read` fills arrays like those of `page`, and says whether it could."""
        return _fill(self._pages_numbered(number), self._hidden_rows(number), read)

    def fill_snapshot(self, length: int, read: Callable[[Arrays], bool]) -> bool:
        return _fill(self._snapshot_pages(length) or [], [], read)

    def _pages_numbered(self, number: int) -> list[tuple[Pool, Page]]:
        return [(s.pool, s.pages[number]) for s in self.states if not isinstance(s, WindowState)]

    def _snapshot_pages(self, length: int) -> list[tuple[Pool, Page]] | None:
        parts = [(state.pool, state.snapshot(length)) for state in self._bounded]
        if any(pages is None for _, pages in parts):
            return None
        return [(pool, page) for pool, pages in parts for page in pages or ()]

    def _hidden_rows(self, number: int) -> Arrays:
        rows = self.hidden.view(number * PAGE_SLOTS, (number + 1) * PAGE_SLOTS)
        return [rows] if rows.size else []

    @property
    def needs_snapshots(self) -> bool:
        return bool(self._bounded)

    @property
    def _bounded(self) -> list[WindowState | RecurrentState]:
        return [part for part in self._parts if isinstance(part, WindowState | RecurrentState)]

    @property
    def _parts(self) -> list[AttentionState | RecurrentState]:
        return [*self.states, self.recurrent] if self.recurrent else [*self.states]

    @property
    def _pages(self) -> list[Pages]:
        return [state.for_kernels() for state in self.states]

    def _parent(self, slot: int) -> int:
        return slot - 1 if slot < self._trunk else self._parents[slot - self._trunk]

    def _link(self, parents: Sequence[int]) -> None:
        for parent in parents:
            if not self._parents and parent == self._trunk - 1:
                self._trunk += 1
            else:
                self._parents.append(parent)


def _read(pages: Sequence[tuple[Pool, Page]]) -> Arrays:
    return [pool.read(page) for pool, page in pages]


def _fill(pages: Sequence[tuple[Pool, Page]], more: Arrays, read: Callable[[Arrays], bool]) -> bool:
    arrays: Arrays = [np.empty(pool.page_bytes, np.uint8) for pool, _ in pages]
    if not read([*arrays, *more]):
        return False
    for (pool, page), data in zip(pages, arrays, strict=True):
        pool.write(page, data)
    return True


def cache_bytes(layout: CacheLayout, tokens: int) -> int:
    """The most that a cache of this many tokens holds."""
    total = 0
    for kind, shape in layout.groups.items():
        windows = (1 + MAX_SNAPSHOTS) * (kind.window + (2 + SPARE_PAGES) * PAGE_SLOTS)
        total += (min(tokens, windows) if kind.window else tokens) * shape.page_bytes // PAGE_SLOTS
    if recurrent := layout.recurrent_shape:
        total += (1 + MAX_SNAPSHOTS) * recurrent.state_bytes + SPARE_INPUTS * recurrent.input_bytes
    return total


def run_spans(recorded: Pass, spans: Sequence[Span], *inputs: Floats) -> list[Floats]:
    return recorded.run([cast(PagedCache, span.cache).add(span) for span in spans], *inputs)


def run_rows(recorded: Pass, tokens: Sequence[int], *inputs: Floats) -> Floats:
    """The first result of a pass that was recorded with an empty CacheLayout."""
    span = Span(PagedCache(recorded.device, CacheLayout()), tokens, range(-1, len(tokens) - 1), 0)
    return run_spans(recorded, [span], *inputs)[0]
