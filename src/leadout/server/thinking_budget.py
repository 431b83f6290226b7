"""Ends a model's thought when it has used its budget of tokens."""

from collections.abc import Sequence

from leadout.kernels import Floats
from leadout.text import Tokenizer
from leadout.text.chat import ChatPrompt
from leadout.text.markers import Escaper


class ThinkingBudget:
    """A logits processor. It is a pure function of the tokens, so drafts change nothing."""

    def __init__(self, tokenizer: Tokenizer, prompt: ChatPrompt, budget: int) -> None:
        assert prompt.thinking
        self._spelling, self._prompt = tokenizer.vocabulary.spelling, prompt
        self._start, self._end = len(prompt.tokens), len(prompt.tokens) + budget
        closing = prompt.thinking.closing
        self._closing = Escaper(tokenizer).encode(
            closing, special_tokens=False, limit=len(closing), starts=False
        )

    def __call__(self, tokens: Sequence[int], logits: Floats) -> Floats:
        if 0 <= (over := len(tokens) - self._end) < len(self._closing):
            splitter = self._prompt.splitter()
            spelled = b"".join(map(self._spelling, tokens[self._start : self._end]))
            splitter.add(spelled.decode(errors="replace"))
            if splitter.is_thinking:
                logits.fill(float("-inf"))
                logits[self._closing[over]] = 0
        return logits
