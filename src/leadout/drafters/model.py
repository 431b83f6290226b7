"""A smaller model as the drafter."""

from collections.abc import Sequence

from leadout.drafters.protocol import Draft, Query
from leadout.models.cached_tokens import PREFILL_ROWS, CachedTokens, score_together
from leadout.models.protocol import Model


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
            if "cache" not in first.state:
                first.state["cache"] = CachedTokens(self.model, self._known(first.source))
            cache: CachedTokens = first.state["cache"]
            text = self._known(first.tokens[:committed])
            while cache.missing(text) > PREFILL_ROWS:
                self.model.forward([cache.prefill(text)])
            paths = [tuple(self._known(queries[index].tokens[committed:])) for index in indices]
            jobs.append(cache.score(text, paths))
        for indices, rows in zip(
            by_sequence.values(), score_together(self.model, jobs), strict=True
        ):
            for index, logits in zip(indices, rows, strict=True):
                drafts[index] = queries[index].guess(logits)
        return drafts

    def _known(self, tokens: Sequence[int]) -> Sequence[int]:
        """The target may pad its vocabulary further than the draft does."""
        size = self.model.vocab_size
        if max(tokens, default=0) < size:
            return tokens
        return [token if token < size else 0 for token in tokens]
