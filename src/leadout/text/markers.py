"""Markers: the strings by which a template or a model structures a text, such as <|im_end|>."""

import re
import secrets
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from leadout.errors import PromptTooLongError
from leadout.text.tokenizer import Tokenizer
from leadout.text.vocabulary import Vocabulary

# What the model families write around and inside their tool calls.
CALL_MARKERS = (
    *("<tool_call>", "</tool_call>", "<|tool_call|>"),
    *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    *("<|tool_call>", "<tool_call|>", '<|"|>'),
)

_MARKER = re.compile(r"<\S+>|\[\S+\]")
_UP_TO_LAST_LETTER = re.compile(r".*[^\W\d_](?=.)", re.DOTALL)


def marker_tokens(vocabulary: Vocabulary) -> dict[str, int]:
    """The special tokens, and the other added tokens that look like markers."""
    return {
        text: token
        for token in sorted(vocabulary.added)
        if _MARKER.fullmatch(text := vocabulary.tokens[token]) or token in vocabulary.special
    }


def find_marker(text: str, markers: Collection[str], ended: bool) -> tuple[int, str | None]:
    """Where the first of `markers` starts in a growing text, and which it is. Without one, the
    length of the text that cannot be part of one, whatever comes next."""
    found = [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]
    starts = () if ended else (partial_start(text, marker) for marker in markers)
    unfinished = min(starts, default=len(text))
    first = min(found, default=None)
    return first if first and first[0] < unfinished else (unfinished, None)


def partial_start(text: str, marker: str) -> int:
    """Where the longest unfinished `marker` at the end of `text` starts; else the text's length."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)


class Escaper:
    """Keeps markers in users' text from becoming control tokens. Use one for one prompt.

    `escape` puts a separator inside each marker, and `encode` tokenizes the two sides apart.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Digits pass unchanged through a template's filters, such as tojson and upper.
        self._separator = str(10**24 + secrets.randbelow(10**24))

    def escape(self, value: Any, markers: Collection[str]) -> Any:
        """A copy of text or JSON data."""
        try:
            everything = "\0".join(_strings(value))
        except RecursionError:  # rendering reports data that holds itself
            return value
        present = [marker for marker in markers if len(marker) > 1 and marker in everything]
        return self._escaped(value, present) if present else value

    def encode(
        self, text: str, *, special_tokens: bool, limit: int, starts: bool = True
    ) -> list[int]:
        """`starts` is false for a text that continues another."""
        first, *rest = (text if starts else self._separator + text).split(self._separator)
        tokens = self._tokenizer.encode(first, special_tokens=special_tokens, limit=limit)
        closing = self._closing_tokens() if special_tokens and rest else []
        del tokens[len(tokens) - len(closing) :]
        for piece in rest:
            if len(tokens) > limit:
                raise PromptTooLongError(
                    f"the prompt has more tokens than the context of {limit}; shorten it"
                )
            tokens += self._continuation(piece, limit)
        return tokens + closing

    def _continuation(self, text: str, limit: int) -> list[int]:
        """Without the space that SentencePiece puts before a text."""
        encode = self._tokenizer.encode
        for lead in ("\n", "0") if self._tokenizer.vocabulary.space_prefix else ():
            alone = encode(lead, special_tokens=False)
            joined = encode(lead + text, special_tokens=False, limit=limit)
            if alone and joined[: len(alone)] == alone:
                return joined[len(alone) :]
        return encode(text, special_tokens=False, limit=limit)

    def _closing_tokens(self) -> list[int]:
        return [token for token in self._tokenizer.encode("") if token != self._tokenizer.bos_id]

    def _escaped(self, value: Any, markers: Collection[str]) -> Any:
        if isinstance(value, Mapping):
            return {self._escaped(k, markers): self._escaped(v, markers) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped(item, markers) for item in value]
        for marker in markers if isinstance(value, str) else ():
            # Tokenizers end a word after its last letter anyway, so the tokens are the usual ones.
            cut = word.end() if (word := _UP_TO_LAST_LETTER.match(marker)) else 1
            for _ in range(2):  # one occurrence may overlap the next
                value = value.replace(marker, marker[:cut] + self._separator + marker[cut:])
        return value


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _strings(item)
