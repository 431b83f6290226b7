"""Mistral's forms: a JSON list after [TOOL_CALLS], or in later models a name and [ARGS]."""

import hashlib
import re
from collections.abc import Sequence

from leadout.server.requests import Offer, Turn
from leadout.server.tools.json_forms import JsonForm
from leadout.server.tools.parameters import arguments_schema
from leadout.server.tools.reader import AnswerReader
from leadout.server.tools.rules import Rules
from leadout.server.tools.scanner import Waiting

ID_CHARS = 9  # its templates refuse an id of another length

_WORD = re.compile(r"[^\[{\s]*")


class MistralList(JsonForm):
    name, opening = "Mistral", "[TOOL_CALLS]"

    def history(self, turns: Sequence[Turn]) -> list[Turn]:
        return [*map(_with_short_ids, turns)]


class Mistral(MistralList):
    def __init__(self, has_ids: bool) -> None:
        self._has_ids = has_ids

    def read_calls(self, reader: AnswerReader) -> Waiting[None]:
        scanner = reader.scanner
        yield from scanner.skip_space()
        reader.begin_call()
        reader.name((yield from scanner.run(_WORD)))
        if (yield from scanner.accept("[CALL_ID]")):
            yield from scanner.run(_WORD)
        yield from scanner.accept("[ARGS]")
        yield from reader.copy_arguments()

    def grammar(self, rules: Rules, offer: Offer) -> str:
        call_id = f"({rules.literal('[CALL_ID]')} /[A-Za-z0-9]{{{ID_CHARS}}}/)?"
        between = f"{call_id if self._has_ids else ''} {rules.literal('[ARGS]')}"
        call = rules.either(
            f"{rules.literal(function.name)} {between} {rules.json(arguments_schema(function))}"
            for function in offer.functions
        )
        return f"{call} ({rules.literal(self.opening)} {call})*" if offer.parallel else call


def _with_short_ids(turn: Turn) -> Turn:
    if turn["role"] == "tool":
        return turn | {"tool_call_id": _short(turn.get("tool_call_id"))}
    calls = [call | {"id": _short(call["id"])} for call in turn.get("tool_calls", ())]
    return turn | {"tool_calls": calls} if calls else turn


def _short(call_id: str | None) -> str:
    return hashlib.sha256((call_id or "").encode()).hexdigest()[:ID_CHARS]
