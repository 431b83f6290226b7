"""Output layers for drafters. With a vocabulary of 150,000 tokens or more, most of a drafter's
bytes would be its output layer, so it scores only frequent tokens and those in the context.

The idea is that of FR-Spec (Zhao et al. 2025), with the order of the ids in place of a corpus.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Self

import numpy as np
from numpy.typing import NDArray

from leadout.backends.native.resident_logits import ResidentLogits
from leadout.backends.native.weights import PANEL_ROWS
from leadout.cache.cached_tokens import Job
from leadout.cache.paged import queue_rows, queue_spans, run_rows, run_spans
from leadout.cache.sequence_caches import DrafterCache
from leadout.cache.tokens import Tokens
from leadout.kernels import (
    Arena,
    Device,
    DeviceMatrix,
    Floats,
    Format,
    Graph,
    Linear,
    Matrix,
    Pass,
    PendingTokens,
    Rows,
)
from leadout.logits import DeviceRow, SparseLogits
from leadout.speculation.drafters.protocol import OutputLayer, Query, split_drafts
from leadout.text.vocabulary import Vocabulary

Ids = NDArray[np.int64]

FREQUENT = 32768  # leading ids; BPE numbers its tokens roughly in order of frequency
CHARACTERS = 512  # SentencePiece lists single characters last, the most frequent first
ADDED = 512  # markers, such as the end of a turn; some vocabularies reserve thousands more
# Text in another language keeps using tokens outside the shortlist. Once they make up this share of
# its recent tokens, scoring the whole vocabulary costs less than the lost drafts.
UNLISTED_SHARE, RECENT, FEWEST_RECENT = 0.3, 128, 32
COPIED_ROWS = 1024  # rows are dequantized this many at a time


@dataclass(frozen=True)
class Trimming:
    """How the drafters of one target trim their output layers."""

    vocabulary: Vocabulary
    size: int  # the target's vocabulary size
    weights: str | None  # None keeps a drafter as it is stored, and trims nothing

    def applies_to(self, matrix: DeviceMatrix) -> bool:
        return self.weights is not None and matrix.outputs > 2 * FREQUENT

    def output_layer(
        self, device: Device, matrix: DeviceMatrix, ids: Ids | None = None
    ) -> OutputLayer:
        """`ids` maps each row to the target's token id, if the matrix has its own vocabulary."""
        if ids is None and self.applies_to(matrix):
            return Shortlist(device, matrix, self)
        return WholeOutput(
            device, matrix, np.arange(matrix.outputs) if ids is None else ids, self.size
        )

    def frequent_ids(self, size: int) -> Ids:
        tokens = self.vocabulary.tokens
        characters = (id_ for id_ in range(FREQUENT, size) if len(tokens.get(id_, "")) == 1)
        added = sorted(id_ for id_ in self.vocabulary.added if FREQUENT <= id_ < size)
        later = {*islice(characters, CHARACTERS), *added[:ADDED]}
        return np.array([*range(min(FREQUENT, size)), *sorted(later)], np.int64)


class WholeOutput:
    """Scores every row of a matrix, and drops the padding past the target's `size`."""

    nbytes = 0

    def __init__(self, device: Device, matrix: DeviceMatrix, ids: Ids, size: int) -> None:
        self._ids, self._size, graph = ids[ids < size], size, Graph(device)
        self._product = graph.finish(*graph.multiply(graph.given(matrix.inputs), Linear(matrix)))

    def score(self, states: Floats, queries: Sequence[Query]) -> list[SparseLogits]:
        rows = run_rows(self._product, [0] * len(states), states) if len(states) else ()
        return [SparseLogits(self._ids, row[: len(self._ids)], self._size) for row in rows]

    def queue(self, states: Rows, queries: Sequence[Query]) -> list[DeviceRow]:
        if not len(states):
            return []
        logits = ResidentLogits(queue_rows(self._product, states), ids=self._ids)
        return [DeviceRow(logits, row) for row in range(len(states))]


