"""A conversation in a file, as /save writes it and /load reads it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from leadout.atomic import atomic_write
from leadout.cli.flags.framing import said_by
from leadout.errors import LeadoutError
from leadout.files.text_files import display_name, read_text

FORMAT, VERSION = "leadout-chat", 1
MAX_BYTES = 64 * 2**20


@dataclass(frozen=True)
class SavedChat:
    model: str
    settings: Mapping[str, Any]  # those that are not at their default
    system: str | None
    history: Sequence[dict[str, str]]  # a user's message and its answer for each turn


def save_chat(path: Path, chat: SavedChat) -> None:
    system = [] if chat.system is None else [said_by("system", chat.system)]
    document = {
        "format": FORMAT,
        "version": VERSION,
        "model": chat.model,
        "settings": chat.settings,
        "messages": [*system, *chat.history],
    }
    text = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
    with atomic_write(path, private=True) as file:
        file.write(text.encode(errors="backslashreplace"))  # which is JSON's escape too


def load_chat(path: Path) -> SavedChat:
    text = read_text(path, limit=MAX_BYTES)
    try:
        return _parse(text)
    except LeadoutError as error:
        raise LeadoutError(f"{display_name(path)} {error}") from None


def _parse(text: str) -> SavedChat:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LeadoutError(
            f"is not valid JSON ({error}); mend it, or load a file that /save wrote"
        ) from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise LeadoutError("is not a saved conversation; load a file that /save wrote")
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise LeadoutError(f"has the newer format {version}; upgrade leadout")
    if version != VERSION:
        raise _damaged(f'its "version" must be {VERSION}')
    for name, kind, words in (
        ("model", str, "text"),
        ("settings", dict, "an object"),
        ("messages", list, "a list"),
    ):
        if not isinstance(document.get(name), kind):
            raise _damaged(f'its "{name}" must be {words}')
    system, history = _conversation(document["messages"])
    return SavedChat(document["model"], document["settings"], system, history)


def _conversation(messages: list[Any]) -> tuple[str | None, list[dict[str, str]]]:
    system, history = None, list[dict[str, str]]()
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not isinstance(message.get("content"), str):
            raise _damaged(f'message {number} needs a "content" that is text')
        role = "assistant" if len(history) % 2 else "user"
        if number == 1 and message.get("role") == "system":
            system = message["content"]
        elif message.get("role") == role:
            history.append(said_by(role, message["content"]))
        else:
            raise _damaged(f'message {number} must have the role "{role}"')
    if len(history) % 2:
        raise _damaged("its last message has no answer")
    return system, history


def _damaged(cause: str) -> LeadoutError:
    return LeadoutError(f"is damaged: {cause}; mend it in an editor")
