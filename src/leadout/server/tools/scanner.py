"""Reads a text that is still being written.

Its methods are generators that yield whenever they need more text. So a parser that is built of
them reads like one for a whole text, and gives the same result wherever the pieces end.
"""

import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

from leadout.text.markers import find_marker

T = TypeVar("T")
Waiting = Generator[None, None, T]
Emit = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Malformed(Exception):
    """The text is not what the parser expected, or has ended too soon."""


class Scanner:
    def __init__(self) -> None:
        self.text, self.at, self.ended = "", 0, False

    def peek(self, *literals: str) -> Waiting[str | None]:
        """The first of `literals` that comes next."""
        for literal in literals:
            while not self.ended and self._may_become(literal):
                yield
            if self.text.startswith(literal, self.at):
                return literal
        return None

    def accept(self, *literals: str) -> Waiting[str | None]:
        found = yield from self.peek(*literals)
        self.at += len(found or "")
        return found

    def expect(self, *literals: str) -> Waiting[str]:
        """One of `literals`, after any white space."""
        yield from self.skip_space()
        if (found := (yield from self.accept(*literals))) is None:
            raise Malformed
        return found

    def expect_or_end(self, literal: str | None) -> Waiting[None]:
        """A model may stop without the last marker of a call."""
        yield from self.skip_space()
        if self.at < len(self.text):
            yield from self.expect(*([literal] if literal else []))

    def take(self, length: int) -> Waiting[str]:
        while self.at + length > len(self.text):
            if self.ended:
                raise Malformed
            yield
        self.at += length
        return self.text[self.at - length : self.at]

    def run(self, characters: re.Pattern[str], emit: Emit | None = None) -> Waiting[str]:
        """The longest run that a pattern such as [a-z]* matches. `emit` gets it as it arrives."""
        start = self.at
        while True:
            match = characters.match(self.text, self.at)
            assert match
            self.at = match.end()
            if emit and match[0]:
                emit(match[0])
            if self.at < len(self.text) or self.ended:
                return self.text[start : self.at]
            yield

    def skip_space(self) -> Waiting[str]:
        return self.run(_SPACE)

    def until(
        self, markers: Collection[str], emit: Emit, keep_space: bool = False
    ) -> Waiting[str | None]:
        """Emit the text up to the first of `markers`, and step over that. None if the text ends
        first. With `keep_space`, stop before the white space in front of the marker instead."""
        while True:
            rest = self.text[self.at :]
            end, marker = find_marker(rest, markers, self.ended)
            if keep_space and (marker or not self.ended):
                end = len(rest[:end].rstrip())
            if end:
                emit(rest[:end])
            self.at += end + (len(marker) if marker and not keep_space else 0)
            if marker or self.ended:
                return marker
            yield

    def _may_become(self, literal: str) -> bool:
        return len(self.text) - self.at < len(literal) and literal.startswith(self.text[self.at :])
