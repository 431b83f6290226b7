"""Prompts from JSON Lines, or from one JSON document."""

import json
import re
from collections.abc import Iterator
from typing import Any

from leadout.errors import LeadoutError
from leadout.files.records import BadRow, Fields, Prompt, field_key, parse_record, prompt_keys


class _Object(dict[str, Any]):
    """A JSON object that remembers its repeated keys."""

    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        self.fields = fields


def looks_like_json(text: str) -> bool:
    """Whether it starts like JSON ("[INST] Hi" does not), or most early lines are objects."""
    if re.match(r"""\s*(\{\s*["']|\[\s*[\[{"'\]])""", text):
        return True
    lines = [line.strip() for line in text.split("\n", 20)[:20] if line.strip()]
    return sum(line.startswith('{"') for line in lines) >= len(lines) / 2


def json_rows(text: str, column: str | None) -> Iterator[Prompt | BadRow]:
    try:
        document = _parse(text, name_line=True)
    except LeadoutError:
        # A bracket at the start, or one on a line of its own, means that this is a single broken
        # document and not JSON Lines.
        if re.match(r"\s*(\[|\{\s*\n)", text) or re.search(r"(?m)^[\]}] *$", text):
            raise
        yield from _line_rows(text, column)
        return
    for number, item in enumerate(_items(document, column), 1):
        yield _row(number, item, column)


def _line_rows(text: str, column: str | None) -> Iterator[Prompt | BadRow]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield _row(number, _parse(line, name_line=False), column)
            except LeadoutError as error:
                yield BadRow(number, str(error))


def _parse(text: str, *, name_line: bool) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_Object)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, " if name_line else ""
        cause = error.msg.removesuffix(" at")
        raise LeadoutError(f"not valid JSON: {cause} at {place}column {error.colno}") from None
    except (ValueError, RecursionError):
        raise LeadoutError(
            "the JSON is nested too deeply or holds a number that is too long"
        ) from None


def _items(document: Any, column: str | None) -> list[Any]:
    """The records of a list, of a wrapper such as {"data": [...]}, or of a single record."""
    if isinstance(document, list):
        return document
    if isinstance(document, _Object) and not _has_prompt(document, column):
        lists = [
            value
            for name, value in document.fields
            if isinstance(value, list)
            and (field_key(name) == "prompts" or any(_has_prompt(item, column) for item in value))
        ]
        if len(lists) > 1:
            raise LeadoutError("it holds several lists of prompts: keep one in each file")
        if lists:
            return lists[0]
    return [document]


def _has_prompt(item: Any, column: str | None) -> bool:
    return isinstance(item, dict) and any(field_key(name) in prompt_keys(column) for name in item)


def _row(number: int, item: Any, column: str | None) -> Prompt | BadRow:
    if isinstance(item, _Object):
        return parse_record(number, item.fields, column)
    if isinstance(item, str):
        return parse_record(number, [("prompt", item)], column)
    return BadRow(number, 'a row must be a string or an object, such as {"prompt": "Hello"}')
