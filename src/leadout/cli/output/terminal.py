"""Prints untrusted text safely, whether it comes from a model, a file or an argument."""

import io
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.style import Style
from rich.text import Text

from leadout.errors import LeadoutError


class _Notes(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # rich would exit, though stdout may still have a reader


# Strings are never markup here. Pass a rich Text for style.
console = _Notes(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

# Control characters other than tab and newline, bidi overrides, and undecodable bytes.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with whatever could drive a terminal spelled out, as in \\x1b."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def write(text: str, style: str = "") -> None:
    """Put text on stdout at once: verbatim in a pipe or a file, and harmless on a terminal."""
    if sys.stdout.isatty():
        text = printable(text)
        if style and Console().color_system:
            styled = Style.parse(style)
            text = (styled.without_color if Console().no_color else styled).render(text)
    sys.stdout.write(text)
    sys.stdout.flush()


def note(message: str, style: str = "dim") -> None:
    """One line on stderr. A failure to write it is ignored, so that the answer goes on."""
    if sys.stderr is not None:
        with suppress(OSError):
            console.print(Text(printable(re.sub(r"\s*\n\s*", " ", message)), style))


def complain(message: str) -> None:
    note(f"leadout: {message}", "red")


def tolerate_any_text() -> None:
    """A terminal escapes what its encoding lacks. A pipe or a file gets UTF-8 in any locale."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "dim")


@contextmanager
def notes_on_stderr() -> Iterator[None]:
    """Show what the library logs."""
    log, handler = logging.getLogger("leadout"), _NoteHandler()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def typed_text(text: str, what: str) -> str:
    """An argument as text. Python hands over the bytes that it cannot decode as surrogates."""
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise LeadoutError(f"{what} is not valid UTF-8; convert it, as with iconv") from None
