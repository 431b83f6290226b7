"""A draft model with another tokenizer than the target's, bridged through text."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from leadout.cache.cached_tokens import PREFILL_ROWS, CachedTokens, score_together
from leadout.cache.tokens import Tokens
from leadout.model import Model, Span, abilities
from leadout.speculation.drafters.protocol import (
    DeclaredDrafter,
    Draft,
    Query,
    Reads,
    by_sequence,
    split_drafts,
)
from leadout.speculation.drafters.translation import Translation
from leadout.text import Tokenizer


class _TranslatedCache(CachedTokens):
    """The draft's cache, and the text's whole words in both tokenizers, so that each word is
    translated once."""

    def __init__(self, model: Model, source: Sequence[int], opening: int) -> None:
        super().__init__(model, source)
        self._context = model.context_length
        self.target_text, self._draft_text = Tokens.of(()), Tokens.of([opening])
        self._target_ends, self._draft_ends = Tokens.of([0]), Tokens.of([1])  # of each word
        self._window, self._window_start = self._draft_text, 0

    def follow(self, text: Tokens, skipped: int, translation: Translation) -> Tokens:
        """The draft's tokens for the whole words of `text[skipped:]`, as far as they fit."""
        kept = bisect_right(self._target_ends, text.shared_length(self.target_text))
        target_ends, draft_ends = self._target_ends.prefix(kept), self._draft_ends.prefix(kept)
        end, tokens = max(target_ends[-1], skipped), self._draft_text.prefix(draft_ends[-1])
        unchanged = len(tokens)
        for length, word in list(translation.words(text[end:]))[:-1]:
            tokens, end = tokens.extended(word), end + length
            target_ends, draft_ends = (
                target_ends.extended([end]),
                draft_ends.extended([len(tokens)]),
            )
        self.target_text, self._draft_text = text.prefix(end), tokens
        self._target_ends, self._draft_ends = target_ends, draft_ends

        # A draft with a shorter context reads the end of the text. Its start moves in jumps,
        # because after each move it must prefill again.
        jump = max(self._context // 2, 1)
        start = max(0, len(tokens) - self._context // 4 - 1) // jump * jump
        window = self._window.prefix(
            max(unchanged - start, 0) if start == self._window_start else 0
        )
        self._window, self._window_start = window.extended(tokens[start + len(window) :]), start
        return self._window

    def untranslated_or_missing(self, text: Tokens) -> int:
        untranslated = len(text) - text.shared_length(self.target_text)
        return min(untranslated, self._context) + self.missing(_trunk(self._window))

    def drop_drafts(self, text: Tokens) -> None:
        self.rewind(text.prefix(len(text) - 1))


class BridgeDrafter(DeclaredDrafter):
    """It gives logits over the target's tokens, so the request's settings, noise and constraint
    apply to its drafts as to any draft model's."""

    model: Model
    reads = Reads(whole_text=False)

    def __init__(
        self,
        model: Model,
        draft_tokenizer: Tokenizer,
        target_tokenizer: Tokenizer,
        decoder_start: int | None = None,
    ) -> None:
        """`decoder_start` is the draft's own, and is given for a pair of encoder-decoders."""
        self.model, self._draft, self._target = model, draft_tokenizer, target_tokenizer
        starts = decoder_start, draft_tokenizer.bos_id, draft_tokenizer.eos_id, 0
        self._opening = next(n for n in starts if n is not None and n < model.vocab_size)
        self._translation = Translation(self._draft, self._target, model.vocab_size, self._opening)

    def propose(self, queries: Sequence[Query]) -> list[Draft]:
        jobs, asked = [], list[tuple[int, int]]()
        for indices in by_sequence(queries):
            if job := self._job([queries[index] for index in indices]):
                span, rows, lasts = job
                jobs.append((span, rows))
                asked += zip(indices, lasts, strict=True)
        drafts = [Draft()] * len(queries)
        logits = [row for rows in score_together(self.model, jobs) for row in rows] if jobs else []
        for (index, last), before, after in zip(asked, logits[::2], logits[1::2], strict=True):
            query = queries[index]
            if math.isfinite(before.max() + after.max()):
                translated = self._translation.likeliest(last, query.tokens[-1], before, after)
                drafts[index] = query.guess(translated) if len(translated.ids) else Draft()
        return drafts

    def missing(self, text: Tokens, state: dict[str, Any]) -> int:
        return int(state["cache"].untranslated_or_missing(text)) if "cache" in state else len(text)

    def prefill(self, query: Query) -> None:
        cache, words = self._follow(query)
        if cache.missing(_trunk(words)):
            self.model.forward([cache.prefill(_trunk(words))])

    def _follow(self, query: Query) -> tuple[_TranslatedCache, Tokens]:
        if "cache" not in query.state:
            query.state["cache"] = _TranslatedCache(self.model, self._source(query), self._opening)
        cache: _TranslatedCache = query.state["cache"]
        skipped = int(bool(query.source) or query.tokens[0] == self._target.bos_id)
        return cache, cache.follow(split_drafts(query)[0], skipped, self._translation)

    def _job(self, queries: Sequence[Query]) -> tuple[Span, list[int], list[int]] | None:
        """For queries on one sequence: the span, for each query the rows before and after its last
        draft token, and those tokens."""
        cache, words = self._follow(queries[0])
        tails = (self._translation.words(q.tokens[len(cache.target_text) :]) for q in queries)
        texts = [words.with_drafts(tuple(t for _, word in tail for t in word)) for tail in tails]
        if max(map(len, texts)) > self.model.context_length:
            return None
        trunk = _trunk(words)
        if not abilities(self.model).trees:
            cache.drop_drafts(trunk := _trunk(texts[0]))
        while cache.missing(trunk) > PREFILL_ROWS:  # only where no scheduler has prefilled it
            self.model.forward([cache.prefill(trunk)])
        paths = [tuple(text[len(trunk) : end]) for text in texts for end in (-1, None)]
        return *cache.score(trunk, paths), [text[-1] for text in texts]

    def _source(self, query: Query) -> list[int]:
        if not query.source:
            return []
        tokens = self._draft.encode(self._target.decode(query.source))[: self.model.context_length]
        return [token for token in tokens if token < self.model.vocab_size] or [self._opening]


def _trunk(text: Tokens) -> Tokens:
    """The text to cache. It omits the last token, since the logits before that are needed too."""
    return text.prefix(max(len(text) - 1, 1))
