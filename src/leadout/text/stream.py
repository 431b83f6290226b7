"""Turns tokens into text as they arrive, and watches for stop strings."""

import codecs
from collections.abc import Sequence, Set

from leadout.errors import LeadoutError
from leadout.text.markers import partial_start
from leadout.text.thinking import ThoughtSplitter
from leadout.text.tokenizer import Tokenizer

SURROGATES = range(0xD800, 0xE000)  # decoding never gives one, so each can stand for a token


class TextStream:
    """The pieces join to the decoded output, cut before the first stop string.

    `context_ids` are the tokens that the output continues. After any text among them, the
    output keeps the leading space that SentencePiece drops at the start of a text.
    Special tokens add no text unless they are in `shown`, but a stop string can name any.
    With `thoughts`, a stop string that occurs in the model's thought is ordinary text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        context_ids: Sequence[int],
        stop: Sequence[str] = (),
        shown: Set[int] = frozenset(),
        thoughts: ThoughtSplitter | None = None,
    ) -> None:
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(text, str) and text for text in stops):
            raise LeadoutError("each stop string must be a non-empty string")
        self._vocabulary, self._shown, self._thoughts = tokenizer.vocabulary, shown, thoughts
        self._stand_ins: dict[int, str] = {}  # for the hidden tokens that stop strings name
        self._stops = {form: text for text in stops for form in (text, self._with_stand_ins(text))}
        self._hide = dict.fromkeys(map(ord, self._stand_ins.values()))
        self.drops_space = self._vocabulary.space_prefix and not any(
            map(self._vocabulary.output, context_ids)
        )
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""  # the start of what may become a stop string
        self._given: list[str] = []
        self._bytes: dict[int, bytes] = {}  # of the tokens seen so far
        self._may_stop = True
        self.stop_string: str | None = None  # the one that ended the text
        self.thought_tokens = 0

    @property
    def text(self) -> str:
        """Everything given out so far."""
        return "".join(self._given)

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token: int, may_stop: bool = True) -> str:
        """Take a token, and give the text that is now safe to show.

        A stop string that this token completes is ordinary text unless `may_stop`.
        """
        if (data := self._bytes.get(token)) is None:
            spell = self._vocabulary.spelling if token in self._shown else self._vocabulary.output
            data = self._bytes[token] = spell(token)
        if self.drops_space and data:
            data, self.drops_space = data.removeprefix(b" "), False
        if not (self._stops or self._thoughts or self._held):  # there is nothing to watch for
            self._given.append(piece := self._utf8.decode(data))
            return piece
        self._may_stop = may_stop
        piece = self._advance(self._utf8.decode(data), self._stand_ins.get(token, ""), final=False)
        self.thought_tokens += bool(self._thoughts and self._thoughts.has_thought)
        return piece

    def flush(self) -> str:
        """Give what was held back, once the output has ended."""
        return self._advance(self._utf8.decode(b"", final=True), "", final=True)

    def _advance(self, text: str, stand_in: str, final: bool) -> str:
        if self.stopped:
            return ""
        pending, checked, piece = self._held + text, len(self._held), ""
        if (undecided := self._past_thought(text, final)) is not None:
            piece, pending, checked = pending[: len(pending) - len(undecided)], undecided, 0
            if self._thoughts:  # the answer has not begun
                return self._give(piece, pending)
        pending += stand_in
        # Skip matches that end inside the held text: they were already ignored when they completed.
        starts = ((pending.find(s, max(0, checked - len(s) + 1)), s) for s in self._stops)
        matches = [match for match in starts if match[0] >= 0] if self._may_stop else []
        if matches:
            cut, form = min(matches)
            self.stop_string = self._stops[form]
        else:
            stops = () if final else self._stops
            cut = min((partial_start(pending, stop) for stop in stops), default=len(pending))
        return self._give(piece + pending[:cut], pending[cut:])

    def _past_thought(self, text: str, final: bool) -> str | None:
        """The part of the text that may be the answer, or None if no thought came before it."""
        if (thoughts := self._thoughts) is None:
            return None
        _, answer = thoughts.add(text, final)
        if answer or final:
            self._thoughts = None
        return answer + thoughts.held if thoughts.has_thought else None

    def _give(self, piece: str, held: str) -> str:
        self._held = held
        self._given.append(piece.translate(self._hide) if self._hide else piece)
        return self._given[-1]

    def _with_stand_ins(self, stop: str) -> str:
        vocabulary = self._vocabulary
        named = [n for n in vocabulary.special - self._shown if vocabulary.tokens[n] in stop]
        for token in sorted(named, key=lambda n: -len(vocabulary.tokens[n])):
            if vocabulary.tokens[token] and len(self._stand_ins) < len(SURROGATES):
                stand_in = self._stand_ins.setdefault(token, chr(SURROGATES[len(self._stand_ins)]))
                stop = stop.replace(vocabulary.tokens[token], stand_in)
        return stop
