"""The part of a long text that a draft model reads."""

from leadout.cache.tokens import Tokens

# The first tokens are attention sinks, and a model fails without them.
OPENING = 64
RECENT = 768  # tokens; with 384, a summary's drafts were accepted a quarter less often
JUMP = 512  # the recent part is prefilled again each time that its start moves


class Excerpt:
    """The start and the end of one sequence. Prefilling all of a long prompt would delay the second
    token, and attending to it would cost a draft model more than reading its weights."""

    def __init__(self) -> None:
        self._start = 0
        self._text = self._excerpt = Tokens.of(())

    def of(self, text: Tokens) -> Tokens:
        """The same array is extended while the start stays, so that a step copies nothing."""
        start = (len(text) - RECENT) // JUMP * JUMP
        if start <= OPENING:
            return text
        if start == self._start and text.shared_length(self._text) == len(self._text):
            self._excerpt = self._excerpt.extended(text[len(self._text) :])
        else:
            self._excerpt = Tokens.of(text[:OPENING] + text[start:])
        self._start, self._text = start, text
        return self._excerpt
