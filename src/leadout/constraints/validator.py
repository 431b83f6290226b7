"""The script that validates an answer in the sandbox."""

import json
from decimal import Decimal
from typing import Any

import regex
from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators
from referencing import Registry

# The formats that jsonschema checks without optional libraries, so every machine agrees.
FORMATS = ("date", "email", "idn-email", "ipv4", "ipv6", "regex", "uuid")
_SHAPE_KEYWORDS = ("type", "const", "enum", "required", "additionalProperties")


def answer(request: bytes) -> str | None:
    """What is wrong, worded to follow "the answer", or None."""
    try:
        schema, value = (json.loads(text, parse_float=_number) for text in json.loads(request))
        kind = validators.validator_for(schema, default=Draft202012Validator)
        checker = validators.extend(kind, {"pattern": _pattern})(
            schema,
            registry=Registry(),  # an empty one fetches nothing
            format_checker=FormatChecker(FORMATS),
        )
        error = next(checker.iter_errors(value), None)
    except Exception as failure:  # a malformed keyword can raise anything
        return f"cannot be checked against its schema ({_short(failure)}); correct the schema"
    if error is None:
        return None
    while error.validator == "anyOf" and error.context:  # name the cause in the closest branch
        error = min(error.context, key=lambda cause: cause.validator in _SHAPE_KEYWORDS)
    keywords = [error.validator or "false"]
    keywords += [k for k in error.absolute_schema_path if k in ("then", "else", "propertyNames")]
    return (
        f"breaks its schema's {' under '.join(keywords)} at {_short(error.json_path)} "
        f"({_short(error.message)}); say that rule in the prompt, or sample another answer"
    )


def _number(text: str) -> Decimal | int:
    """Exact, since in floats 0.07 is no multiple of 0.01. JSON Schema counts 1.0 as an integer."""
    number = Decimal(text)
    return int(number) if number == number.to_integral_value() else number


def _pattern(_: Any, pattern: str, value: Any, __: Any) -> list[ValidationError]:
    """Python's own `re` lacks the classes, such as \\p{L}, that schemas use."""
    if not isinstance(value, str):
        return []
    # In JSON Schema, \d and \w match only ASCII. But regex.ASCII would also restrict \p.
    flags = 0 if regex.search(r"\\[pP]", pattern) else regex.ASCII
    if regex.search(pattern, value, flags):
        return []
    return [ValidationError(f"{value!r} does not match {pattern!r}")]


def _short(what: object) -> str:
    text = "".join(c if c.isprintable() else " " for c in str(what))
    return text if len(text) <= 160 else f"{text[:80]} ... {text[-75:]}"
