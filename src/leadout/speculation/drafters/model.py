"""A smaller model as the drafter."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol, cast

from numpy.typing import ArrayLike

from leadout.cache.cached_tokens import PREFILL_ROWS, CachedTokens, Job
from leadout.cache.tokens import Path, Tokens
from leadout.kernels import PendingTokens
from leadout.kernels._drafting import split
from leadout.logits import DeviceRow
from leadout.model import Model, Span, abilities, run_pass
from leadout.speculation.drafters.guesses import Guesser, guess_each, guess_rows, queue_of
from leadout.speculation.drafters.protocol import NO_DRAFT, DeclaredDrafter, Draft, Query, Reads


class TrimmedModel(Protocol):
    """A draft model that scores only part of its vocabulary."""

    def score(self, jobs: Sequence[Job], queries: Sequence[Query]) -> Sequence[ArrayLike]:
        """Run the spans in one pass. `queries` has a query for each of the jobs' rows."""

    def queue(
        self, jobs: Sequence[Job], queries: Sequence[Query], pending: PendingTokens
    ) -> Sequence[DeviceRow]:
        """The same on a GPU, without a wait."""


class ModelDrafter(DeclaredDrafter):
    model: Model

    def __init__(
        self, model: Model, trimmed: TrimmedModel | None = None, whole_text: bool = True
    ) -> None:
        self.model, self._trimmed, self.reads = model, trimmed, Reads(whole_text=whole_text)
        self.queue_device = abilities(model).queue_device

    def propose(self, queries: Sequence[Query]) -> list[Draft]:
        queue = queue_of(queries[0])
        if not (self._trimmed or queue) and all(map(self._takes_whole_chain, queries)):
            return self._chains(queries)
        sequences: dict[int, tuple[Query, Tokens, list[Path], list[int]]] = {}
        context = self.model.context_length
        for index, query in enumerate(queries):
            if len(query.tokens) <= context and len(query.source) <= context:
                text, path = split(query.tokens, query.drafted)
                _, _, paths, indices = sequences.setdefault(id(query.state), (query, text, [], []))
                paths.append(path)
                indices.append(index)
        jobs, asked = [], []
        for query, text, paths, indices in sequences.values():
            jobs.append(self._job(cache := self.cache(query.state, query.source), text, paths))
            if queue:
                queue.caches.add(cache)
            asked += indices
        if len(sequences) == 1 and len(asked) == len(queries):
            return self._guess(jobs, queries)
        guesses = self._guess(jobs, [queries[index] for index in asked]) if jobs else []
        by_index = dict(zip(asked, guesses, strict=True))
        return [by_index.get(index, NO_DRAFT) for index in range(len(queries))]

    def missing(self, text: Tokens, state: dict[str, Any]) -> int:
        if len(text) > self.model.context_length:
            return 0  # it no longer drafts
        return int(state["cache"].missing(text)) if "cache" in state else len(text) - 1

    def prefill(self, query: Query) -> None:
        self._prefill(self.cache(query.state, query.source), query.tokens)

    def cache(self, state: dict[str, Any], source: Sequence[int]) -> CachedTokens:
        if "cache" not in state:
            fitting = source[: self.model.context_length]
            state["cache"] = CachedTokens(self.model, self._known(fitting))
        cache: CachedTokens = state["cache"]
        return cache

    def _takes_whole_chain(self, query: Query) -> bool:
        guess, longest = query.guess, max(len(query.tokens) + query.limit, len(query.source))
        is_fixed = isinstance(guess, Guesser) and guess.is_fixed and not guess.needs_rows
        return is_fixed and longest <= self.model.context_length

    def _chains(self, queries: Sequence[Query]) -> list[Draft]:
        """Draft chains of a fixed length in one call, without returning to the engine in
        between."""
        chains = []
        for query in queries:
            cache, guess = self.cache(query.state, query.source), cast(Guesser, query.guess)
            text, path = split(query.tokens, query.drafted)
            self._catch_up(cache, text)
            chains.append((cache, text, [*path], guess, query.drafted + query.limit))
        growing = chains
        while growing:
            spans, rankings, row = [], [], -1
            for cache, text, drafts, guess, _ in growing:
                spans.append(span := self._for_model(cache.score(text, (drafts,))[0]))
                rankings.append(guess.ranking(row := row + span.scored, 1, len(drafts)))
            answers, longer = run_pass(self.model, spans).rank(rankings), []
            for place, chain in enumerate(growing):
                _, _, drafts, guess, length = chain
                drafts += (chosen := answers[place][0][0])
                if chosen and len(drafts) < length and chosen[0] not in guess.sampler.end_tokens:
                    longer.append(chain)
            growing = longer
        return [Draft(drafts[guess.depth :]) for _, _, drafts, guess, _ in chains]

    def _catch_up(self, cache: CachedTokens, text: Tokens) -> None:
        while cache.missing(text) > PREFILL_ROWS:  # only where no step has prefilled it
            self._prefill(cache, text)

    def _job(self, cache: CachedTokens, text: Tokens, paths: Sequence[Path]) -> Job:
        """One pass that prefills the last of the text, and scores the paths."""
        self._catch_up(cache, text)
        span, rows = cache.score(text, paths)
        return self._for_model(span), rows

    def _guess(self, jobs: Sequence[Job], queries: Sequence[Query]) -> list[Draft]:
        pending = queue.pending if (queue := queue_of(queries[0])) else None
        if self._trimmed and pending:
            return guess_each(queries, self._trimmed.queue(jobs, queries, pending))
        if self._trimmed:
            logits = self._trimmed.score(jobs, queries)
            return [query.guess(row) for query, row in zip(queries, logits, strict=True)]
        spans, rows, start = [], list[int](), 0
        for span, own in jobs:
            spans.append(span)
            rows += [start + row for row in own] if start else own
            start += span.scored
        return guess_rows(queries, run_pass(self.model, spans, pending), rows)

    def _prefill(self, cache: CachedTokens, text: Sequence[int]) -> None:
        self.model.forward([self._for_model(cache.prefill(text, PREFILL_ROWS))])

    def _for_model(self, span: Span) -> Span:
        fits = not span.tokens or max(span.tokens) < self.model.vocab_size
        return span if fits else replace(span, tokens=self._known(span.tokens))

    def _known(self, tokens: Sequence[int]) -> Sequence[int]:
        """The target may pad its vocabulary further than the draft does."""
        size = self.model.vocab_size
        return [token if token < size else 0 for token in tokens]
