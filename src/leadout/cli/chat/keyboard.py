"""What a chat reads: messages from a terminal or a pipe, a yes or no, and Ctrl-C."""

import io
import signal
import sys
import termios
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from leadout.cli.chat.line_editor import FENCE, LineEditor
from leadout.cli.flags.options import MAX_TEXT_BYTES
from leadout.cli.output.terminal import console, note, printable
from leadout.errors import LeadoutError


@dataclass(frozen=True)
class Entry:
    text: str
    fenced: bool = False  # fenced text is a message, even if it starts with a slash


class Keyboard:
    def __init__(self, commands: Iterable[str]) -> None:
        if sys.stdin is None:
            raise LeadoutError("standard input is closed; chat in a terminal or through a pipe")
        self.interactive = sys.stdin.isatty()
        if isinstance(sys.stdin, io.TextIOWrapper):
            encoding = None if self.interactive else "utf-8-sig"
            sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape")
        can_draw = self.interactive and sys.stderr is not None and sys.stderr.isatty()
        self._editor = LineEditor(commands) if can_draw else None

    def entries(self) -> Iterator[Entry]:
        """Yields an entry for each non-blank line or paste, and for each fenced block of lines."""
        while True:
            try:
                entry = _unfenced(self._editor.message()) if self._editor else self._read_entry()
            except EOFError:
                return
            except KeyboardInterrupt:
                if not self.interactive:
                    raise
                note("Ctrl-D or /exit ends the chat")
                continue
            if entry.text.strip():
                yield entry

    def agrees(self, question: str, default: bool = True) -> bool:
        ask = self._editor.reply if self._editor else self._read_line
        question = f"{printable(question)} [{'Y/n' if default else 'y/N'}] "
        try:
            while (word := ask(question).strip().lower()) not in ("", "y", "yes", "n", "no"):
                pass
        except EOFError:
            return False
        return word.startswith("y") if word else default

    @contextmanager
    def without_echo(self) -> Iterator[None]:
        """Keys that are typed during an answer wait for the next prompt, and do not garble it."""
        if self._editor is None:
            yield
            return
        before = termios.tcgetattr(sys.stdin)
        quiet = [*before]
        quiet[3] &= ~termios.ECHO  # the local modes
        termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
        try:
            yield
        finally:
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)

    def _read_entry(self) -> Entry:
        if (line := self._read_line("> ")) != FENCE:
            return Entry(line)
        lines = []
        with suppress(EOFError):
            while (line := self._read_line(". ")) != FENCE:
                lines.append(line)
        return Entry("\n".join(lines), fenced=True)

    def _read_line(self, prompt: str) -> str:
        if self.interactive:
            console.print(prompt, end="")
        if not (line := sys.stdin.readline(MAX_TEXT_BYTES + 1)):
            raise EOFError
        if len(line) > MAX_TEXT_BYTES:
            raise LeadoutError(f"a line is over {MAX_TEXT_BYTES:,} characters; shorten it")
        if "\0" in line:
            raise LeadoutError("the input holds NUL bytes; send it as UTF-8 text")
        return line.rstrip("\r\n")


def _unfenced(text: str) -> Entry:
    lines = text.rstrip("\n").split("\n")
    if len(lines) > 1 and lines[0] == lines[-1] == FENCE:
        return Entry("\n".join(lines[1:-1]), fenced=True)
    return Entry("\n".join(lines))


@contextmanager
def deferred_interrupt() -> Iterator[Callable[[], None]]:
    """Defer Ctrl-C until the yielded function is called. A second Ctrl-C acts at once.

    Stopping between two steps leaves the cache valid for the next turn.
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
