"""`--show-drafts`: an answer marked up like the first figure of Leviathan et al."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

from rich.style import Style

from leadout.cli.output.terminal import printable
from leadout.engine.marks import Marker
from leadout.engine.results import Chunk
from leadout.text import Tokenizer


@dataclass(frozen=True)
class Mark:
    name: str
    style: str
    brackets: str  # shown where there is no colour


ACCEPTED = Mark("accepted", "green", "[%s]")
REJECTED = Mark("rejected", "red strike", "[-%s-]")
CORRECTED = Mark("corrected", "bold blue", "{+%s+}")
UNDRAFTED = Mark("not drafted", "none", "%s")

Piece = tuple[Mark, str]


class Trace:
    def __init__(self, tokenizer: Tokenizer, colour: bool) -> None:
        self._marker, self._colour = Marker(tokenizer), colour

    def add(self, chunk: Chunk) -> str:
        """The chunk's text with its marks, safe for a terminal."""
        marks = {
            "accepted": ACCEPTED,
            "rejected": REJECTED,
            "corrected": CORRECTED,
            "plain": UNDRAFTED,
        }
        pieces = (
            (marks[kind], text.replace("\n", "\\n") if kind == "rejected" else text)
            for kind, text in self._marker.add(chunk)
        )
        return render(pieces, self._colour)


def legend(colour: bool) -> str:
    marks = ACCEPTED, REJECTED, CORRECTED, UNDRAFTED
    return "  ".join(render([(mark, mark.name)], colour) for mark in marks)


def render(pieces: Iterable[Piece], colour: bool) -> str:
    shown = []
    for mark, run in groupby(pieces, key=lambda piece: piece[0]):
        if text := printable("".join(text for _, text in run)):
            shown.append(Style.parse(mark.style).render(text) if colour else mark.brackets % text)
    return "".join(shown)
