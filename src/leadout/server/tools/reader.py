"""Splits an answer into thought, text and tool calls, the same wherever its chunks end."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from leadout.server.events import Part
from leadout.server.tools.offer import Function, Offer
from leadout.server.tools.scanner import Malformed, Scanner, Waiting
from leadout.server.tools.values import copy_value
from leadout.text.thinking import ThoughtSplitter

if TYPE_CHECKING:
    from leadout.server.tools.form import ToolForm

# Calls are held back until they are complete, so that one which turns out malformed can be given
# as text. Past this many characters of arguments, they stream as they are written.
HELD_CHARS = 64


@dataclass
class _HeldCall:
    start: int  # in the text
    name: str | None = None
    arguments: str = ""


class AnswerReader:
    """A form's parser reads `scanner`, and reports what it finds to the other methods."""

    def __init__(self, thoughts: ThoughtSplitter, form: "ToolForm", offer: Offer | None) -> None:
        self.scanner, self.offer, self.has_called = Scanner(), offer, False
        self._thoughts, self._parser = thoughts, form.read_answer(self)
        self._parts: list[Part] = []
        self._held: list[_HeldCall] = []
        self._muted = False  # for the calls after the first, if only one is wanted
        self._releases = 0
        self.in_arguments = False

    def add(self, text: str, last: bool = False) -> list[Part]:
        thought, answer = self._thoughts.add(text, last)
        self._parts = []
        self.thought(thought)
        self.scanner.text += answer
        self.scanner.ended = last
        next(self._parser, None)
        return self._parts

    def thought(self, text: str) -> None:
        self._emit(Part("thought", text))

    def text(self, text: str) -> None:
        self._emit(Part("text", text))

    def begin_call(self) -> None:
        self._held.append(_HeldCall(self.scanner.at))

    def name(self, name: str) -> Function:
        functions = self.offer.functions if self.offer else ()
        function = next((function for function in functions if function.name == name), None)
        if function is None or not self._held or self._held[-1].name:
            raise Malformed
        self._held[-1].name = name
        return function

    def arguments(self, text: str) -> None:
        if not self._held:
            self._emit(Part("arguments", text))
            return
        self._held[-1].arguments += text
        if self._held[-1].name and sum(len(call.arguments) for call in self._held) > HELD_CHARS:
            self._release()

    def copy_arguments(self) -> Waiting[None]:
        """The object that comes next."""
        yield from self.scanner.skip_space()
        if not (yield from self.scanner.peek("{")):
            raise Malformed
        self.in_arguments = True
        yield from copy_value(self.scanner, self.arguments)
        self.in_arguments = False

    def calls(self, parser: Waiting[None], start: int, closing: str | None) -> Waiting[bool]:
        """Run a parser of the calls after a marker. If there are none, the text from `start` is
        given as text. `closing` is where a malformed call is taken to end."""
        scanner, resume, releases = self.scanner, self.scanner.at, self._releases
        try:
            yield from parser
        except Malformed:
            held, self._held = self._held, []
            in_arguments, self.in_arguments = self.in_arguments, False
            if releases == self._releases:
                self.text(scanner.text[start:resume])
                scanner.at = resume
                return False
            if held:
                scanner.at = held[0].start
                return False
            # The client has part of this call. Its arguments stay invalid, so that it is not run.
            rest = self.arguments if in_arguments else lambda _: None
            yield from scanner.until([closing] if closing else [], rest)
        self._release()
        return True

    def _release(self) -> None:
        self._releases += 1
        for call in self._held:
            assert self.offer
            assert call.name
            self._muted, self.has_called = self.has_called and not self.offer.parallel, True
            self._emit(Part("call", call.name))
            self._emit(Part("arguments", call.arguments))
        self._held = []

    def _emit(self, part: Part) -> None:
        if not part.text or (self._muted and part.kind in ("call", "arguments")):
            return
        if self._parts and self._parts[-1].kind == part.kind != "call":
            part = Part(part.kind, self._parts.pop().text + part.text)
        self._parts.append(part)
