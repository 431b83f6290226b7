"""Splits an answer into thought, text and tool calls, with the same result however it is
chunked."""

import json
from dataclasses import dataclass
from typing import Protocol

from leadout.server.events import Part
from leadout.server.requests import Function, Offer
from leadout.server.tools.scanner import Malformed, Scanner, Waiting
from leadout.server.tools.values import copy_value
from leadout.text.thinking import ThoughtSplitter

# Calls are held back until they are complete, so that one which turns out malformed can be given
# as text. Past this many characters of arguments, they stream as they are written.
HELD_CHARS = 64


class CallSyntax(Protocol):
    """The part of a `ToolForm` that the reader needs."""

    opening: str
    other_openings: tuple[str, ...]

    def read_answer(self, reader: "AnswerReader") -> Waiting[None]: ...


@dataclass
class _HeldCall:
    start: int  # in the text
    name: str | None = None
    arguments: str = ""


class AnswerReader:
    """A form's parser reads `scanner`, and reports what it finds to the other methods."""

    def __init__(self, thoughts: ThoughtSplitter, form: CallSyntax, offer: Offer | None) -> None:
        self.scanner, self.offer, self.has_called = Scanner(), offer, False
        self._thoughts, self._form, self._thought_scanner = thoughts, form, Scanner()
        self._parsers = self._read_thought(), form.read_answer(self)
        self._parts: list[Part] = []
        self._held: list[_HeldCall] = []
        self._muted = False  # for the calls after the first, if only one is wanted
        self._releases = 0
        self.in_arguments = False

    def add(self, text: str, last: bool = False, cut: bool = False) -> list[Part]:
        """`cut` says that a limit on tokens has ended the answer. What may be the start of a call
        is then dropped, since its markup is not meant for the user."""
        last = last and not (cut and self.offer)
        thought, answer = self._thoughts.add(text, last)
        self._parts = []
        self._thought_scanner.text += thought
        self.scanner.text += answer
        self._thought_scanner.ended = last or bool(self.scanner.text)
        self.scanner.ended = last
        for parser in self._parsers:
            next(parser, None)
        if cut and not last:
            self._end_cut_answer()
        return self._parts

    def thought(self, text: str) -> None:
        self._emit(Part("thought", text))

    def text(self, text: str) -> None:
        self._emit(Part("text", text))

    def begin_call(self) -> None:
        self._held.append(_HeldCall(self.scanner.at))

    def name(self, name: str) -> Function:
        function = self.offer.function(name) if self.offer else None
        if function is None or not self._held or self._held[-1].name:
            raise Malformed
        self._held[-1].name = function.name
        return function

    def arguments(self, text: str) -> None:
        if not self._held:
            self._emit(Part("arguments", text))
            return
        self._held[-1].arguments += text
        if self._held[-1].name and sum(len(call.arguments) for call in self._held) > HELD_CHARS:
            self._release()

    def copy_arguments(self) -> Waiting[None]:
        """Read the next object in the text as the call's arguments."""
        yield from self.scanner.skip_space()
        if not (yield from self.scanner.peek("{")):
            raise Malformed
        self.in_arguments = True
        yield from copy_value(self.scanner, self.arguments)
        self.in_arguments = False

    def calls(self, parser: Waiting[None], start: int, closing: str | None) -> Waiting[bool]:
        """Runs `parser` on what follows a marker, and returns whether it found calls. If not, the
        marker at `start` is given as text. A call that breaks in mid-stream ends at `closing`."""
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

    def _read_thought(self) -> Waiting[None]:
        """Some models go from their thought straight to their calls, without closing it."""
        scanner, form = self._thought_scanner, self._form
        openings = [m for m in (form.opening, *form.other_openings) if m] if self.offer else []
        while marker := (yield from scanner.until(openings, self.thought, bool(openings))):
            start = scanner.at
            if calls := (yield from self._closing_calls()):
                self._parts += calls
                self.has_called = True
                return
            scanner.at = scanner.text.index(marker, start) + len(marker)
            self.thought(scanner.text[start : scanner.at])

    def _closing_calls(self) -> Waiting[list[Part]]:
        """The rest of the thought as calls, if it holds nothing else and no answer follows it.
        Otherwise the thought only mentions a call, and there are none."""
        assert self.offer
        scanner, parts = self._thought_scanner, list[Part]()
        trial = AnswerReader(ThoughtSplitter(None), self._form, self.offer)
        # No grammar has checked a call in a thought, so a strict tool cannot be called there.
        strict = {function.name for function in self.offer.functions if function.strict}
        while not self.scanner.text:
            new = trial.add(scanner.text[scanner.at :], scanner.ended)
            if any(p.kind == "text" or (p.kind == "call" and p.text in strict) for p in new):
                break
            scanner.at, parts = len(scanner.text), parts + new
            if scanner.ended:
                return parts
            yield
        return []

    def _end_cut_answer(self) -> None:
        """Gives the calls whose arguments are complete, and white space that was held back."""
        rest = self.scanner.text[self.scanner.at :]
        if not self._held and not self.in_arguments and rest.isspace():
            self.text(rest)
        self._held = [call for call in self._held if call.name and _is_json(call.arguments)]
        self._release()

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


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
