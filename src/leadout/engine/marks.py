"""Cuts an answer's text by what became of the drafts for it."""

import codecs
from collections import deque
from collections.abc import Iterator
from itertools import groupby
from typing import Literal

from leadout.engine.results import Chunk
from leadout.text import Tokenizer

Kind = Literal["accepted", "rejected", "corrected", "plain"]
Piece = tuple[Kind, str]


class Marker:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._waiting: deque[Piece] = deque()  # tokens that the answer's text has not reached

    def add(self, chunk: Chunk) -> list[Piece]:
        """All but the rejected pieces join to the chunk's text."""
        for index, token in enumerate(chunk.token_ids):
            kind: Kind = "accepted" if index < chunk.accepted else "plain"
            if index == chunk.accepted and chunk.rejected_ids:
                guess = "".join(map(self._tokenizer.token_text, chunk.rejected_ids))
                self._waiting.append(("rejected", guess))
                kind = "corrected"
            spelled = self._utf8.decode(self._tokenizer.vocabulary.output(token))
            self._waiting.append((kind, spelled))
        pieces = (piece for piece in self._release(chunk.text) if piece[1])
        runs = groupby(pieces, key=lambda piece: piece[0])
        return [(kind, "".join(text for _, text in run)) for kind, run in runs]

    def _release(self, text: str) -> Iterator[Piece]:
        """Only the answer's own text is shown, so a stop string stays hidden."""
        while self._waiting and text:
            kind, piece = self._waiting.popleft()
            if kind == "rejected":
                yield kind, piece
                continue
            if not text.startswith(" "):
                piece = piece.removeprefix(" ")  # SentencePiece drops an answer's first space
            if len(piece) > len(text):
                self._waiting.appendleft((kind, piece[len(text) :]))
            yield kind, text[: len(piece)]
            text = text[len(piece) :]
        yield "plain", text
