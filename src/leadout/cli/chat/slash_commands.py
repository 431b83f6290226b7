"""The commands of a chat, such as /retry."""

import difflib
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from leadout.cli.chat.conversation import Conversation
from leadout.cli.chat.keyboard import Entry, Keyboard
from leadout.cli.chat.line_editor import FENCE
from leadout.cli.chat.saved import SavedChat, load_chat, save_chat
from leadout.cli.chat.settings import SETTABLE, changed_values, describe, with_values
from leadout.cli.output.terminal import note
from leadout.errors import LeadoutError

# Each command's argument and description, for /help.
COMMANDS = {
    "/help": ("", "list these commands"),
    "/retry": ("", "answer the last message again"),
    "/undo": ("", "forget the last message and its answer"),
    "/clear": ("", "forget the conversation"),
    "/system": ("[TEXT]", "show or set the system message; /system none removes it"),
    "/set": ("[NAME VALUE]", "show or change a setting, as in /set temperature 0.7"),
    "/save": ("FILE", "save the conversation"),
    "/load": ("FILE", "go on with a saved conversation"),
    "/exit": ("", "end the chat, as Ctrl-D does"),
}
_ALIASES = {"/?": "/help", "/quit": "/exit", "/bye": "/exit"}
_FOR_THE_MODEL = ("/think", "/no_think")  # switches that Qwen3 and SmolLM3 read in a message
_KEYS = (
    "Enter sends, Alt-Enter starts a new line, and pasted lines are one message.",
    "Up and Ctrl-R find earlier messages. Ctrl-C cancels an answer.",
    "To send a message that starts with a slash, put a space before it.",
)


def parse_command(entry: Entry, interactive: bool) -> tuple[str, str] | None:
    """The command's name and argument, or None for a message."""
    text = entry.text.strip() if entry.text.strip() in ("/clear", "/exit") else entry.text
    found = re.fullmatch(r"(/[\w?-]*)(?:\s+(.*?))?\s*", text, re.DOTALL)
    if entry.fenced or found is None or found[1] in _FOR_THE_MODEL:
        return None
    name, argument = _ALIASES.get(found[1].lower(), found[1].lower()), found[2] or ""
    if "\n" in argument and name != "/system":
        return None  # pasted text
    if name in COMMANDS:
        if argument and not COMMANDS[name][0]:
            raise LeadoutError(f"{name} takes nothing after it, so nothing was done; see /help")
        return name, argument
    close = difflib.get_close_matches(name, COMMANDS, n=1, cutoff=0.7)
    if argument and not close and not interactive:
        return None  # a script's message, such as "/tmp is full, why?"
    advice = f"did you mean {close[0]}?" if close else "/help lists them."
    raise LeadoutError(
        f"there is no command {found[1][:40]}; {advice} To send it, put a space before it"
    )


