"""A smaller model as the drafter."""

from collections.abc import Sequence
from typing import Any, cast

from leadout.cache.cached_tokens import PREFILL_ROWS, CachedTokens, Path, score_together
from leadout.model import Model, Span
from leadout.speculation.drafters.protocol import Draft, Query


class ModelDrafter:
    def __init__(self, model: Model) -> None:
        self.model = model

    def propose(self, queries: Sequence[Query]) -> list[Draft]:
        by_sequence: dict[int, list[int]] = {}
        for index, query in enumerate(queries):
            if max(len(query.tokens), len(query.source)) <= self.model.context_length:
                by_sequence.setdefault(id(query.state), []).append(index)
        drafts = [Draft()] * len(queries)
        if not by_sequence:
            return drafts

        jobs = []
        for indices in by_sequence.values():
            first = queries[indices[0]]
            committed = len(first.tokens) - first.drafted
            cache, text = (
                self.cache(first.state, first.source),
                self.known(first.tokens[:committed]),
            )
            paths = [tuple(self.known(queries[index].tokens[committed:])) for index in indices]
            jobs.append(self.job(cache, text, paths))
        for indices, rows in zip(
            by_sequence.values(), score_together(self.model, jobs), strict=True
        ):
            for index, logits in zip(indices, rows, strict=True):
                drafts[index] = queries[index].guess(logits)
        return drafts

    def cache(self, state: dict[str, Any], source: Sequence[int]) -> CachedTokens:
        if "cache" not in state:
            state["cache"] = CachedTokens(self.model, self.known(source))
        return cast(CachedTokens, state["cache"])

    def job(
        self, cache: CachedTokens, text: Sequence[int], paths: Sequence[Path]
    ) -> tuple[Span, list[int]]:
        """Catch up on the text until one pass can read the rest and score the paths."""
        while cache.missing(text) > PREFILL_ROWS:
            self.model.forward([cache.prefill(text)])
        return cache.score(text, paths)

    def known(self, tokens: Sequence[int]) -> Sequence[int]:
        """The target may pad its vocabulary further than the draft does."""
        size = self.model.vocab_size
        if max(tokens, default=0) < size:
            return tokens
        return [token if token < size else 0 for token in tokens]
