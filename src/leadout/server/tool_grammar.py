"""Grammars that hold a model to well-formed calls."""

import json
from collections.abc import Mapping
from typing import Any

from leadout.constraints.syntax import LAYOUT, literal
from leadout.server.refusals import Refusal
from leadout.server.schema import Function
from leadout.server.tools import CALL_CLOSE, CALL_OPEN, Form, Offer
from leadout.settings import Settings
from leadout.text import Tokenizer


def tool_grammar(offer: Offer, settings: Settings, tokenizer: Tokenizer) -> str | None:
    """None where the model is free to write what it likes."""
    schema = settings.json_schema
    opening, closing = literal(tokenizer, CALL_OPEN), literal(tokenizer, CALL_CLOSE)
    for name in ("regex", "grammar"):
        if getattr(settings, name) is not None:
            raise Refusal(f"{name} cannot be combined with tools; leave out one of them", name)
    if offer.required:
        start = "opening calls"
    elif schema is not None:
        if offer.form is Form.LLAMA3:
            raise Refusal(
                "this model's calls cannot be told from an answer in JSON; "
                "leave out response_format, or set tool_choice to none or required",
                "response_format",
            )
        start = f"opening calls | answer\nanswer: {_json(_parsed(schema), strict=True)}"
    elif not any(function.strict for function in offer.functions):
        return None
    elif offer.form is Form.LLAMA3:
        start = r"calls | WORDS" + "\n" + r"WORDS: /\s*[^\s{](?s:.*)/"
    elif not opening.startswith('"'):  # a token of its own, which no regex matches
        start = "TEXT | TEXT opening calls\nTEXT: /(?s:.*)/"
    else:
        start = f"TEXT | preamble calls\nTEXT: /(?s:.*)/\npreamble[lazy]: TEXT {opening}"
    return "\n".join([f"start: {start}", *_calls(offer, opening, closing)])


def _calls(offer: Offer, opening: str, closing: str) -> list[str]:
    """Rules for `opening`, the first marker, and `calls`, all that follows it."""
    key = "arguments"
    if offer.form is Form.SMOLLM2:
        again = '(", " call)*' if offer.parallel else ""
        rules = [f"opening: {opening}", f'calls: "[" call {again} "]" {closing}']
    elif offer.form is Form.QWEN:
        one = f'"\\n" call "\\n" {closing}'
        again = f'("\\n" opening {one})*' if offer.parallel else ""
        rules = [f"opening: {opening}", f"calls: {one} {again}"]
    else:
        key, rules = "parameters", ['opening: ""', "calls: call"]
    rules.append("call: " + " | ".join(f"call_{n}" for n in range(len(offer.functions))))
    for n, function in enumerate(offer.functions):
        head = json.dumps(f'{{"name": "{function.name}", "{key}": ')
        rules.append(f'call_{n}: {head} arguments_{n} "}}"')
        rules.append(f"arguments_{n}: {_arguments(function)}")
    return rules


def _arguments(function: Function) -> str:
    # An argument that the tool does not list is never what its caller wants.
    schema = function.parameters or {"properties": {}}
    closed = {"additionalProperties": False} if "properties" in schema else {}
    return _json(closed | schema | {"type": "object"}, function.strict)


def _json(schema: Mapping[str, Any], strict: bool) -> str:
    """Unless `strict`, a keyword that no grammar can enforce is passed over."""
    options = {**LAYOUT, "lenient": not strict}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def _parsed(schema: Mapping[str, Any] | str) -> Mapping[str, Any]:
    return dict(json.loads(schema)) if isinstance(schema, str) else schema
