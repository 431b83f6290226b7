"""A smaller model as the drafter."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol, cast

from numpy.typing import ArrayLike

from leadout.cache.cached_tokens import PREFILL_ROWS, CachedTokens, Job, score_together
from leadout.cache.tokens import Path, Tokens
from leadout.model import Model, Span
from leadout.speculation.drafters.protocol import (
    DeclaredDrafter,
    Draft,
    Query,
    Reads,
    by_sequence,
    split_drafts,
)


class TrimmedModel(Protocol):
    """A draft model that scores only part of its vocabulary."""

    def score(self, jobs: Sequence[Job], queries: Sequence[Query]) -> Sequence[ArrayLike]:
        """Run the spans in one pass. `queries` has a query for each of the jobs' rows."""


class ModelDrafter(DeclaredDrafter):
    model: Model

    def __init__(
        self, model: Model, trimmed: TrimmedModel | None = None, whole_text: bool = True
    ) -> None:
        self.model, self._trimmed, self.reads = model, trimmed, Reads(whole_text=whole_text)

    def propose(self, queries: Sequence[Query]) -> list[Draft]:
        jobs, asked = [], list[int]()
        for group in by_sequence(queries):
            if fitting := [index for index in group if self._fits(queries[index])]:
                first, paths = queries[fitting[0]], [split_drafts(queries[i])[1] for i in fitting]
                jobs.append(
                    self.job(self.cache(first.state, first.source), split_drafts(first)[0], paths)
                )
                asked += fitting
        drafts = [Draft()] * len(queries)
        logits = self._score(jobs, [queries[index] for index in asked]) if jobs else []
        for index, row in zip(asked, logits, strict=True):
            drafts[index] = queries[index].guess(row)
        return drafts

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
        return cast(CachedTokens, state["cache"])

    def job(self, cache: CachedTokens, text: Tokens, paths: Sequence[Path]) -> Job:
        """One pass that prefills the last of the text, and scores the paths."""
        while cache.missing(text) > PREFILL_ROWS:  # only where no scheduler has prefilled it
            self._prefill(cache, text)
        span, rows = cache.score(text, paths)
        return self._for_model(span), rows

    def _score(self, jobs: Sequence[Job], queries: Sequence[Query]) -> Sequence[ArrayLike]:
        if self._trimmed:
            return self._trimmed.score(jobs, queries)
        return [row for rows in score_together(self.model, jobs) for row in rows]

    def _prefill(self, cache: CachedTokens, text: Sequence[int]) -> None:
        self.model.forward([self._for_model(cache.prefill(text))])

    def _fits(self, query: Query) -> bool:
        return max(len(query.tokens), len(query.source)) <= self.model.context_length

    def _for_model(self, span: Span) -> Span:
        known = self._known(span.tokens)
        return span if known is span.tokens else replace(span, tokens=known)

    def _known(self, tokens: Sequence[int]) -> Sequence[int]:
        """The target may pad its vocabulary further than the draft does."""
        size = self.model.vocab_size
        if max(tokens, default=0) < size:
            return tokens
        return [token if token < size else 0 for token in tokens]
