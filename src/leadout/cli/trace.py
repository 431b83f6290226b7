"""`--show-drafts`: an answer marked up like the first figure of Leviathan et al."""

import codecs
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from rich.style import Style

from leadout.cli.terminal import printable
from leadout.engine.results import Chunk
from leadout.text import Tokenizer


@dataclass(frozen=True)
class Mark:
    name: str
    style: str
    brackets: str  # stand in for the colour


ACCEPTED = Mark("accepted", "green", "[%s]")
REJECTED = Mark("rejected", "red strike", "[-%s-]")
CORRECTED = Mark("corrected", "bold blue", "{+%s+}")
UNDRAFTED = Mark("not drafted", "none", "%s")

Piece = tuple[Mark, str]


class Trace:
    def __init__(self, tokenizer: Tokenizer, colour: bool) -> None:
        self._tokenizer, self._colour = tokenizer, colour
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._waiting: deque[Piece] = deque()  # tokens that the answer's text has not reached

    def add(self, chunk: Chunk) -> str:
        """The chunk's text with its marks, safe for a terminal."""
        for index, token in enumerate(chunk.token_ids):
            mark = ACCEPTED if index < chunk.accepted else UNDRAFTED
            if index == chunk.accepted and chunk.rejected_ids:
                guess = "".join(map(self._tokenizer.token_text, chunk.rejected_ids))
                self._waiting.append((REJECTED, guess.replace("\n", "\\n")))
                mark = CORRECTED
            spelled = self._utf8.decode(self._tokenizer.vocabulary.output(token))
            self._waiting.append((mark, spelled))
        return render(self._release(chunk.text), self._colour)

    def _release(self, text: str) -> Iterator[Piece]:
        """Only the answer's own text is shown, so a stop string stays hidden."""
        while self._waiting and text:
            mark, piece = self._waiting.popleft()
            if mark is REJECTED:
                yield mark, piece
                continue
            if not text.startswith(" "):
                piece = piece.removeprefix(" ")  # SentencePiece drops an answer's first space
            if len(piece) > len(text):
                self._waiting.appendleft((mark, piece[len(text) :]))
            yield mark, text[: len(piece)]
            text = text[len(piece) :]
        yield UNDRAFTED, text


def legend(colour: bool) -> str:
    marks = ACCEPTED, REJECTED, CORRECTED, UNDRAFTED
    return "  ".join(render([(mark, mark.name)], colour) for mark in marks)


def render(pieces: Iterable[Piece], colour: bool) -> str:
    shown = []
    for mark, run in groupby(pieces, key=lambda piece: piece[0]):
        if text := printable("".join(text for _, text in run)):
            shown.append(Style.parse(mark.style).render(text) if colour else mark.brackets % text)
    return "".join(shown)
