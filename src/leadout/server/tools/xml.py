"""The form of Qwen3.5 and Qwen3-Coder: a tag for the function, and one for each parameter.

A string stands in its tag as it is, so only the tool's schema tells "12" from 12.
"""

import re

from leadout.server.requests import Function, Offer
from leadout.server.strict_json import strict_json
from leadout.server.tools.form import ToolForm
from leadout.server.tools.parameters import (
    Parameters,
    constants,
    members,
    properties,
    required,
    types,
)
from leadout.server.tools.reader import AnswerReader
from leadout.server.tools.rules import ANY_TEXT, Rules, string_terminal
from leadout.server.tools.scanner import Malformed, Waiting
from leadout.server.tools.values import PYTHON_WORDS, copy_value, dumps, escaping

VALUE_ENDS = ("\n</parameter>", "</parameter>")
NULLS = ("null", "None")
VALUE_END = "\n</parameter>\n"  # as the template writes it

_NAME = re.compile(r"[^<>\n]*")


class Xml(ToolForm):
    name, opening, closing = "Qwen3.5", "<tool_call>", "</tool_call>"

    def read_calls(self, reader: AnswerReader) -> Waiting[None]:
        scanner, count = reader.scanner, 0
        reader.begin_call()
        yield from scanner.expect("<function=")
        parameters = Parameters(reader.name((yield from scanner.run(_NAME))))
        listed = [properties(variant) for variant in parameters.variants(parameters.root)]
        yield from scanner.expect(">")
        reader.in_arguments = True
        reader.arguments("{")
        while (yield from scanner.expect("<parameter=", "</function>")) == "<parameter=":
            name = yield from scanner.run(_NAME)
            yield from scanner.expect(">")
            yield from scanner.accept("\n")
            reader.arguments(f"{', ' if count else ''}{dumps(name)}: ")
            schemas = [each[name] for each in listed if name in each] or [{}]
            variants = (variant for schema in schemas for variant in parameters.variants(schema))
            yield from _read_value(reader, {kind for v in variants for kind in types(v)})
            count += 1
        reader.arguments("}")
        reader.in_arguments = False
        yield from scanner.expect_or_end(self.closing)

    def grammar(self, rules: Rules, offer: Offer) -> str:
        call = rules.either(_function_rule(rules, function) for function in offer.functions)
        one = f"{call} {rules.literal(self.closing)}"
        return f'{one} ("\\n" {rules.literal(self.opening)} {one})*' if offer.parallel else one


def _read_value(reader: AnswerReader, kinds: set[str]) -> Waiting[None]:
    scanner = reader.scanner
    if "string" not in kinds and (yield from scanner.peek("{", "[")):
        yield from copy_value(scanner, reader.arguments)
        yield from scanner.expect("</parameter>")
    elif "null" in kinds and (yield from scanner.accept(*(w + VALUE_ENDS[0] for w in NULLS))):
        reader.arguments("null")
    elif kinds <= {"string", "null"}:
        reader.arguments('"')
        if not (yield from scanner.until(VALUE_ENDS, escaping(reader.arguments))):
            raise Malformed
        reader.arguments('"')
    else:
        pieces: list[str] = []
        if not (yield from scanner.until(VALUE_ENDS, pieces.append)):
            raise Malformed
        reader.arguments(dumps(_typed("".join(pieces), kinds)))


def _typed(text: str, kinds: set[str]) -> object:
    """The value that `text` spells if the schema allows its type, and otherwise the text."""
    try:
        value = strict_json(PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    (kind,) = types({"const": value})
    allowed = kind in kinds or (type(value) is int and "integer" in kinds)
    return value if kind != "string" and (allowed or "string" not in kinds) else text


def _function_rule(rules: Rules, function: Function) -> str:
    parameters, lists = Parameters(function), []
    for variant in parameters.variants(parameters.root):
        tags = []
        for name, schema in members(variant).items():
            head, value = (
                rules.literal(f"<parameter={name}>\n"),
                _value_rule(rules, parameters, schema),
            )
            tags.append(f"{head} {value}" if name in required(variant) else f"({head} {value})?")
        if variant.get("additionalProperties", not tags) is not False:
            value = _value_rule(rules, parameters, variant.get("additionalProperties"))
            tags.append(f'("<parameter=" /[^<>\\n]+/ ">\\n" {value})*')
        lists.append(" ".join(tags) + ' "</function>\\n"')
    head = rules.literal(f"\n<function={function.name}>\n")
    return f"{head} {rules.either(lists)}"


def _value_rule(rules: Rules, parameters: Parameters, schema: object) -> str:
    options, end = [], rules.literal(VALUE_END)
    for variant in parameters.enforceable(schema):
        if values := constants(variant):
            texts = (value if isinstance(value, str) else dumps(value) for value in values)
            options += [rules.literal(text + VALUE_END) for text in texts]
            continue
        if "string" in (kinds := types(variant)):
            text = rules.text_through(VALUE_END, terminal := string_terminal(variant))
            if terminal == ANY_TEXT:  # this matches every other variant too
                return text
            options.append(text)
        if others := [kind for kind in kinds if kind != "string"]:
            options.append(f"{rules.json(parameters.standalone(variant | {'type': others}))} {end}")
    return rules.either(options)
