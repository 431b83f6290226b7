"""A head that reads the target's hidden states, as the drafter."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from leadout.backends.native.eagle3 import Head
from leadout.cache.cached_tokens import PREFILL_ROWS, Path, shared_length
from leadout.kernels import Floats
from leadout.model import Span
from leadout.speculation.drafters.protocol import Draft, Query

MAX_DEPTH = 24  # each level takes a pass, and this far from the target's states a head is lost
MAX_PLACES = 256  # they pile up while the text stands still, as it does under beam search


@dataclass(frozen=True)
class _Place:
    slot: int
    output: Floats
    logits: Floats


@dataclass(frozen=True)
class _Job:
    span: Span
    hidden: Floats
    paths: Sequence[Path]  # of its scored rows


class _Reading:
    """One sequence in the head's cache: rows made from the target's states, and then guesses."""

    def __init__(self, head: Head) -> None:
        self._head, self._cache = head, head.new_cache()
        self._text: list[int] = []
        self._read = self._slots = 0
        self.places: dict[Path, _Place] = {}

    def follow(self, text: list[int]) -> None:
        """Guesses never stay, even right ones: the target's states are better than the head's."""
        if text != self._text or len(self.places) > MAX_PLACES:
            valid = min(shared_length(text, self._text) - 1, len(text) - 2)
            self._read = self._slots = max(min(self._read, valid), 0)
            self._cache.keep(self._read)
            self._text, self.places = text, {}

    def catch_up(self, query: Query, columns: Sequence[int]) -> _Job | None:
        start, end = self._read, min(self._read + PREFILL_ROWS, len(self._text) - 1)
        if start >= end or query._hidden is None:
            return None
        if (states := query._hidden(self._text[:end], start)) is None:
            return None
        self._read = self._slots = end
        paths: list[Path] = [()] if end == len(self._text) - 1 else []
        tokens, parents = self._text[start + 1 : end + 1], range(start - 1, end - 1)
        hidden = self._head.fuse(np.take(states, columns, 1).reshape(len(states), -1))
        return _Job(Span(self._cache, tokens, parents, len(paths)), hidden, paths)

    def grow(self, wanted: Sequence[Path]) -> _Job | None:
        """The next place on the way to each of these."""
        steps = (path[:depth] for path in wanted for depth in range(1, len(path) + 1))
        paths = [p for p in dict.fromkeys(steps) if p not in self.places and p[:-1] in self.places]
        if not paths:
            return None
        parents = [self.places[path[:-1]] for path in paths]
        self._slots += len(paths)
        span = Span(self._cache, [p[-1] for p in paths], [up.slot for up in parents], len(paths))
        return _Job(span, np.stack([up.output for up in parents]), paths)

    def record(self, paths: Sequence[Path], outputs: Floats, logits: Floats) -> None:
        for row, path in enumerate(paths):
            self.places[path] = _Place(self._slots - len(paths) + row, outputs[row], logits[row])


class HeadDrafter:
    def __init__(self, head: Head, columns: Sequence[int]) -> None:
        """`columns` are the places, among the target's tapped layers, of those that it reads."""
        self.head, self._columns = head, columns
        self._size = int(head.token_ids.max()) + 1
        self.cache_bytes_per_token = head.cache_bytes_per_token

    def propose(self, queries: Sequence[Query]) -> list[Draft]:
        wanted: dict[_Reading, tuple[Query, list[Path]]] = {}
        asked: list[tuple[_Reading, Path]] = []
        for query in queries:
            if "head" not in query.state:
                query.state["head"] = _Reading(self.head)
            reading, committed = query.state["head"], len(query.tokens) - query.drafted
            asked.append((reading, path := tuple(query.tokens[committed:])))
            if reading not in wanted:
                reading.follow(query.tokens[:committed])
                wanted[reading] = query, []
            if len(path) < MAX_DEPTH:
                wanted[reading][1].append(path)

        while jobs := {
            reading: job
            for reading, (query, paths) in wanted.items()
            if (job := reading.catch_up(query, self._columns) or reading.grow(paths))
        }:
            hidden = np.concatenate([job.hidden for job in jobs.values()])
            logits, outputs = self.head.forward([job.span for job in jobs.values()], hidden)
            for reading, job in jobs.items():
                reading.record(job.paths, outputs, logits)
                logits, outputs = logits[len(job.paths) :], outputs[len(job.paths) :]

        places = (reading.places.get(path) for reading, path in asked)
        return [
            query.guess(self._spread(place.logits)) if place else Draft()
            for query, place in zip(queries, places, strict=True)
        ]

    def _spread(self, logits: Floats) -> Floats:
        """From the head's trimmed vocabulary to the target's."""
        spread = np.full(self._size, -np.inf, np.float32)
        spread[self.head.token_ids] = logits
        return spread
