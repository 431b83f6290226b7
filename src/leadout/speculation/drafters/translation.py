"""Translates a text from the target's tokens to a draft model's, and its next token back."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from leadout.kernels import Floats, distribution, top
from leadout.logits import SparseLogits
from leadout.text import Tokenizer
from leadout.text.spelling import Speller

LONGEST_WORD = 16  # target tokens; text without spaces is cut here
# How many rivals are considered: longer tokens that start with the draft's last token.
RIVALS = 32
LEAST_RIVAL = 0.002  # a rival's least probability, relative to that last token's
LIKELIEST = 24  # of the draft's next tokens; the others hardly ever decide a draft


class Translation:
    def __init__(self, draft: Tokenizer, target: Tokenizer, draft_size: int, opening: int) -> None:
        """`opening` is the token that the draft's text starts with."""
        self._size = min(draft.size, draft_size)
        self._draft, self._target = (
            Speller(draft, self._size, {opening}),
            Speller(target, target.size),
        )
        self._target_size = target.size
        theirs = {draft.vocabulary.tokens[n]: n for n in draft.vocabulary.special if n < self._size}
        # Special tokens that both have. The others stand for no text, and are left out.
        self._specials = {
            token: theirs[name]
            for token in target.vocabulary.special
            if (name := target.vocabulary.tokens[token]) in theirs
        }
        pieces = self._draft.pieces[: self._size]
        # For each draft token, the target token that its text starts with.
        self._firsts = np.array([self._target.first(p) if p else target.size for p in pieces])
        self._firsts[list(self._specials.values())] = list(self._specials)
        if draft.eos_id is not None and draft.eos_id < self._size and target.eos_id is not None:
            self._firsts[draft.eos_id] = target.eos_id
        order = sorted(range(self._size), key=pieces.__getitem__)
        self._sorted_ids, self._sorted_pieces = np.array(order), [pieces[n] for n in order]

    def words(self, tokens: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
        """Splits target tokens at word boundaries, where any tokenizer would. Yields each word's
        length and its draft tokens. Only the last word can change as the text grows."""
        word: list[int] = []
        for token in tokens:
            if word and self._starts_word(word, token):
                yield len(word), self._spell(word)
                word = []
            word.append(token)
        if word:
            yield len(word), self._spell(word)

    def logits(self, last: int, target_last: int, before: Floats, after: Floats) -> Floats:
        """Logits over the target's tokens, from the draft's logits `before` and `after` `last`.

        The target may have stopped in the middle of one draft token, as in a number that it spells
        by the digit. So longer draft tokens that could replace `last` contribute too.
        """
        earlier, later = (distribution(row[: self._size], 1, 0, 1, 0) for row in (before, after))
        sums = np.bincount(self._firsts, later, self._target_size)
        weights = np.asarray(sums[: self._target_size], np.float64)
        if piece := self._draft.pieces[last]:
            weights *= float(earlier[last]) + 1e-30
            for rival, token in self._continuations(
                self._rivals(piece, earlier), piece, target_last
            ):
                weights[token] += earlier[rival]
        return np.asarray(np.log(weights / (weights.sum() + 1e-300) + 1e-30), np.float32)

    def likeliest(self, last: int, target_last: int, before: Floats, after: Floats) -> SparseLogits:
        """As `logits`, from the draft's likeliest tokens. A whole row can take a fifth as long as
        the draft's pass, and is worked out only if the request's settings need it."""
        ids, scores = top(after[: self._size], LIKELIEST)
        later = np.exp(np.array(scores) - scores[0])
        weights: dict[int, float] = {}
        for token, weight in zip(self._firsts[ids].tolist(), later / later.sum(), strict=True):
            weights[token] = weights.get(token, 0) + weight
        if piece := self._draft.pieces[last]:
            least = before[last] + math.log(LEAST_RIVAL)
            rivals = [rival for rival in self._rivals(piece, before) if before[rival] > least]
            for rival, token in self._continuations(rivals, piece, target_last):
                odds = math.exp(min(before[rival] - before[last], 60))
                weights[token] = weights.get(token, 0) + odds
        weights.pop(self._target_size, None)  # draft tokens that stand for no text
        values = np.log(np.array([*weights.values()]) + 1e-30).astype(np.float32)
        whole = partial(self.logits, last, target_last, before, after)
        return SparseLogits(np.array([*weights], np.int64), values, self._target_size, whole)

    def _continuations(
        self, rivals: Sequence[int], piece: bytes, target_last: int
    ) -> Iterator[tuple[int, int]]:
        """Each rival, and the first target token of its text after `piece`."""
        for rival in rivals:
            token = self._target.first(self._draft.pieces[rival][len(piece) :])
            joined = self._piece(target_last) + self._target.pieces[token]
            # If the two pieces join to one target token, the target would have written that token.
            if token < self._target_size and joined not in self._target.ids:
                yield rival, token

    def _rivals(self, piece: bytes, probs: Floats) -> list[int]:
        low = bisect_right(self._sorted_pieces, piece)
        longer = self._sorted_ids[low : bisect_left(self._sorted_pieces, piece + b"\xff")]
        if len(longer) > RIVALS:
            longer = longer[np.argpartition(probs[longer], -RIVALS)[-RIVALS:]]
        return sorted(longer.tolist())

    def _starts_word(self, word: list[int], token: int) -> bool:
        piece, previous = self._piece(token), self._piece(word[-1])
        if not (piece and previous):
            return True
        if len(word) >= LONGEST_WORD:
            return (
                not 0x80 <= piece[0] < 0xC0 or len(word) >= 2 * LONGEST_WORD
            )  # inside a character
        return piece.startswith(b" ") and not previous[-1:].isspace()

    def _spell(self, word: list[int]) -> list[int]:
        if word[0] in self._specials:
            return [self._specials[word[0]]]
        tokens = self._draft.spell(b"".join(map(self._piece, word)))
        return [token for token in tokens if token < self._size]

    def _piece(self, token: int) -> bytes:
        return self._target.pieces[token] if token < self._target_size else b""
