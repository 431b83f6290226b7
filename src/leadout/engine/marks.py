"""Splits an answer's text into pieces, marked as accepted, rejected, corrected or not drafted."""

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
_LONGEST_CLUSTER = 32  # code points; only an endless run of accents is longer
_UNDECODED = re.compile("[\udc80-\udcff]+")


class Marker:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # Tokens whose text has not been shown yet, and whether each is a special token.
        self._waiting: deque[tuple[Kind, str, bool]] = deque()
        self._last: Piece = "plain", ""  # the last grapheme cluster so far, with its mark
        self._deferred: list[Piece] = []  # rejected drafts that wait for that cluster to end

    def add(self, chunk: Chunk) -> list[Piece]:
        """The pieces other than the rejected ones add up to the chunk's text."""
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
        pieces = self._whole_clusters(piece for piece in self._release(chunk.text) if piece[1])
        runs = groupby(pieces, key=lambda piece: piece[0])
        return [(kind, "".join(text for _, text in run)) for kind, run in runs]

    def _whole_clusters(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """A flag, a family emoji or an accented letter is several code points, and falls apart if
        anything comes between them. So it keeps its first mark, and rejected drafts follow it."""
        for kind, text in pieces:
            if kind == "rejected":
                self._deferred.append((kind, text))
                continue
            last_kind, last = self._last
            clusters = _clusters(last + text)
            joined = len(clusters[0]) - len(last) if last else 0
            if joined:
                yield last_kind, text[:joined]
            if joined < len(text):
                yield from self._deferred
                yield kind, text[joined:]
                self._deferred, last_kind = [], kind
            self._last = last_kind, clusters[-1][-_LONGEST_CLUSTER:]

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
                # Special tokens are hidden, except the markers of thoughts and tool calls.
                continue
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


def _clusters(text: str) -> list[str]:
    if text.isascii():
        return [*text]
    from wcwidth import iter_graphemes  # slow to import

    return [*iter_graphemes(text)]