class Shortlist:
    def __init__(self, device: Device, matrix: DeviceMatrix, trimming: Trimming) -> None:
        self._cpu, self._width, self._size = device.cpu, matrix.inputs, trimming.size
        self._format = Format.Q4_0 if trimming.weights == "int4" else Format.Q6_0
        graph = Graph(device)
        self._read = graph.finish(graph.embed(matrix))
        ids = trimming.frequent_ids(min(matrix.outputs, self._size))
        # A token that the matrix lacks counts as listed, so that it is never added.
        self.listed = np.arange(self._size) >= matrix.outputs
        self.listed[ids] = True
        frequent = self.new_matrix(len(ids))
        self.copy_rows(frequent, ids.tolist(), 0)
        self.nbytes = frequent.nbytes
        self._frequent = WholeOutput(device, device.hold(frequent), ids, self._size)
        self._whole = WholeOutput(device, matrix, np.arange(matrix.outputs), self._size)

    def score(self, states: Floats, queries: Sequence[Query]) -> list[SparseLogits]:
        contexts = [self._context(query) for query in queries]
        # A rule that reads q gets the whole vocabulary, so that trimming never changes the text.
        is_whole = np.array(
            [q._needs_probs or c.is_unusual for q, c in zip(queries, contexts, strict=True)], bool
        )
        whole = iter(self._whole.score(states[is_whole], ()))
        frequent = iter(self._frequent.score(states[~is_whole], ()))
        return [
            next(whole) if wants_all else self._with_context(next(frequent), state, context)
            for state, context, wants_all in zip(states, contexts, is_whole, strict=True)
        ]

    def queue(self, states: Rows, queries: Sequence[Query]) -> list[DeviceRow]:
        """The context's rare tokens are scored on the host, so here they are left to lookup."""
        is_whole = any(self._context(query).is_unusual for query in queries)
        return (self._whole if is_whole else self._frequent).queue(states, queries)

    def new_matrix(self, rows: int) -> Matrix:
        return Matrix(Arena(packs=False), self._format, rows + -rows % PANEL_ROWS, self._width)

    def copy_rows(self, matrix: Matrix, ids: Sequence[int], start: int) -> None:
        """Quantize the rows of `ids[start:]` into their places in `matrix`."""
        for first in range(start - start % PANEL_ROWS, len(ids), COPIED_ROWS):
            part = [*ids[first : first + COPIED_ROWS]]
            rows = run_rows(self._read, part + part[:1] * (-len(part) % PANEL_ROWS))
            matrix.pack(self._cpu, Format.F32, rows.view(np.uint8), first)

    def _context(self, query: Query) -> "_Context":
        key = f"shortlist {id(self)}"
        context: _Context = query.state.get(key) or query.state.setdefault(key, _Context(self))
        context.follow(split_drafts(query)[0])
        return context

    def _with_context(self, logits: SparseLogits, state: Floats, own: "_Context") -> SparseLogits:
        if not own.ids:
            return logits
        panels = range(-(-len(own.ids) // PANEL_ROWS))
        values = self._cpu.multiply_panels(own.matrix(), state, panels)[: len(own.ids)]
        ids = np.concatenate([logits.ids, own.ids])
        return SparseLogits(ids, np.concatenate([logits.values, values]), self._size)


class _Context(DrafterCache):
    """The rare tokens in one sequence, in order of first use, and their rows of the output layer.
    They are few and change often, so the host scores them."""

    def __init__(self, shortlist: Shortlist) -> None:
        self._shortlist, self._text = shortlist, Tokens.of(())
        self.ids: list[int] = []
        self._positions: list[int] = []  # where each was first used
        self._known: set[int] = set()
        self._matrix, self._copied = shortlist.new_matrix(PANEL_ROWS), 0

    def fork(self) -> Self:
        # A fork starts empty, since it is cheap to rebuild from the text.
        return type(self)(self._shortlist)

    @property
    def is_unusual(self) -> bool:
        length = len(self._text)
        recent = len(self._positions) - bisect_left(self._positions, length - RECENT)
        return recent > UNLISTED_SHARE * max(min(length, RECENT), FEWEST_RECENT)

    def follow(self, text: Tokens) -> None:
        shared = text.shared_length(self._text)
        kept = bisect_left(self._positions, shared)
        self._known.difference_update(self.ids[kept:])
        del self.ids[kept:], self._positions[kept:]
        self._text, self._copied, listed = text, min(self._copied, kept), self._shortlist.listed
        for position, token in enumerate(text[shared:], shared):
            if not listed[token] and token not in self._known:
                self._known.add(token)
                self.ids.append(token)
                self._positions.append(position)

    def matrix(self) -> Matrix:
        if len(self.ids) > self._matrix.outputs:
            smaller, self._matrix = self._matrix, self._shortlist.new_matrix(2 * len(self.ids))
            self._matrix.view()[: smaller.nbytes] = smaller.view()
        if self._copied < len(self.ids):
            self._shortlist.copy_rows(self._matrix, self.ids, self._copied)
            self._copied = len(self.ids)
        return self._matrix


@dataclass(frozen=True)
class ShortlistedModel:
    """A draft model, with a shortlist in place of its output layer."""

    headless: Pass
    output: OutputLayer

    def score(self, jobs: Sequence[Job], queries: Sequence[Query]) -> list[SparseLogits]:
        (states,) = run_spans(self.headless, [span for span, _ in jobs])
        return self.output.score(states[_wanted_rows(jobs)], queries)

    def queue(
        self, jobs: Sequence[Job], queries: Sequence[Query], pending: PendingTokens
    ) -> list[DeviceRow]:
        (states,) = queue_spans(self.headless, [span for span, _ in jobs], pending=pending)
        assert self.output.queue
        return self.output.queue([states[row] for row in _wanted_rows(jobs)], queries)


def _wanted_rows(jobs: Sequence[Job]) -> list[int]:
    wanted, start = list[int](), 0
    for span, rows in jobs:
        wanted += [start + row for row in rows]
        start += span.scored
    return wanted