class Commands:
    """`flagged` names the settings that the command line gave, which /load leaves alone."""

    def __init__(
        self, conversation: Conversation, keyboard: Keyboard, model: str, flagged: Collection[str]
    ) -> None:
        self._conversation, self._keyboard = conversation, keyboard
        self._model, self._flagged = model, flagged
        self._file: Path | None = None  # where this conversation was last saved or loaded
        self._stored = conversation.history

    def run(self, name: str, argument: str) -> None:
        with_argument = {
            "/system": self._system,
            "/set": self._set,
            "/save": self._save,
            "/load": self._load,
        }
        bare = {"/help": _help, "/retry": self._retry, "/undo": self._undo, "/clear": self._clear}
        if name in bare:
            bare[name]()
        else:
            with_argument[name](argument)

    def _retry(self) -> None:
        conversation, settings = self._conversation, self._conversation.settings
        if conversation.unanswered is not None:
            conversation.say(conversation.unanswered)
            return
        if not conversation.history:
            raise LeadoutError("there is no message to answer again; write one first")
        if settings.temperature == 0:
            note("greedy decoding repeats itself; /set temperature 0.7 gives other answers")
        elif settings.seed is not None:  # the same seed would give the same answer
            conversation.settings = with_values(settings, {"seed": (settings.seed + 1) % 2**64})
        conversation.answer_again()

    def _undo(self) -> None:
        history = self._conversation.history
        if not history:
            raise LeadoutError("there is no turn to undo")
        self._conversation.restart(history[:-2])
        note(f"forgot {_excerpt(history[-2]['content'])} and its answer")

    def _clear(self) -> None:
        self._conversation.restart([])
        self._file = None
        note("the conversation is forgotten")

    def _system(self, text: str) -> None:
        if text:
            self._conversation.system = None if text.lower() == "none" else _unquoted(text)
        system = self._conversation.system
        note("there is no system message" if system is None else f"system: {system}")

    def _set(self, argument: str) -> None:
        conversation = self._conversation
        words = argument.replace("=", " ").removeprefix("parameter ").split()  # ollama's word
        if len(words) == 2:
            name = words[0].lower().strip("-").replace("-", "_")
            conversation.settings = with_values(conversation.settings, {name: _number(words[1])})
            if conversation.settings.temperature == 0 and name in (
                "top_k",
                "top_p",
                "min_p",
                "seed",
            ):
                note(f"{name} acts only once the temperature is above 0")
        elif words:
            raise LeadoutError("/set takes a name and a value, as in /set temperature 0.7")
        note(f"sampling: {describe(conversation.settings)}")
        if not words:
            note(f"/set takes {', '.join(SETTABLE)}, and a number or default")

    def _save(self, argument: str) -> None:
        conversation, path = self._conversation, self._path("/save", argument)
        if path != self._file and os.path.isfile(path):  # noqa: PTH113 - it never raises
            self._require_consent_to_replace(path)
        values = changed_values(conversation.settings)
        save_chat(path, SavedChat(self._model, values, conversation.system, conversation.history))
        self._file, self._stored = path, conversation.history
        note(f"saved {_turns(len(conversation.history) // 2)} to {path}")

    def _require_consent_to_replace(self, path: Path) -> None:
        if self._keyboard.interactive:
            if self._keyboard.agrees(f"{path} exists. Replace it?", default=False):
                return
        else:  # a script may replace a conversation, but no other file
            with suppress(LeadoutError):
                load_chat(path)
                return
        raise LeadoutError(f"{path} exists and is left as it is; /save under another name")

    def _load(self, argument: str) -> None:
        conversation, path = self._conversation, self._path("/load", argument)
        saved = load_chat(path)
        values = dict.fromkeys(SETTABLE) | {**saved.settings}
        try:
            unflagged = {name: values[name] for name in values if name not in self._flagged}
            settings = with_values(conversation.settings, unflagged)
        except LeadoutError as error:
            raise LeadoutError(f"{path}: {error}") from None
        would_lose = self._keyboard.interactive and conversation.history not in ([], self._stored)
        if would_lose and not self._keyboard.agrees("This conversation is not saved. Replace it?"):
            return
        conversation.system, conversation.settings = saved.system, settings
        conversation.restart([*saved.history])
        self._file, self._stored = path, conversation.history
        note(f"loaded {_turns(len(saved.history) // 2)} from {path}")
        if saved.model != self._model:
            note(f"it was held with {saved.model}, and goes on with {self._model}", "yellow")
        note(f"sampling: {describe(settings)}")
        self._system("")
        for message in saved.history[-2:]:
            note(f"{message['role']}: {_excerpt(message['content'], 200)}")

    def _path(self, command: str, argument: str) -> Path:
        if argument in ("", "-") and (self._file is None or argument):
            raise LeadoutError(f"{command} needs a file, as in {command} chat.json")
        if self._file and not argument:
            return self._file
        if "\0" in argument:
            raise LeadoutError("a file's name cannot hold a NUL character; choose another")
        return Path(os.path.expanduser(_unquoted(argument)))  # noqa: PTH111 - it never raises


def _help() -> None:
    for name, (argument, purpose) in COMMANDS.items():
        note(f"{name + ' ' + argument:19}{purpose}", "none")
    for line in _KEYS:
        note(line)


def _number(text: str) -> int | float | str | None:
    """Text that is no number is passed on, for the setting's own check to refuse."""
    if text.lower() in ("default", "none"):
        return None
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def _unquoted(text: str) -> str:
    for quote in (FENCE, '"', "'"):
        inside = text.removeprefix(quote).removesuffix(quote)
        if len(inside) == len(text) - 2 * len(quote) and inside and quote not in inside:
            return inside.strip("\n")
    return text


def _excerpt(text: str, length: int = 60) -> str:
    return repr(text[:length] + "…" * (len(text) > length))


def _turns(count: int) -> str:
    return f"{count} turn{'s' * (count != 1)}"
