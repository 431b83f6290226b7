"""Strings that record which of their characters a chat template wrote.

This file runs in the sandbox, so it imports nothing of leadout.
"""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, SupportsIndex

from markupsafe import Markup, escape

BLANK = "\0"


class Traced(str):
    """`own` is the same text, with BLANK for each character that came from the template's input.

    A plain str counts as input throughout. So an operation that is not traced here can make a
    marker count as text, but can never make text count as a marker.
    """

    own: str

    def __new__(cls, text: str, own: str | None = None) -> "Traced":
        self = str.__new__(cls, text)
        self.own = own if own is not None and len(own) == len(text) else BLANK * len(text)
        return self

    def __str__(self) -> str:
        return self

    def __add__(self, other: str) -> Any:
        if isinstance(other, Markup):
            return safe(_escaped(self)) + other
        if not isinstance(other, str):
            return str.__str__(self) + other  # raises, in Python's usual words
        return Traced(str.__add__(self, other), self.own + own_part(other))

    def __radd__(self, other: str) -> str:
        if not isinstance(other, str):
            return NotImplemented
        return Traced(str.__add__(other, self), own_part(other) + self.own)

    def __mul__(self, count: SupportsIndex) -> str:
        return Traced(str.__mul__(self, count), self.own * count)

    __rmul__ = __mul__

    def __mod__(self, values: Any) -> str:
        return with_trace(lambda form, items: str.__mod__(form, items))(self, values)

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        return Traced(str.__getitem__(self, key), self.own[key])

    def lstrip(self, chars: str | None = None, /) -> str:
        return self[len(self) - len(str.lstrip(self, chars)) :]

    def rstrip(self, chars: str | None = None, /) -> str:
        return self[: len(str.rstrip(self, chars))]

    def strip(self, chars: str | None = None, /) -> str:
        return self.lstrip(chars).rstrip(chars)

    def removeprefix(self, prefix: str, /) -> str:
        return self[len(prefix) :] if self.startswith(prefix) else self

    def removesuffix(self, suffix: str, /) -> str:
        return self[: len(self) - len(suffix)] if self.endswith(suffix) else self

    def split(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._slices(str.split(self, sep, maxsplit), len(sep or ""))

    def rsplit(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._slices(str.rsplit(self, sep, maxsplit), len(sep or ""))

    def splitlines(self, keepends: bool = False) -> list[str]:
        return self._slices(str.splitlines(self, keepends), 0)

    def partition(self, sep: str, /) -> Any:
        return tuple(self._slices(str.partition(self, sep), 0))

    def rpartition(self, sep: str, /) -> Any:
        return tuple(self._slices(str.rpartition(self, sep), 0))

    def replace(self, old: str, new: str, /, count: SupportsIndex = -1) -> str:
        text = str.replace(self, old, new, count)
        return Traced(text, own_part(new).join(map(own_part, self.split(old or None, count))))

    def join(self, pieces: Iterable[str], /) -> str:
        pieces = list(pieces)
        return Traced(str.join(self, pieces), self.own.join(map(own_part, pieces)))

    def upper(self) -> str:
        return Traced(str.upper(self), self.own.upper())

    def lower(self) -> str:
        return Traced(str.lower(self), self.own.lower())

    def capitalize(self) -> str:
        return Traced(str.capitalize(self), self.own.capitalize())

    def title(self) -> str:
        return Traced(str.title(self), self.own.title())

    def _slices(self, pieces: Iterable[str], gap: int) -> list[str]:
        """Finds pieces that stand in this text in order, at least `gap` characters apart."""
        found, at = [], 0
        for piece in pieces:
            at = self.find(piece, at)
            found.append(self[at : at + len(piece)])
            at += len(piece) + gap
        return found


class TracedMarkup(Markup):
    """What the filter `safe` gives. As in transformers, a text added to it is escaped for HTML."""

    own: str | None = None

    def __str__(self) -> str:
        return Traced(str.__str__(self), self.own)

    def __add__(self, other: Any) -> Any:
        return safe(str(self) + _escaped(other)) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return safe(_escaped(other) + str(self)) if isinstance(other, str) else NotImplemented


def safe(value: Any) -> TracedMarkup:
    markup = TracedMarkup(value)
    markup.own = own_part(str(value))
    return markup


def _escaped(text: str) -> str:
    return str(text) if (escaped := escape(text)) == text else str(escaped)


def joined(pieces: Iterable[object], separator: object = "") -> str:
    text = str(separator)
    return Traced(text, own_part(text)).join(map(str, pieces))


def written(text: str) -> Traced:
    """A text that is all the template's own."""
    return Traced(text, text)


def given(text: str, kept: Collection[str]) -> Traced:
    """A text from the input. Only the `kept` markers in it count as the template's own."""
    if not (present := [marker for marker in kept if marker in text]):
        return Traced(text)
    pieces = re.split(f"({'|'.join(map(re.escape, present))})", text)
    return Traced(text, "".join(p if n % 2 else BLANK * len(p) for n, p in enumerate(pieces)))


def own_part(text: str) -> str:
    return text.own if isinstance(text, Traced) else BLANK * len(text)


def is_written(value: object) -> bool:
    """Whether JSON data holds no text from the input."""
    if isinstance(value, dict | list | tuple):
        return all(map(is_written, value.items() if isinstance(value, dict) else value))
    return not isinstance(value, str) or own_part(value) == value


def own_spans(text: str) -> list[tuple[int, int]]:
    """Where the template's own pieces of `text` start and end."""
    runs = re.finditer(f"[^{BLANK}]+", own_part(text))
    return [run.span() for run in runs if text.startswith(run[0], run.start())]


def with_trace(function: Callable[..., str]) -> Callable[..., str]:
    """Traces a function that lays its arguments out, such as a format, by calling it once more
    with the input blanked. That works wherever both results have the same length."""

    def traced(*args: Any, **kwargs: Any) -> str:
        text = function(*args, **kwargs)
        try:
            own = function(*_blanked(args), **{k: _blanked(v) for k, v in kwargs.items()})
        except (LookupError, TypeError, ValueError):
            return text
        return Traced(text, own)

    return traced


def _blanked(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_blanked, value))
    if value is None or isinstance(value, int | float):
        return value
    return "\n".join(map(own_part, str(value).split("\n")))  # an indent depends on the lines
