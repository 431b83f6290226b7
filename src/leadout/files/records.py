"""Converts one record of a prompt file, in any format, to a Prompt or a BadRow."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from leadout.errors import LeadoutError

_PROMPT_FIELDS = ("prompt", "messages", "turns")
_ID_FIELDS = ("id", "question_id", "task_id")

# Names and values as pairs, since a dict would hide a name that occurs twice.
Fields = list[tuple[str, Any]]


@dataclass(frozen=True, slots=True)
class Prompt:
    """A prompt. Exactly one of `text` and `messages` is set."""

    line: int  # where it starts, from 1; in a JSON list, the item's number
    id: str | int | None = None
    category: str | None = None
    text: str | None = None  # the first turn
    messages: tuple[dict[str, Any], ...] | None = None
    turns: tuple[str, ...] = ()  # everything that the user says
    others: tuple[tuple[str, Any], ...] = ()  # the other fields that are filled, by `field_key`


@dataclass(frozen=True, slots=True)
class BadRow:
    """A row that holds no usable prompt, and why."""

    line: int
    error: str
    id: str | int | None = None
    category: str | None = None


def field_key(name: str) -> str:
    """Normalize a field's case and separators: " Task ID" becomes "task_id"."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def prompt_keys(column: str | None) -> tuple[str, ...]:
    """The keys of the fields that may hold the prompt."""
    return _PROMPT_FIELDS if column is None else (field_key(column),)


def known_keys(column: str | None) -> tuple[str, ...]:
    """The keys of the fields that hold the prompt or name the row."""
    return (*prompt_keys(column), *_ID_FIELDS, "category")


def missing_field(names: Iterable[str], column: str | None) -> str:
    """The message for a record or a header that has `names` and no prompt."""
    wanted = "prompt, messages or turns" if column is None else repr(column)
    found = ", ".join(repr(name[:40]) for name in list(names)[:12]) or "nothing"
    return f"no field named {wanted} (found {found}): name the prompt's field with --column"


def parse_record(line: int, fields: Fields, column: str | None) -> Prompt | BadRow:
    try:
        return _prompt(line, fields, column)
    except LeadoutError as error:
        return bad_row(line, str(error), fields)


def bad_row(line: int, error: str, fields: Fields) -> BadRow:
    """A BadRow with the record's id and category, so that its error can be matched with the
    input."""
    record = {field_key(name): value for name, value in fields if not _is_blank(value)}
    try:
        return BadRow(line, error, _identifier(record), _label(record.get("category")))
    except LeadoutError:
        return BadRow(line, error)


def _prompt(line: int, fields: Fields, column: str | None) -> Prompt:
    record, others, known = dict[str, Any](), Fields(), known_keys(column)
    for name, value in fields:
        if (key := field_key(name)) in known:
            if key in record:
                raise LeadoutError(f"the field {key!r} occurs twice: rename one")
            record[key] = None if _is_blank(value) else value
        elif key and value != "" and (isinstance(value, str) or not _is_blank(value)):
            others.append((key, value))
    if not any(key in record for key in prompt_keys(column)):
        raise LeadoutError(missing_field((name for name, _ in fields), column))
    filled = [key for key in prompt_keys(column) if record.get(key) is not None]
    if not filled:
        raise LeadoutError("the prompt is empty: fill it in or delete the row")
    if len(filled) > 1:
        raise LeadoutError(f"both {filled[0]} and {filled[1]} are given: choose one with --column")
    turns, messages = _conversation(filled[0], record[filled[0]])
    return Prompt(
        line=line,
        id=_identifier(record),
        category=_label(record.get("category")),
        text=turns[0] if messages is None else None,
        messages=messages,
        turns=turns,
        others=tuple(others),
    )


def _identifier(record: dict[str, Any]) -> str | int | None:
    identifier = next((record[key] for key in _ID_FIELDS if record.get(key) is not None), None)
    if isinstance(identifier, float) and identifier.is_integer():  # as pandas writes ids with gaps
        identifier = int(identifier)
    return identifier if type(identifier) is int else _label(identifier)


def _conversation(
    key: str, value: Any
) -> tuple[tuple[str, ...], tuple[dict[str, Any], ...] | None]:
    """The user's turns, and the messages if that is what `value` holds."""
    if isinstance(value, str) and (
        key == "messages" or (key == "turns" and value.lstrip()[0] == "[")
    ):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise LeadoutError(f"{key} is not a JSON list: write it as one") from None
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list) or not items:
        raise LeadoutError(f"{key!r} must be text in quotes, a list of turns or a list of messages")
    _check_unicode(json.dumps(items, ensure_ascii=False))
    if all(isinstance(item, str) for item in items):
        if any(_is_blank(item) for item in items):
            raise LeadoutError("a turn is empty: fill it in or delete it")
        return tuple(items), None
    for number, message in enumerate(items, 1):
        if _has_media(message):
            raise LeadoutError(
                f"message {number} holds an image or other media, and leadout reads only text: "
                "remove that part"
            )
        if not _is_message(message):
            raise LeadoutError(f'message {number} needs a "role" and a "content", both text')
    turns = tuple(message["content"] for message in items if message["role"] == "user")
    if not turns:
        raise LeadoutError('no message has the role "user": add one')
    return turns, tuple(dict(message) for message in items)


def _has_media(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    parts = item["content"] if isinstance(item.get("content"), list) else []
    kinds = (part.get("type", "text") for part in parts if isinstance(part, dict))
    return bool(item.get("images")) or any(kind != "text" for kind in kinds)  # ollama's, OpenAI's


def _is_message(item: Any) -> bool:
    if not isinstance(item, dict) or not isinstance(item.get("role"), str):
        return False
    calls_a_tool = item["role"] == "assistant" and "tool_calls" in item
    return isinstance(item.get("content"), str) or (calls_a_tool and item.get("content") is None)


def _is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)  # how pandas writes a missing value
    return not value.strip() if isinstance(value, str) else value in (None, [])


def _label(value: Any) -> str | None:
    if value is None:
        return None
    return _check_unicode(value.strip() if isinstance(value, str) else json.dumps(value))


def _check_unicode(text: str) -> str:
    if re.search(r"[\ud800-\udfff]", text):
        raise LeadoutError(r"the text holds half of a \uD800-\uDFFF pair: fix or delete it")
    return text
