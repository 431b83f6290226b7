"""A target and a draft with five tokens, cheap enough to sample thousands of times."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from leadout.kernels import Floats, uniform
from leadout.llm import LLM, Target
from leadout.model import Span
from leadout.sampling.token_rules import TokenRules
from leadout.speculation.drafters.model import ModelDrafter
from leadout.speculation.drafters.protocol import Drafts
from leadout.text import Tokenizer
from leadout.text.vocabulary import TokenizerParts, Vocabulary

LETTERS = "abcd."  # the last ends an answer
PROMPT = "abacadbbcbdccddaab"  # each letter follows each, so that lookup has something to find
SIZE = len(LETTERS)
ROW_COST = 0.08  # of a target pass; at this price the planner's lengths vary


@dataclass
class PairCache:
    # For each slot, its parent's token and its own.
    pairs: list[tuple[int, int]] = field(default_factory=list)

    def keep(self, length: int, slots: Sequence[int] = ()) -> None:
        self.pairs[length:] = [self.pairs[slot] for slot in slots]


@dataclass
class PairModel:
    """A model whose logits depend on the last two tokens. It simulates a real model's timing."""

    logits: Floats  # [token before last, last token, next token]
    pass_cost: float
    seconds: float = 0.0
    vocab_size: int = SIZE
    context_length: int = 4096

    def new_cache(self, source: Sequence[int]) -> PairCache:
        return PairCache()

    def forward(self, spans: Sequence[Span]) -> Floats:
        scored = []
        for span in spans:
            pairs = cast(PairCache, span.cache).pairs
            for token, parent in zip(span.tokens, span.parents, strict=True):
                pairs.append((pairs[parent][1] if parent >= 0 else 0, token))
            scored += pairs[len(pairs) - span.scored :]
        self.seconds += self.pass_cost * (1 + ROW_COST * len(scored))
        return np.array([self.logits[pair] for pair in scored], np.float32).reshape(-1, SIZE)


def toy_llm(drafts: Drafts | None = None) -> LLM:
    """It runs on the models' simulated clock, so the planner's choices are reproducible."""
    # Rows differ widely, so that a token drawn from the wrong one shows.
    logits = _noise(0, 1, SIZE, SIZE) * np.float32(2) + _noise(1, SIZE, SIZE, SIZE) / 2
    logits[..., -1] -= 2  # makes the end token rare
    # The draft's error depends only on the last token, so a bias adds up and does not cancel.
    target, draft = PairModel(logits, 1), PairModel(logits + _noise(2, 1, SIZE, SIZE) * 1.5, 0.05)
    return LLM(
        Target("the built-in model", target, toy_tokenizer(), TokenRules(frozenset({SIZE - 1}))),
        drafts or Drafts([ModelDrafter(draft)], "the built-in draft"),
        clock=lambda: target.seconds + draft.seconds,
    )


def toy_tokenizer() -> Tokenizer:
    def encode(text: str, _: bool) -> list[int]:
        return [LETTERS.find(letter) for letter in text]

    vocabulary = Vocabulary(dict(enumerate(LETTERS)), frozenset(), frozenset(), byte_level=False)
    return Tokenizer(TokenizerParts(vocabulary, encode, {}))


def _noise(key: int, *shape: int) -> Floats:
    """Between -1 and 1, and the same with any version of NumPy."""
    values = [2 * uniform(key, index) - 1 for index in range(np.prod(shape))]
    return np.array(values, np.float32).reshape(shape)
