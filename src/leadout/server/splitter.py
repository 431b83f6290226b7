"""Splits an answer into thinking, text and tool calls, the same wherever its chunks end."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from leadout.server.bodies import strict_json
from leadout.server.tools import CALL_CLOSE, CALL_OPEN, Form, Offer

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # a JSON object


@dataclass
class Split:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class Splitter:
    """A call comes out whole, once it is known to be one. What is not stays text.

    Each state takes what it can of the held text, and says whether it has moved to another.
    """

    def __init__(self, offer: Offer | None, may_think: bool = True, thinking: bool = False) -> None:
        self._offer, self._held, self._last, self._calls = offer, "", False, 0
        self._out = Split()
        self._state: Callable[[], bool] = self._opening if may_think else self._answer_opening
        if thinking:
            self._state = self._after_space(self._thought)

    def add(self, text: str, last: bool = False) -> Split:
        self._held, self._last, self._out = self._held + text, last, Split()
        while self._state():
            pass
        return self._out

    def _opening(self) -> bool:
        start = self._held.lstrip()
        if start.startswith(THINK_OPEN):
            self._held = start.removeprefix(THINK_OPEN)
            return self._enter(self._after_space(self._thought))
        undecided = THINK_OPEN.startswith(start) and not self._last
        return not undecided and self._enter(self._answer_opening)

    def _thought(self) -> bool:
        thought, found = self._up_to(THINK_CLOSE)
        self._out.reasoning += thought
        if found:
            self._held = self._held.lstrip().removeprefix(THINK_CLOSE)
        return found and self._enter(self._after_space(self._answer_opening))

    def _answer_opening(self) -> bool:
        if self._offer is None:
            return self._enter(self._plain)
        if self._offer.form is not Form.LLAMA3:
            return self._enter(self._text)
        if not (self._held.strip() or self._last):
            return False
        return self._enter(self._bare_calls if self._held.lstrip()[:1] == "{" else self._plain)

    def _plain(self) -> bool:
        self._out.content += self._held
        self._held = ""
        return False

    def _text(self) -> bool:
        text, found = self._up_to(CALL_OPEN)
        self._out.content += text
        return found and self._enter(self._tagged_calls)

    def _tagged_calls(self) -> bool:
        inside = self._held.lstrip().removeprefix(CALL_OPEN)
        # The marker may also stand inside an argument, and a model may stop without it.
        end = _outside_strings(inside).find(CALL_CLOSE) if CALL_CLOSE in inside else -1
        if end < 0 and not self._last:
            return False
        end = len(inside) if end < 0 else end
        held, self._held = self._held, inside[end:].removeprefix(CALL_CLOSE)
        if self._take_calls(inside[:end]):
            return self._enter(self._after_space(self._text))
        self._out.content += held[: len(held) - len(self._held)]
        return self._enter(self._text)

    def _bare_calls(self) -> bool:
        if not self._last:
            return False
        # Llama 3.2 puts semicolons between several.
        text = self._held.rstrip().removesuffix(";")
        marks = zip(text, _outside_strings(text), strict=True)
        listed = "".join("," if mark == ";" else char for char, mark in marks)
        return not self._take_calls(f"[{listed}]") and self._enter(self._plain)

    def _take_calls(self, text: str) -> bool:
        assert self._offer is not None
        names = [function.name for function in self._offer.functions]
        try:
            data = strict_json(text)
        except ValueError:
            return False
        calls = []
        for item in data if isinstance(data, list) else [data]:
            if not isinstance(item, dict) or item.get("name") not in names:
                return False
            arguments = item.get("arguments", item.get("parameters", {}))
            if not isinstance(arguments, dict):
                return False
            calls.append(Call(item["name"], json.dumps(arguments, ensure_ascii=False)))
        if not self._offer.parallel:
            calls = [] if self._calls else calls[:1]
        self._out.calls += calls
        self._calls += len(calls)
        return True

    def _up_to(self, marker: str) -> tuple[str, bool]:
        """Take the text that is surely before `marker` and the space in front of it."""
        held, end = self._held, self._held.find(marker)
        found = end >= 0
        if found or not self._last:
            starts = range(max(0, len(held) - len(marker)), len(held) + 1)
            end = end if found else next(at for at in starts if marker.startswith(held[at:]))
            end = len(held[:end].rstrip())
        else:
            end = len(held)
        self._held = held[end:]
        return held[:end], found

    def _after_space(self, state: Callable[[], bool]) -> Callable[[], bool]:
        def skip() -> bool:
            self._held = self._held.lstrip()
            return bool(self._held) and self._enter(state)

        return skip

    def _enter(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True


def _outside_strings(text: str) -> str:
    """`text` with its JSON strings blanked, an unfinished one too."""
    return re.sub(r'"(?:[^"\\]|\\.?)*+"?', lambda match: " " * len(match[0]), text, flags=re.DOTALL)
