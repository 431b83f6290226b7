"""The forms in which a call is a JSON object with a name and arguments."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from leadout.server.requests import Offer, Turn
from leadout.server.tools.form import ToolForm
from leadout.server.tools.parameters import arguments_schema
from leadout.server.tools.reader import AnswerReader
from leadout.server.tools.rules import Rules
from leadout.server.tools.scanner import Malformed, Waiting
from leadout.server.tools.values import copy_value, dumps, has_item, read_key, read_string
from leadout.text.chat import as_text

GENERIC_PROMPT = """\
You can call functions to answer the user. You have access to the following tools:
<tools>{tools}</tools>

To call one or more of them, reply in exactly this format, with no other text:
<tool_call>[
{{"name": "function_name", "arguments": {{"argument": "value"}}}}
]</tool_call>
Results come back in <tool_response> tags. When no call is needed, answer in plain words."""

CALL_KEYS = ("name", "arguments", "type", "id")


class JsonForm(ToolForm):
    """The opening marker is followed by a list of calls."""

    arguments_key = "arguments"

    def read_calls(self, reader: AnswerReader) -> Waiting[None]:
        scanner, count = reader.scanner, 0
        yield from scanner.skip_space()
        if not (yield from scanner.accept("[")):
            yield from self._read_call(reader)
        else:
            while (yield from has_item(scanner, "]", count)):
                yield from self._read_call(reader)
                count += 1
        if self.closing:
            yield from scanner.expect_or_end(self.closing)

    def grammar(self, rules: Rules, offer: Offer) -> str:
        call = self._call_rule(rules, offer)
        again = f'(", " {call})*' if offer.parallel else ""
        return f'"[" {call} {again} {rules.literal("]" + (self.closing or ""))}'

    def _read_call(self, reader: AnswerReader) -> Waiting[None]:
        scanner, keys = reader.scanner, list[str]()
        reader.begin_call()
        yield from scanner.expect("{")
        while (yield from has_item(scanner, "}", len(keys))):
            key = yield from read_key(scanner)
            key = "arguments" if key == "parameters" else key
            if not (keys or self.opening or key in CALL_KEYS):
                # With no marker and no key of a call, this is an ordinary answer in JSON.
                raise Malformed
            if key == "name":
                reader.name((yield from read_string(scanner)))
            elif key == "arguments" and key not in keys:
                yield from reader.copy_arguments()
            else:
                yield from copy_value(scanner, lambda _: None)
            keys.append(key)
        if "name" not in keys:
            raise Malformed
        if "arguments" not in keys:
            reader.arguments("{}")

    def _call_rule(self, rules: Rules, offer: Offer) -> str:
        return rules.either(
            rules.literal(f'{{"name": "{function.name}", "{self.arguments_key}": ')
            + f' {rules.json(arguments_schema(function))} "}}"'
            for function in offer.functions
        )

    def _written(self, calls: Sequence[dict[str, Any]]) -> str:
        listed = as_text(dumps([call["function"] for call in calls]))
        return self.opening + listed + (self.closing or "")

    def _with_calls_in_content(self, turn: Turn) -> Turn:
        """Writes a turn's calls into its text, for a template that ignores tool_calls."""
        turn = dict(turn)
        if calls := turn.pop("tool_calls", None):
            turn["content"] += self._written(calls)
        return turn


class Generic(JsonForm):
    """For any template that knows no tools, so that the server must describe them itself. The form
    is the one on SmolLM2's model card."""

    name, opening, closing = "generic", "<tool_call>", "</tool_call>"

    def template_input(self, turns: Sequence[Turn], offer: Offer | None) -> tuple[list[Turn], None]:
        plain, tools = super().template_input(turns, offer)
        if tools:
            prompt = GENERIC_PROMPT.format(tools=as_text(dumps(tools)))
            if plain[0]["role"] == "system":
                prompt = f"{plain.pop(0)['content']}\n\n{prompt}"
            plain.insert(0, {"role": "system", "content": prompt})
        return plain, None

    def history(self, turns: Sequence[Turn]) -> list[Turn]:
        plain: list[Turn] = []
        for are_results, run in groupby(turns, key=lambda turn: turn["role"] == "tool"):
            if are_results:
                results = (f"<tool_response>{turn['content']}</tool_response>" for turn in run)
                plain.append({"role": "user", "content": "\n".join(results)})
            else:
                plain += map(self._with_calls_in_content, run)
        return plain


class Qwen(JsonForm):
    """The Hermes format, in which each call has its own markers. Qwen and Granite 4 use it."""

    name, opening, closing = "Qwen", "<tool_call>", "</tool_call>"

    def grammar(self, rules: Rules, offer: Offer) -> str:
        one = f'"\\n" {self._call_rule(rules, offer)} "\\n" {rules.literal(self.closing)}'
        return f'{one} ("\\n" {rules.literal(self.opening)} {one})*' if offer.parallel else one


class SmolLM3(Qwen):
    """Its template presents the tools, but drops the calls."""

    name = "SmolLM3"

    def history(self, turns: Sequence[Turn]) -> list[Turn]:
        return [*map(self._with_calls_in_content, turns)]

    def _written(self, calls: Sequence[dict[str, Any]]) -> str:
        texts = (as_text(dumps(call["function"])) for call in calls)
        return "\n".join(f"{self.opening}\n{text}\n{self.closing}" for text in texts)


class Granite(JsonForm):
    """Granite 3, whose template presents the tools but drops the calls."""

    name, opening = "Granite", "<|tool_call|>"
    other_openings = ("<tool_call>",)

    def history(self, turns: Sequence[Turn]) -> list[Turn]:
        return [*map(self._with_calls_in_content, turns)]


class Llama3(JsonForm):
    """The calls are the whole answer, with no marker."""

    name, opening, arguments_key = "Llama 3", "", "parameters"

    def history(self, turns: Sequence[Turn]) -> list[Turn]:
        """Its template refuses a turn with several calls."""
        return [
            single
            for turn in turns
            for single in [turn | {"tool_calls": [c]} for c in turn.get("tool_calls", ())] or [turn]
        ]

    def read_answer(self, reader: AnswerReader) -> Waiting[None]:
        if reader.offer:
            yield from reader.calls(self.read_calls(reader), 0, None)
        yield from reader.scanner.until([], reader.text)

    def read_calls(self, reader: AnswerReader) -> Waiting[None]:
        scanner = reader.scanner
        while True:
            yield from self._read_call(reader)
            yield from scanner.expect_or_end(";")  # Llama 3.2 puts semicolons between several
            yield from scanner.skip_space()
            if scanner.at == len(scanner.text):
                return

    def grammar(self, rules: Rules, offer: Offer) -> str:
        return self._call_rule(rules, offer)


GENERIC = Generic()
