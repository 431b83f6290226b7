"""The native backend's cache: the state of every layer, for one sequence and its draft tree."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from leadout.cache.attention import SPARE_PAGES, AttentionState, WindowState
from leadout.cache.hidden_states import HiddenStates
from leadout.cache.protocol import BoundedCache, CacheFullError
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
    PendingTokens,
    Pool,
    ResidentRows,
    Rows,
)
from leadout.model import Span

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
        self._list_parts()

    def __len__(self) -> int:
        return self._trunk + len(self._parents)

    def reserve(self, tokens: int) -> None:
        """Allocate all that `add` needs for so many tokens. What the cache holds stays the same."""
        start = self._trunk + len(self._parents)
        for state in self._parts:
            state.reserve(start, start + tokens)

    def add(self, span: Span) -> KernelSpan:
        """Describe a span to the kernels, after `reserve`. Its pass must then run."""
        start = self._trunk + len(self._parents)
        self._link(span.parents)
        source, recurrent = self.source, None
        if self.recurrent:
            recurrent = self.recurrent.for_kernels(start, start + len(span.parents), self._trunk)
        return KernelSpan(
            span.tokens,
            span.scored,
            self._pages,
            self._trunk,
            self._parents,
            source._pages if source else [],
            len(source) if source else 0,
            recurrent,
        )

    def lend(self, tokens: Sequence[int], length: int) -> KernelSpan:
        """A head's rows, which all follow the first `length` slots and attend to them as their
        source. They take no slots."""
        parents = [length - 1] * len(tokens)
        return KernelSpan(tokens, len(tokens), [], length, parents, self._pages, length)

    def commit(self, length: int, snapshots: Sequence[int] = ()) -> None:
        if not self._bounded:  # full attention forgets nothing, so it needs no snapshots
            return
        held = self._snapshots
        self._snapshots = sorted([at for at in snapshots if at in held or self._reaches(at)])
        for state in self._bounded:
            state.commit(length, len(self), self._snapshots)

    def snapshot_bytes(self, lengths: Sequence[int]) -> int:
        return sum(state.snapshot_pages(lengths) * state.pool.page_bytes for state in self._bounded)

    def reachable(self, length: int) -> int:
        if self._reaches(length):
            return length
        earlier = (at for at in reversed(self._snapshots) if at < length and self._reaches(at))
        return next(earlier, 0)

    def keep(self, length: int, slots: Sequence[int] = ()) -> int:
        if self._bounded and (reached := self.reachable(length)) < length:
            length, slots = reached, ()
        parents, trunk = [], self._trunk
        renumbered = dict(zip(slots, range(length, length + len(slots)), strict=True))
        for slot in slots:
            parent = slot - 1 if slot < trunk else self._parents[slot - trunk]
            parents.append(renumbered.get(parent, parent))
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
        twin._list_parts()
        return twin

    def allocate(self, length: int, tapped: int, width: int) -> None:
        """Give an empty cache `length` slots, to be filled by `write_page` and `write_snapshot`."""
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

    def write_page(self, number: int, data: NDArray[np.uint8]) -> None:
        """`data` holds the arrays of `page`, one after another."""
        rest = _write(self._pages_numbered(number), data)
        for rows in self._hidden_rows(number):
            rows[:] = rest.view(rows.dtype).reshape(rows.shape)

    def write_snapshot(self, length: int, data: NDArray[np.uint8]) -> None:
        """`data` holds the arrays of `snapshot`, one after another."""
        _write(self._snapshot_pages(length) or [], data)

    def _list_parts(self) -> None:
        self._parts: list[AttentionState | RecurrentState] = [*self.states]
        self._parts += [self.recurrent] if self.recurrent else []
        self._bounded = [s for s in self._parts if isinstance(s, WindowState | RecurrentState)]

    def _reaches(self, length: int) -> bool:
        return all(state.reaches(length) for state in self._bounded)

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
    def _pages(self) -> list[Pages]:
        return [*map(AttentionState.for_kernels, self.states)]

    def _link(self, parents: Sequence[int]) -> None:
        for parent in parents:
            if not self._parents and parent == self._trunk - 1:
                self._trunk += 1
            else:
                self._parents.append(parent)


def _read(pages: Sequence[tuple[Pool, Page]]) -> Arrays:
    return [pool.read(page) for pool, page in pages]


def _write(pages: Sequence[tuple[Pool, Page]], data: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Returns what is left of `data`."""
    for pool, page in pages:
        pool.write(page, data[: pool.page_bytes])
        data = data[pool.page_bytes :]
    return data


def cache_bytes(layout: CacheLayout, tokens: int) -> int:
    """The most that a cache of this many tokens holds, apart from its snapshots."""
    total = 0
    for kind, shape in layout.groups.items():
        window = kind.window + (2 + SPARE_PAGES) * PAGE_SLOTS
        total += (min(tokens, window) if kind.window else tokens) * shape.page_bytes // PAGE_SLOTS
    if recurrent := layout.recurrent_shape:
        total += recurrent.state_bytes + SPARE_INPUTS * recurrent.input_bytes
    return total


def add_spans(spans: Sequence[Span]) -> list[KernelSpan]:
    """Add them to their caches, or none if memory runs out. Their pass must then run."""
    caches: list[Any] = []
    try:
        for span in spans:
            caches.append(span.cache)
            caches[-1].reserve(len(span.parents))
    except MemoryError as error:
        raise CacheFullError(str(error) or "out of memory; use fewer tokens") from None
    return [*map(PagedCache.add, caches, spans)]


def run_spans(recorded: Pass, spans: Sequence[Span], *inputs: Floats) -> list[Floats]:
    return recorded.run(add_spans(spans), *inputs)


def queue_spans(
    recorded: Pass, spans: Sequence[Span], *inputs: Rows, pending: PendingTokens | None = None
) -> Sequence[ResidentRows]:
    """On a GPU, `run_spans` without a wait."""
    assert recorded.run_resident
    return recorded.run_resident(add_spans(spans), *inputs, pending=pending)


def run_rows(recorded: Pass, tokens: Sequence[int], *inputs: Floats) -> Floats:
    """The first result of a pass that was recorded with an empty CacheLayout."""
    return recorded.run([uncached_span(tokens)], *inputs)[0]


def queue_rows(recorded: Pass, rows: Rows) -> ResidentRows:
    """On a GPU, `run_rows` without a wait, for a pass that embeds nothing."""
    assert recorded.run_resident
    return recorded.run_resident([uncached_span([0] * len(rows))], rows)[0]


def uncached_span(tokens: Sequence[int]) -> KernelSpan:
    return KernelSpan(tokens, 0, [], len(tokens), [], [], 0, None)
