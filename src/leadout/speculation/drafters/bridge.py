"""A draft model with another tokenizer than the target's, bridged through text."""

from bisect import bisect_right
from collections.abc import Sequence

from leadout.cache.cached_tokens import PREFILL_ROWS, CachedTokens, score_together
from leadout.model import Model, Span, abilities
from leadout.speculation.drafters.protocol import Draft, Query
from leadout.speculation.drafters.translation import Translation
from leadout.text import Tokenizer


class _Reading(CachedTokens):
    """The draft's cache, and the text's whole words in both tokenizers, so that each is translated
    once. Forks share the lists, which are therefore replaced and never changed."""

    def __init__(self, model: Model, source: Sequence[int], opening: int) -> None:
        super().__init__(model, source)
        self.heard: list[int] = []  # the target's tokens
        self.said = [opening]  # the draft's
        self._heard_ends, self._said_ends = [0], [1]  # of each word

    def follow(self, text: list[int], translation: Translation) -> None:
        shared = len(self.heard)
        if text[:shared] != self.heard:  # a later request has taken the cache over
            pairs = enumerate(zip(text, self.heard, strict=False))
            shared = next((n for n, (a, b) in pairs if a != b), len(text))
        kept = bisect_right(self._heard_ends, shared)
        heard_ends, said_ends = self._heard_ends[:kept], self._said_ends[:kept]
        said = self.said[: said_ends[-1]]
        for length, tokens in list(translation.words(text[heard_ends[-1] :]))[:-1]:
            said += tokens
            heard_ends.append(heard_ends[-1] + length)
            said_ends.append(len(said))
        self.heard, self.said = text[: heard_ends[-1]], said
        self._heard_ends, self._said_ends = heard_ends, said_ends

    def drop_guesses(self, text: list[int]) -> None:
        self._keep(text[:-1], ())


class BridgeDrafter:
    """Its guesses are logits over the target's tokens, so the request's settings, noise and
    constraint apply to them as to any draft model's."""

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
        by_sequence: dict[int, list[int]] = {}
        for index, query in enumerate(queries):
            by_sequence.setdefault(id(query.state), []).append(index)
        jobs, asked = [], list[tuple[int, int]]()
        for indices in by_sequence.values():
            if job := self._job([queries[index] for index in indices]):
                span, rows, lasts = job
                jobs.append((span, rows))
                asked += zip(indices, lasts, strict=True)
        drafts = [Draft()] * len(queries)
        logits = [row for rows in score_together(self.model, jobs) for row in rows] if jobs else []
        for (index, last), before, after in zip(asked, logits[::2], logits[1::2], strict=True):
            query = queries[index]
            try:
                guess = self._translation.logits(last, query.tokens[-1], before, after)
            except ValueError:  # the draft's logits are not finite
                continue
            drafts[index] = query.guess(guess)
        return drafts

    def _job(self, queries: Sequence[Query]) -> tuple[Span, list[int], list[int]] | None:
        """For queries on one sequence: the span, for each query the rows before and after its last
        draft token, and those tokens."""
        first, context = queries[0], self.model.context_length
        if "reading" not in first.state:
            first.state["reading"] = _Reading(self.model, self._source(first), self._opening)
        reading: _Reading = first.state["reading"]
        skipped = int(bool(first.source) or first.tokens[0] == self._target.bos_id)
        reading.follow(first.tokens[skipped : len(first.tokens) - first.drafted], self._translation)

        # A draft with a shorter context reads the end of the text. Its start moves in jumps, as
        # each move has the rest read again.
        jump = max(context // 2, 1)
        said = reading.said[max(0, len(reading.said) - context // 4 - 1) // jump * jump :]
        tails = (query.tokens[skipped + len(reading.heard) :] for query in queries)
        texts = [
            said + [token for _, word in self._translation.words(tail) for token in word]
            for tail in tails
        ]
        if max(map(len, texts)) > context:
            return None
        trunk = said[:-1] or said
        if not abilities(self.model).trees:
            reading.drop_guesses(trunk := texts[0][:-1] or said)
        while reading.missing(trunk) > PREFILL_ROWS:
            self.model.forward([reading.prefill(trunk)])
        paths = [tuple(text[len(trunk) : end]) for text in texts for end in (-1, None)]
        return *reading.score(trunk, paths), [text[-1] for text in texts]

    def _source(self, query: Query) -> list[int]:
        if not query.source:
            return []
        tokens = self._draft.encode(self._target.decode(query.source))[: self.model.context_length]
        return [token for token in tokens if token < self.model.vocab_size] or [self._opening]
