"""Turns tokens into text as they arrive, and watches for stop strings."""

import codecs
from collections.abc import Sequence

from leadout.errors import LeadoutError
from leadout.text.tokenizer import Tokenizer


class TextStream:
    """The pieces join to the decoded output, cut before the first stop string.

    `context_ids` are the tokens that the output continues. After any text among them, the
    output keeps the leading space that SentencePiece drops at the start of a text.
    """

    def __init__(
        self, tokenizer: Tokenizer, context_ids: Sequence[int], stop: Sequence[str] = ()
    ) -> None:
        self._stops = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(text, str) and text for text in self._stops):
            raise LeadoutError("each stop string must be a non-empty string")
        self._output = tokenizer.vocabulary.output
        self.drops_space = tokenizer.vocabulary.space_prefix and not any(
            map(self._output, context_ids)
        )
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""  # the start of what may become a stop string
        self._given: list[str] = []
        self._may_stop = True
        self.stopped = False

    @property
    def text(self) -> str:
        """Everything given out so far."""
        return "".join(self._given)

    def push(self, token: int, may_stop: bool = True) -> str:
        """Take a token, and give the text that is now safe to show.

        A stop string that this token completes is ordinary text unless `may_stop`.
        """
        data = self._output(token)
        if self.drops_space and data:
            data, self.drops_space = data.removeprefix(b" "), False
        self._may_stop = may_stop
        return self._advance(data, final=False)

    def flush(self) -> str:
        """Give what was held back, once the output has ended."""
        return self._advance(b"", final=True)

    def _advance(self, data: bytes, final: bool) -> str:
        if self.stopped:
            return ""
        pending = self._held + self._utf8.decode(data, final)
        cut = self._stop_start(pending) if self._may_stop else None
        if cut is not None:
            self.stopped = True
        elif final:
            cut = len(pending)
        else:
            cut = min((_partial_start(pending, s) for s in self._stops), default=len(pending))
        piece, self._held = pending[:cut], pending[cut:]
        self._given.append(piece)
        return piece

    def _stop_start(self, pending: str) -> int | None:
        # A match that ends inside the held text was passed over when it completed.
        held = len(self._held)
        starts = (pending.find(stop, max(0, held - len(stop) + 1)) for stop in self._stops)
        return min((start for start in starts if start >= 0), default=None)


def _partial_start(text: str, stop: str) -> int:
    """Where the longest unfinished `stop` at the end of `text` starts; else the text's length."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
