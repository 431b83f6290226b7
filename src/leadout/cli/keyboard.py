"""What a chat reads: messages from a terminal or a pipe, a yes or no, and Ctrl-C."""

import importlib
import io
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from leadout.cli.options import MAX_TEXT_BYTES
from leadout.cli.terminal import console
from leadout.errors import LeadoutError

FENCE = '"""'


class Keyboard:
    def __init__(self) -> None:
        if sys.stdin is None:
            raise LeadoutError("standard input is closed; chat in a terminal or through a pipe")
        self.interactive = sys.stdin.isatty()
        if isinstance(sys.stdin, io.TextIOWrapper):
            encoding = None if self.interactive else "utf-8-sig"
            sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape")
        if self.interactive:
            with suppress(ImportError):
                importlib.import_module("readline")  # gives input() editing and history

    def messages(self) -> Iterator[str]:
        """A message for each line that is not blank, or for the lines between two fences."""
        while True:
            try:
                if (message := self._line("> ")) == FENCE:
                    message = "\n".join(self._fenced())
            except KeyboardInterrupt:
                if not self.interactive:
                    raise
                console.print("\nCtrl-D or /exit ends the chat", style="dim")
                continue
            if message is None:
                return
            if message.strip():
                yield message

    def agrees(self, question: str) -> bool:
        while (reply := self._line(f"{question} [Y/n] ")) is not None:
            if (word := reply.strip().lower()) in ("", "y", "yes", "n", "no"):
                return not word.startswith("n")
        return False

    def _fenced(self) -> Iterator[str]:
        while (line := self._line(". ")) is not None and line != FENCE:
            yield line

    def _line(self, prompt: str) -> str | None:
        if not self.interactive:
            line = sys.stdin.readline(MAX_TEXT_BYTES + 1)
            if len(line) > MAX_TEXT_BYTES:
                raise LeadoutError(f"a line is over {MAX_TEXT_BYTES:,} characters; shorten it")
            if "\0" in line:
                raise LeadoutError("the input holds NUL bytes; send it as UTF-8 text")
            return line.rstrip("\r\n") if line else None
        if not sys.stdout.isatty():  # input() would put the prompt among the answers
            console.print(prompt, end="")
            prompt = ""
        try:
            return input(prompt)
        except EOFError:
            console.print()
            return None


@contextmanager
def deferred_interrupt() -> Iterator[Callable[[], None]]:
    """Hold Ctrl-C back until the given function is called. A second Ctrl-C acts at once.

    An answer that is stopped between two steps leaves its cache fit for the next.
    """
    pressed = False

    def check() -> None:
        if pressed:
            raise KeyboardInterrupt

    def press(*_: object) -> None:
        nonlocal pressed
        check()
        pressed = True

    before = signal.signal(signal.SIGINT, press)
    try:
        yield check
    finally:
        signal.signal(signal.SIGINT, before)
