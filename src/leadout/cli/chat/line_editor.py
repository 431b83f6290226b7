"""The chat's input line on a terminal: editing, history and pasting."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_state_path
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from leadout.cli.output.terminal import note

FENCE = '"""'
HISTORY_FILE = "chat-history-v1"  # prompt_toolkit's format has no version of its own


class LineEditor:
    """Reads messages. It draws on stderr, so that stdout holds only answers."""

    def __init__(self, commands: Iterable[str]) -> None:
        self._output = create_output(sys.stderr)
        keys = KeyBindings()
        keys.add("enter")(_enter)
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._session = PromptSession[str](
            "> ",
            multiline=True,
            prompt_continuation=". ",
            key_bindings=keys,
            history=_history(),
            completer=WordCompleter([*commands], sentence=True),
            complete_style=CompleteStyle.READLINE_LIKE,
            enable_suspend=True,
            output=self._output,
        )

    def message(self) -> str:
        """Raises EOFError for Ctrl-D and KeyboardInterrupt for Ctrl-C."""
        return self._session.prompt()

    def reply(self, question: str) -> str:
        """An answer to a question, which stays out of the history."""
        return PromptSession[str](question, output=self._output).prompt()


def _enter(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    first, *others = buffer.text.split("\n")
    is_fenced = first == FENCE and others[-1:] != [FENCE]
    # Without bracketed paste, a paste shows as more input already queued behind this Enter.
    waiting = (press.key for press in event.key_processor.input_queue)
    is_pasted = not first.startswith("/") and any(not isinstance(key, Keys) for key in waiting)
    if is_fenced or is_pasted:
        buffer.insert_text("\n")
    else:
        buffer.validate_and_handle()


class _ForgivingHistory(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # a full disk is no reason to lose the message
            super().store_string(string)


def _history() -> History:
    chosen = os.environ.get("LEADOUT_HISTORY")
    if chosen == "off":
        return InMemoryHistory()
    path = Path(chosen) if chosen else user_state_path("leadout") / HISTORY_FILE
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))  # messages are private
    except OSError as error:
        note(
            f"no history is kept, as {path} cannot be used ({error.strerror}); set LEADOUT_HISTORY"
        )
        return InMemoryHistory()
    return _ForgivingHistory(path)
