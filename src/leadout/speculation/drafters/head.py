"""A head that reads the target's hidden states, as the drafter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from leadout.cache.cached_tokens import PREFILL_ROWS
from leadout.cache.tokens import Path, Tokens
from leadout.kernels import Floats
from leadout.model import Cache, Span
from leadout.speculation.drafters.protocol import (
    DeclaredDrafter,
    Draft,
    Query,
    Reads,
    split_drafts,
)

MAX_DEPTH = 24  # each level takes a pass, and this far from the target's states a head is no good
MAX_ROWS = 256  # of drafts, which pile up while no token is committed, as under beam search


class Head(Protocol):
    token_ids: NDArray[np.int64]  # the target's, for each of the head's logits
    context_length: int
    cache_bytes_per_token: int
    weight_format: str
    weight_bytes: int

    def new_cache(self, source: Sequence[int] = ()) -> Cache: ...

    def fuse(self, states: Floats) -> Floats:
        """From the target's states, side by side, to what a row reads."""

    def forward(self, spans: Sequence[Span], hidden: Floats) -> tuple[Floats, Floats]:
        """`hidden` has a row for each token. Returns the scored rows' logits and outputs."""


@dataclass(frozen=True)
class _Row:
    slot: int
    output: Floats
    logits: Floats


@dataclass(frozen=True)
class _Job:
    span: Span
    hidden: Floats
    paths: Sequence[Path]  # of its scored rows


class _HeadCache:
    """One sequence in the head's cache: rows made from the target's states, and then drafts."""

    def __init__(self, head: Head) -> None:
        self._head, self._cache = head, head.new_cache()
        self._text = Tokens.of(())
        self._prefilled = self._slots = 0
        self.rows: dict[Path, _Row] = {}

    def missing(self, text: Tokens) -> int:
        return len(text) - 1 - max(min(self._prefilled, text.shared_length(self._text) - 1), 0)

    def follow(self, text: Tokens) -> None:
        """Even accepted drafts are dropped: the target's states are better than the head's."""
        same_text = len(text) == len(self._text) == text.shared_length(self._text)
        if not same_text or len(self.rows) > MAX_ROWS:
            self._prefilled = self._slots = max(len(text) - 1 - max(self.missing(text), 1), 0)
            self._cache.keep(self._prefilled)
            self._text, self.rows = text, {}

    def prefill(self, query: Query, columns: Sequence[int]) -> _Job | None:
        start, end = self._prefilled, min(self._prefilled + PREFILL_ROWS, len(self._text) - 1)
        if start >= end or query._target is None:
            return None
        if (states := query._target.hidden(self._text.prefix(end), start)) is None:
            return None
        self._prefilled = self._slots = end
        paths: list[Path] = [()] if end == len(self._text) - 1 else []
        tokens, parents = self._text[start + 1 : end + 1], range(start - 1, end - 1)
        hidden = self._head.fuse(np.take(states, columns, 1).reshape(len(states), -1))
        return _Job(Span(self._cache, tokens, parents, len(paths)), hidden, paths)

    def next_level(self, wanted: Sequence[Path]) -> _Job | None:
        """The next row on the way to each of these."""
        steps = (path[:depth] for path in wanted for depth in range(1, len(path) + 1))
        paths = [p for p in dict.fromkeys(steps) if p not in self.rows and p[:-1] in self.rows]
        if not paths:
            return None
        parents = [self.rows[path[:-1]] for path in paths]
        self._slots += len(paths)
        span = Span(self._cache, [p[-1] for p in paths], [up.slot for up in parents], len(paths))
        return _Job(span, np.stack([up.output for up in parents]), paths)

    def record(self, paths: Sequence[Path], outputs: Floats, logits: Floats) -> None:
        for row, path in enumerate(paths):
            self.rows[path] = _Row(self._slots - len(paths) + row, outputs[row], logits[row])


class HeadDrafter(DeclaredDrafter):
    def __init__(self, head: Head, layers: Sequence[int], columns: Sequence[int]) -> None:
        """`columns` are the places of the `layers` among all of the target's that are tapped."""
        self.head, self.reads, self._columns = head, Reads(hidden_layers=layers), columns
        self._size = int(head.token_ids.max()) + 1

    def cache_bytes(self, tokens: int) -> int:
        return tokens * self.head.cache_bytes_per_token

    def missing(self, text: Tokens, state: dict[str, Any]) -> int:
        return int(state["head"].missing(text)) if "head" in state else len(text) - 1

    def prefill(self, query: Query) -> None:
        cache = self._cache(query)
        if job := cache.prefill(query, self._columns):
            self._run({cache: job})

    def propose(self, queries: Sequence[Query]) -> list[Draft]:
        wanted: dict[_HeadCache, tuple[Query, list[Path]]] = {}
        asked = [(self._cache(query), split_drafts(query)[1]) for query in queries]
        for query, (cache, path) in zip(queries, asked, strict=True):
            paths = wanted.setdefault(cache, (query, []))[1]
            paths += [path] if len(path) < MAX_DEPTH else []
        while jobs := {
            cache: job
            for cache, (query, paths) in wanted.items()
            if (job := cache.prefill(query, self._columns) or cache.next_level(paths))
        }:
            self._run(jobs)
        rows = (cache.rows.get(path) for cache, path in asked)
        return [
            query.guess(self._spread(row.logits)) if row else Draft()
            for query, row in zip(queries, rows, strict=True)
        ]

    def _cache(self, query: Query) -> _HeadCache:
        if "head" not in query.state:
            query.state["head"] = _HeadCache(self.head)
        cache: _HeadCache = query.state["head"]
        cache.follow(split_drafts(query)[0])
        return cache

    def _run(self, jobs: dict[_HeadCache, _Job]) -> None:
        hidden = np.concatenate([job.hidden for job in jobs.values()])
        logits, outputs = self.head.forward([job.span for job in jobs.values()], hidden)
        for cache, job in jobs.items():
            cache.record(job.paths, outputs, logits)
            logits, outputs = logits[len(job.paths) :], outputs[len(job.paths) :]

    def _spread(self, logits: Floats) -> Floats:
        """From the head's trimmed vocabulary to the target's."""
        spread = np.full(self._size, -np.inf, np.float32)
        spread[self.head.token_ids] = logits
        return spread
