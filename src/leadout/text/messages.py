"""Checks on chat messages."""

from collections.abc import Mapping
from typing import Any

from leadout.errors import LeadoutError


def checked_messages(messages: object) -> list[dict[str, Any]]:
    """Copy the messages, with text parts joined, since most templates take only strings."""
    if not isinstance(messages, list | tuple) or not messages:
        raise LeadoutError(
            'messages must be a non-empty list, such as [{"role": "user", "content": "Hello"}]'
        )
    return [_checked(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _checked(message: object, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise LeadoutError(f"{where} must be an object with a role and content")
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise LeadoutError(f'{where} needs a role, such as "system", "user" or "assistant"')
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        return dict(message)
    if isinstance(content, list | tuple):
        content = "".join(_text(part, f"{where}.content[{n}]") for n, part in enumerate(content))
    if not isinstance(content, str):
        raise LeadoutError(f"{where} needs content: a string or a list of text parts")
    return {**message, "content": content}


def _text(part: object, where: str) -> str:
    text = part.get("text") if isinstance(part, Mapping) and part.get("type") == "text" else None
    if not isinstance(text, str):
        raise LeadoutError(
            f"{where} is not text, and leadout reads text only; remove any image or audio part, "
            'and give text as {"type": "text", "text": "..."}'
        )
    return text
