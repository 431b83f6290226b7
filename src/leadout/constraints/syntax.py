"""Turns a JSON schema, a regex or a grammar into llguidance's form of Lark."""

import json
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from leadout.constraints.schemas import expressible
from leadout.errors import LeadoutError
from leadout.settings import Settings

MAX_CHARS = 2**20
MAX_DEPTH = 120  # llguidance's JSON parser gives up at 128
# The layout of json.dumps. Models know it well, and it allows no endless runs of whitespace.
LAYOUT = MappingProxyType(
    {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
)

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
# Comments, strings and regexes are matched only so that nothing is found inside them.
_LARK_PARTS = re.compile(
    r"""(?://|\#).* | "(?:\\.|[^"\\\n])*"? | <[^<>\s]+> | /(?:\\.|[^/\\\n])*/?
      | (?P<json>%json\s*(?=\{)) | \b(?P<option>stop|max_tokens|temperature)[ \t]*=""",
    re.VERBOSE,
)


def constraint_name(settings: Settings) -> str | None:
    """Which of the three is set, if any."""
    names = ("json_schema", "regex", "grammar")
    return next((name for name in names if getattr(settings, name) is not None), None)


def as_lark(name: str, value: Any) -> str:
    if isinstance(value, str):
        _check_text(name, value)
    if name == "json_schema":
        schema = _parsed(value) if isinstance(value, str) else value
        return f"start: %json {_schema_text(schema, lenient=True)}"
    if name == "regex":
        from llguidance import regex_to_lark

        return f"start: /{regex_to_lark(value, 'd')}/" if value else 'start: ""'
    return _checked_lark(_from_gbnf(value) if _GBNF_RULE.search(value) else value)


def literal(markers: Mapping[str, int], text: str) -> str:
    """Lark for a text with markers such as <tool_call>, each as its token if it is in `markers`."""
    tokens = {m: n for m, n in markers.items() if m and m in text}
    names = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
    pieces = filter(None, re.split(f"({names})", text) if tokens else [text])
    lark = (
        f"<[{tokens[p]}]>" if p in tokens else json.dumps(p, ensure_ascii=False) for p in pieces
    )
    return " ".join(lark) or '""'


def _check_text(name: str, text: str) -> None:
    if len(text) > MAX_CHARS:
        raise _too_long(name)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise LeadoutError(f"{name} holds a lone surrogate; pass valid Unicode text") from None


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LeadoutError(f"json_schema is not valid JSON ({error}); correct it") from None


def _schema_text(schema: Any, lenient: bool) -> str:
    """`lenient` drops what no grammar can express, and so needs a check of the finished answer."""
    schema = {} if schema is True else schema
    if not isinstance(schema, Mapping):
        raise LeadoutError('json_schema must be an object, such as {"type": "integer"}')
    # Unknown keywords are ignored, so a wrapper would allow any JSON at all.
    for wrapper in ("schema", "json_schema", "parameters"):
        if wrapper in schema and "type" not in schema and "properties" not in schema:
            raise LeadoutError(f'json_schema wraps a schema; pass the part under "{wrapper}"')
    _check_size(schema)
    if isinstance(options := schema.get("x-guidance", {}), Mapping):
        layout = {} if {*LAYOUT, "whitespace_pattern"} & options.keys() else LAYOUT
        options = {"lenient": lenient, **layout, **options}
        schema = {**expressible(schema, relax=bool(options["lenient"])), "x-guidance": options}
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, default=_as_dict)
    except (TypeError, ValueError) as error:
        raise LeadoutError(f"json_schema must be plain JSON data: {error}") from None
    _check_text("json_schema", text)
    return text


def _check_size(schema: object) -> None:
    """A schema whose objects share parts can expand to gigabytes of JSON."""
    level, size = [schema], 0
    for _ in range(MAX_DEPTH):
        below: list[object] = []
        for value in level:
            if isinstance(value, Mapping):
                below += [*value, *value.values()]
            elif isinstance(value, list | tuple):
                below += value
            size += 2 + (len(value) if isinstance(value, str) else 0)
            if size + len(below) > MAX_CHARS:
                raise _too_long("json_schema")
        level = below
    if level:
        raise LeadoutError(f"json_schema nests over {MAX_DEPTH} levels deep; flatten it with $ref")


def _too_long(name: str) -> LeadoutError:
    return LeadoutError(f"{name} is over the limit of {MAX_CHARS:,} characters; shorten it")


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def _from_gbnf(text: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        return gbnf_to_lark(text)
    except Exception as error:  # it raises nothing narrower
        raise LeadoutError(f"grammar is not valid GBNF ({one_line(error)}); correct it") from None


def _checked_lark(lark: str) -> str:
    """Gives each %json the same layout as json_schema. Its part of the answer cannot be validated
    afterwards, so it is refused unless the grammar enforces the whole schema."""
    pieces, copied, position = [], 0, 0
    while part := _LARK_PARTS.search(lark, position):
        position = part.end()
        if part["option"]:
            raise LeadoutError(
                f"grammar cannot take {part['option']}= on a rule; use lazy or suffix=, or the "
                f"{part['option']} setting of the whole answer"
            )
        if part["json"]:
            try:
                schema, position = json.JSONDecoder().raw_decode(lark, position)
            except (ValueError, RecursionError) as error:
                raise LeadoutError(f"grammar has a %json that is not JSON ({error})") from None
            # Keep the number of lines, so that later errors report the right one.
            lines = "\n" * lark.count("\n", part.end(), position)
            pieces += [lark[copied : part.end()], "{", lines, _schema_text(schema, False)[1:]]
            copied = position
    return "".join(pieces) + lark[copied:]


def one_line(problem: object) -> str:
    """llguidance's message without the lines that quote the source."""
    lines = (line for line in str(problem).splitlines() if not line.startswith((" ", "<")))
    text = " ".join("".join(c if c.isprintable() else " " for c in " ".join(lines)).split())
    return text if len(text) <= 240 else f"{text[:120]} ... {text[-115:]}"
