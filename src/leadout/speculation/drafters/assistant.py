"""The drafter for a head that attends to the target's keys and values.

It has no cache, and so no prefill. A draft depends on those before it only through the output of
its parent.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, cast

import numpy as np

from leadout.cache.hidden_states import KeepsHiddenStates
from leadout.cache.tokens import Path, Tokens
from leadout.kernels import Floats
from leadout.logits import SparseLogits
from leadout.model import Cache
from leadout.speculation.drafters.head import MAX_DEPTH, MAX_ROWS, next_paths
from leadout.speculation.drafters.protocol import (
    DeclaredDrafter,
    Draft,
    Query,
    Reads,
    by_sequence,
    split_drafts,
)

Rows = dict[Path, tuple[Floats, SparseLogits]]  # each one's output and logits


@dataclass(frozen=True)
class Level:
    """One sequence's rows in a pass. They all attend to the first `length` slots of `cache`."""

    query: Query
    cache: Cache  # the target's
    length: int
    tokens: Sequence[int]
    hidden: Floats


class Assistant(Protocol):
    def forward(self, levels: Sequence[Level]) -> tuple[Sequence[SparseLogits], Floats]:
        """The logits and the output of every row."""


class AssistantDrafter(DeclaredDrafter):
    def __init__(self, head: Assistant, layer: int, column: int) -> None:
        """`column` is the index of `layer` among the target's tapped layers."""
        self._head, self._column = head, column
        self.reads = Reads(hidden_layers=[layer], keys_and_values=True)

    def propose(self, queries: Sequence[Query]) -> list[Draft]:
        sequences = []
        for group in by_sequence(queries):
            paths = [split_drafts(queries[index])[1] for index in group]
            sequences.append((queries[group[0]], [p for p in paths if len(p) < MAX_DEPTH]))
            _follow(queries[group[0]])
        while levels := [due for each in sequences if (due := self._next_level(*each))]:
            logits, outputs = self._head.forward([level for level, _ in levels])
            scored = zip(outputs, logits, strict=True)
            for level, paths in levels:
                level.query.state["rows"].update(zip(paths, scored, strict=False))
        rows = (query.state["rows"].get(split_drafts(query)[1]) for query in queries)
        return [
            query.guess(row[1]) if row else Draft()
            for query, row in zip(queries, rows, strict=True)
        ]

    def _next_level(self, query: Query, wanted: Sequence[Path]) -> tuple[Level, list[Path]] | None:
        rows: Rows = query.state["rows"]
        text: Tokens = query.state["text"]
        paths: list[Path] = next_paths(wanted, rows) if rows else [()]
        length = len(text) - 1
        if not (paths and length and query._target):
            return None
        if (cache := query._target.settled(text.prefix(length))) is None:
            return None
        if rows:
            tokens, hidden = [p[-1] for p in paths], np.stack([rows[p[:-1]][0] for p in paths])
        else:
            states = cast(KeepsHiddenStates, cache).hidden[[length - 1]]
            tokens, hidden = [text[-1]], np.ascontiguousarray(states[:, self._column])
        return Level(query, cache, length, tokens, hidden), paths


def _follow(query: Query) -> None:
    """Rows are kept for as long as the committed text stays the same."""
    text, state = split_drafts(query)[0], query.state
    before = state.get("text", Tokens.of(()))
    if not text.equals(before) or len(state["rows"]) > MAX_ROWS:
        state.update(text=text, rows={})
