"""Gemma 4's form: call:name{key:value}, with bare keys and a marker for a quotation mark."""

import json
import re
from collections.abc import Sequence

from leadout.constraints.schemas import Schema, warn_relaxed
from leadout.server.alternation import with_stray_results_as_user
from leadout.server.requests import Function, Offer, Turn
from leadout.server.tools.form import ToolForm, with_words_as_thought
from leadout.server.tools.parameters import Parameters, constants, members, required, types
from leadout.server.tools.reader import AnswerReader
from leadout.server.tools.rules import Rules, string_terminal
from leadout.server.tools.scanner import Waiting
from leadout.server.tools.values import GEMMA_QUOTE

MAX_RULES = 2048  # for one tool; merging recursive schemas can make new ones without end
UNENFORCED = ("prefixItems", "uniqueItems", "contains", "patternProperties", "propertyNames")

_NAME = re.compile(r"[^{\s]*")


class Gemma(ToolForm):
    name, opening, closing = "Gemma 4", "<|tool_call>", "<tool_call|>"

    def history(self, turns: Sequence[Turn]) -> list[Turn]:
        """Gemma's template would put an assistant's text after the tool results and end the turn
        there. It would also drop a result that does not follow its call."""
        return [*map(with_words_as_thought, with_stray_results_as_user(turns))]

    def read_calls(self, reader: AnswerReader) -> Waiting[None]:
        reader.begin_call()
        yield from reader.scanner.expect("call:")
        reader.name((yield from reader.scanner.run(_NAME)))
        yield from reader.copy_arguments()
        yield from reader.scanner.expect_or_end(self.closing)

    def grammar(self, rules: Rules, offer: Offer) -> str:
        call = rules.either(
            f"{rules.literal(f'call:{function.name}')} {_ValueRules(rules, function).build()}"
            for function in offer.functions
        )
        one = f"{call} {rules.literal(self.closing)}"
        return f"{one} ({rules.literal(self.opening)} {one})*" if offer.parallel else one


class _ValueRules:
    """Turns a tool's schema into rules for Gemma's syntax."""

    def __init__(self, rules: Rules, function: Function) -> None:
        self._rules, self._parameters = rules, Parameters(function)
        self._names: dict[str, str] = {}  # of the rules, by their schema's text
        self._unbuilt: list[tuple[str, object]] = []

    def build(self) -> str:
        start = self._rule(self._parameters.root)
        while self._unbuilt:
            name, schema = self._unbuilt.pop()
            variants = self._parameters.enforceable(schema)
            self._rules.define(" | ".join(o for v in variants for o in self._options(v)), name)
        return start

    def _rule(self, schema: object) -> str:
        if (key := json.dumps(schema)) not in self._names:
            if len(self._names) > MAX_RULES and schema is not None:
                warn_relaxed("thousands of nested schemas, in a call that is not JSON")
                return self._rule(None)
            self._names[key] = self._rules.define("")
            self._unbuilt.append((self._names[key], schema))
        return self._names[key]

    def _options(self, schema: Schema) -> list[str]:
        if values := constants(schema):
            return [self._rules.literal(_written(value)) for value in values]
        for keyword in schema.keys() & UNENFORCED:
            warn_relaxed(f"{keyword}, in a call that is not JSON")
        return [self._of_type(schema, kind) for kind in types(schema)]

    def _of_type(self, schema: Schema, kind: str) -> str:
        rules = self._rules
        if kind == "string":
            rest = rules.text_through(GEMMA_QUOTE, string_terminal(schema))
            return f"{rules.literal(GEMMA_QUOTE)} {rest}"
        if kind == "object":
            return f'"{{" {self._members(schema)} "}}"'
        if kind != "array":
            return rules.json(self._parameters.standalone(schema | {"type": kind}))
        item = self._rule(schema.get("items"))
        lengths = schema.get("minItems"), schema.get("maxItems")
        fewest, most = (length if type(length) is int else None for length in lengths)
        if most == 0:
            return '"[]"'
        repeats = f"{{{max((fewest or 0) - 1, 0)},{most - 1 if most else ''}}}"
        more = "" if most == 1 else f'("," {item}){repeats}'
        return f'"[" ({item} {more}){"" if fewest else "?"} "]"'

    def _members(self, schema: Schema) -> str:
        """A rule for an object's members, in alphabetical order as the template writes them."""
        rules, listed = self._rules, members(schema)
        # The rules are built from the last member back. `first` matches the remaining members if
        # none has been written yet, and `later` if one has, so that a comma must come first.
        first, later = '""', '""'
        if (others := schema.get("additionalProperties", not listed)) is not False:
            member = f'/[\\w.$-]+/ ":" {self._rule(others)}'
            later = rules.define(f'("," {member})*')
            first = rules.define(f"({member} {later})?")
        for name in sorted(listed, key=str.lower, reverse=True):
            member = f"{rules.literal(f'{name}:')} {self._rule(listed[name])}"
            if name in required(schema):
                first = rules.define(f"{member} {later}")
                later = rules.define(f'"," {member} {later}')
            else:
                first = rules.define(f"{member} {later} | {first}")
                later = rules.define(f'("," {member})? {later}')
        return first


def _written(value: object) -> str:
    if isinstance(value, str):
        return GEMMA_QUOTE + value + GEMMA_QUOTE
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(item)}" for key, item in value.items()) + "}"
    return f"[{','.join(map(_written, value))}]" if isinstance(value, list) else json.dumps(value)
