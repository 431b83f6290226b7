"""What a model family's form of tool call must provide."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from leadout.server.requests import Offer, Turn
from leadout.server.tools.reader import AnswerReader
from leadout.server.tools.rules import Rules
from leadout.server.tools.scanner import Waiting


class ToolForm(ABC):
    name: str
    opening: str  # the marker that starts a call, or a group of them
    closing: str | None = None
    other_openings: tuple[str, ...] = ()  # that its models sometimes write instead

    def template_input(
        self, turns: Sequence[Turn], offer: Offer | None
    ) -> tuple[list[Turn], list[dict[str, Any]] | None]:
        """The messages, and the tools for the template to present."""
        tools = [function.described() for function in offer.functions] if offer else None
        return self.history(turns), tools

    def history(self, turns: Sequence[Turn]) -> list[Turn]:
        """Earlier calls and their results, as the family's templates need them."""
        return list(turns)

    def read_answer(self, reader: AnswerReader) -> Waiting[None]:
        """Parse everything that follows the thought."""
        scanner = reader.scanner
        openings = (self.opening, *self.other_openings) if reader.offer else ()
        while marker := (yield from scanner.until(openings, reader.text, bool(openings))):
            start = scanner.at
            yield from scanner.expect(marker)
            if (yield from reader.calls(self.read_calls(reader), start, self.closing)):
                yield from scanner.skip_space()

    @abstractmethod
    def read_calls(self, reader: AnswerReader) -> Waiting[None]:
        """Parse the calls that follow one opening marker."""

    @abstractmethod
    def grammar(self, rules: Rules, offer: Offer) -> str:
        """Lark for all the calls of an answer, without their first opening marker."""


def with_words_as_thought(turn: Turn) -> Turn:
    """For templates that cannot show an assistant's text before its tool calls."""
    if not turn.get("tool_calls"):
        return turn
    thought = "\n\n".join(filter(None, (turn.get("reasoning_content"), turn["content"])))
    return turn | {"content": "", "reasoning_content": thought}
