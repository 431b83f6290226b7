"""Markers: the strings by which a template or a model structures a text, such as <|im_end|>."""

import json
import re
import secrets
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any

from leadout.errors import PromptTooLongError
from leadout.text.template_sandbox import Rendering
from leadout.text.tokenizer import Tokenizer
from leadout.text.vocabulary import Vocabulary

# What the model families write around and inside their tool calls.
CALL_MARKERS = (
    *("<tool_call>", "</tool_call>", "<|tool_call|>"),
    *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    *("<|tool_call>", "<tool_call|>", '<|"|>'),
)

_MARKER = re.compile(r"<\S+>|\[\S+\]")
# A marker of one of these shapes cannot overlap another, and JSON does not escape it, so one scan
# finds them all.
_SHAPES = re.compile(r'<[^<>"\\\0- ]+>'), re.compile(r'\[[^][ "\\\0-\x1f]+\]')
_UP_TO_LAST_LETTER = re.compile(r".*[^\W\d_](?=.)", re.DOTALL)
# Inserted into a marker to keep it as text. Digits pass unchanged through a template's filters,
# such as tojson and upper. They are random, so that no real text contains them.
_SEPARATOR = str(10**24 + secrets.randbelow(10**24))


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
    """Keeps markers in users' text from becoming control tokens.

    `escape` puts a separator inside each marker, and `encode` tokenizes the two sides apart.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def escape(self, value: Any, markers: frozenset[str]) -> Any:
        """A copy of text or JSON data."""
        try:
            everything = json.dumps(value, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError):  # rendering reports what is not JSON
            return value
        present = _present(markers, everything, in_json=True)
        return escaped(value, present) if present else value

    def escape_forged(
        self, rendering: Rendering, markers: frozenset[str], control: frozenset[str]
    ) -> str:
        """Escapes each marker in the rendered text that the template did not write in full.

        A template can assemble one from its input, by deleting from the middle of a text or by
        adding to its ends. Of `markers`, this covers `control` and any that the template wrote.
        """
        text, cuts = rendering.text, set[int]()
        for marker in _present(markers, text):
            starts = [*_occurrences(marker, text)]
            forged = [at for at in starts if rendering.own_until(at) < at + len(marker)]
            if marker in control or len(forged) < len(starts):
                cuts.update(at + _cut(marker) for at in forged)
        return _SEPARATOR.join(text[a:b] for a, b in pairwise([0, *sorted(cuts), len(text)]))

    def encode(
        self, text: str, *, special_tokens: bool, limit: int, starts: bool = True
    ) -> list[int]:
        """`starts` is false for a text that continues another."""
        first, *rest = (text if starts else _SEPARATOR + text).split(_SEPARATOR)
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
        """The tokens of a later piece, without the space that SentencePiece puts before a text."""
        encode = self._tokenizer.encode
        for lead in ("\n", "0") if self._tokenizer.vocabulary.space_prefix else ():
            alone = encode(lead, special_tokens=False)
            joined = encode(lead + text, special_tokens=False, limit=limit)
            if alone and joined[: len(alone)] == alone:
                return joined[len(alone) :]
        return encode(text, special_tokens=False, limit=limit)

    def _closing_tokens(self) -> list[int]:
        return [token for token in self._tokenizer.encode("") if token != self._tokenizer.bos_id]


def escaped(value: Any, markers: Collection[str]) -> Any:
    """A copy of text or JSON data, in which `Escaper.encode` takes `markers` as text."""
    if isinstance(value, Mapping):
        return {escaped(key, markers): escaped(item, markers) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(item, markers) for item in value]
    for marker in markers if isinstance(value, str) else ():
        if marker in value:
            broken = marker[: _cut(marker)] + _SEPARATOR + marker[_cut(marker) :]
            value = value.replace(marker, broken).replace(marker, broken)  # two may overlap
    return value


def _cut(marker: str) -> int:
    """Where to split a marker: after its last letter, where tokenizers end a word anyway."""
    return word.end() if (word := _UP_TO_LAST_LETTER.match(marker)) else 1


def _present(markers: frozenset[str], text: str, in_json: bool = False) -> list[str]:
    """The markers that occur in the text. There may be thousands, so it does not search for
    each."""
    found = [*markers.intersection(match for shape in _SHAPES for match in shape.findall(text))]
    for marker in _of_other_shapes(markers):
        if (json.dumps(marker, ensure_ascii=False)[1:-1] if in_json else marker) in text:
            found.append(marker)
    return sorted(found)


@lru_cache(maxsize=32)
def _of_other_shapes(markers: frozenset[str]) -> list[str]:
    return [m for m in markers if len(m) > 1 and not any(shape.fullmatch(m) for shape in _SHAPES)]


def _occurrences(marker: str, text: str) -> Iterator[int]:
    at = -1
    while (at := text.find(marker, at + 1)) >= 0:
        yield at
