"""Tokenizes a piece from the middle of a text, byte for byte."""

from collections.abc import Iterator, Set

from leadout.text.tokenizer import Tokenizer

# SentencePiece adds a space before a text. To avoid it, the text is encoded after one of these
# leads, which seldom merge with what follows.
LEADS = ("", "\n", "0")


class Speller:
    """Tokenizes bytes exactly. Unlike `Tokenizer.encode`, it adds no space, does not normalize, and
    treats markers as text."""

    def __init__(self, tokenizer: Tokenizer, size: int, reserved: Set[int] = frozenset()) -> None:
        """Uses the ordinary tokens below `size` that are not `reserved`."""
        output = tokenizer.vocabulary.output
        self._encode = tokenizer.encode
        # By id. The bytes that no token spells alone get ids from `size` on.
        self.pieces = [b"" if token in reserved else output(token) for token in range(size)]
        self.pieces += sorted({bytes([byte]) for byte in range(256)}.difference(self.pieces))
        # Where a byte's token and a letter's are spelled alike, the letter's comes later.
        self.ids = {piece: token for token, piece in enumerate(self.pieces) if piece}
        self._size, self._longest = size, max(map(len, self.ids))

    def spell(self, data: bytes) -> list[int]:
        """Tokens whose pieces join to `data`: the tokenizer's own choice wherever it has one."""
        try:
            text = data.decode()
        except UnicodeDecodeError as error:
            return [*self.spell(data[: error.start]), *self._longest_first(data[error.start :])]
        for lead in LEADS:
            tokens, rest = self._encode(lead + text, special_tokens=False), data
            start = len(tokens)
            while start and tokens[start - 1] < self._size:
                piece = self.pieces[tokens[start - 1]]
                if not (piece and rest.endswith(piece)):
                    break
                start, rest = start - 1, rest[: -len(piece)]
            if not rest:
                return tokens[start:]
        return list(self._longest_first(data))

    def first(self, data: bytes) -> int:
        """The longest token that `data` starts with."""
        length = min(len(data), self._longest)
        while length > 1 and data[:length] not in self.ids:
            length -= 1
        return self.ids[data[:length]]

    def _longest_first(self, data: bytes) -> Iterator[int]:
        start = 0
        while start < len(data):
            yield (token := self.first(data[start : start + self._longest]))
            start += len(self.pieces[token])
