"""Cuts an answer's text by what became of the drafts for it."""

import codecs
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Literal

from leadout.engine.results import Chunk
from leadout.text import Tokenizer

Kind = Literal["accepted", "rejected", "corrected", "plain"]
Piece = tuple[Kind, str]

PART_OF_A_CHARACTER = "…"
_UNDECODED = re.compile("[\udc80-\udcff]+")


class Marker:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # The tokens that the answer's text has not reached, and whether each is a special one.
        self._waiting: deque[tuple[Kind, str, bool]] = deque()

    def add(self, chunk: Chunk) -> list[Piece]:
        """All but the rejected pieces join to the chunk's text."""
        for index, token in enumerate(chunk.token_ids):
            kind: Kind = "accepted" if index < chunk.accepted else "plain"
            if index == chunk.accepted and chunk.rejected_ids:
                self._waiting.append(("rejected", self._rejected_text(chunk.rejected_ids), False))
                kind = "corrected"
            if token in self._tokenizer.vocabulary.special:
                self._waiting.append((kind, self._tokenizer.token_text(token), True))
            else:
                spelled = self._utf8.decode(self._tokenizer.vocabulary.spelling(token))
                self._waiting.append((kind, spelled, False))
        pieces = (piece for piece in self._release(chunk.text) if piece[1])
        runs = groupby(pieces, key=lambda piece: piece[0])
        return [(kind, "".join(text for _, text in run)) for kind, run in runs]

    def _rejected_text(self, tokens: Iterable[int]) -> str:
        """Drafts may finish a character that the answer has begun, and may leave one unfinished."""
        begun, _ = self._utf8.getstate()
        data = begun + b"".join(map(self._tokenizer.vocabulary.spelling, tokens))
        return _UNDECODED.sub(PART_OF_A_CHARACTER, data.decode(errors="surrogateescape"))

    def _release(self, text: str) -> Iterator[Piece]:
        """Only the answer's own text is shown, so a stop string stays hidden."""
        while self._waiting and text:
            kind, piece, is_special = self._waiting.popleft()
            if is_special and not text.startswith(piece):
                continue  # of these, a text shows only the markers of thoughts and tool calls
            if kind == "rejected":
                yield kind, piece
                continue
            if not text.startswith(" "):
                piece = piece.removeprefix(" ")  # SentencePiece drops an answer's first space
            if len(piece) > len(text):
                self._waiting.appendleft((kind, piece[len(text) :], False))
            yield kind, text[: len(piece)]
            text = text[len(piece) :]
        yield "plain", text
