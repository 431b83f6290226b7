"""Reads --json-schema, --regex and --grammar, each of which takes a file or the text itself."""

import os
import re
from pathlib import Path

from cyclopts import Parameter

from leadout.cli.output.terminal import note, typed_text
from leadout.constraints.syntax import MAX_CHARS, as_lark
from leadout.errors import LeadoutError
from leadout.files.text_files import display_name, read_text, unfenced

_RULE = re.compile(r"\bstart\s*:|::=")
_FILE_NAME = re.compile(r"[\w./~-]+\.(txt|re|regexp?)")


def file_or_text(name: str, what: str) -> Parameter:
    return Parameter(
        help=f"Write {what}. Give a file, or the text itself.",
        converter=lambda _, tokens: _text(name, tokens[0].value),
        allow_leading_hyphen=name == "regex",
    )


def _text(name: str, argument: str) -> str:
    """The constraint's text, validated as far as is possible before the model is loaded."""
    flag = f"--{name.replace('_', '-')}"
    if not _names_file(name, argument):
        as_lark(name, text := typed_text(argument, flag))
        return text
    path = Path(argument)
    try:
        text = _without_blank_ends(unfenced(read_text(path, limit=4 * MAX_CHARS)))
        if not text:
            raise LeadoutError(f"{display_name(path)} is empty; name another file")
    except LeadoutError as error:
        raise LeadoutError(f"{flag}: {error}") from None
    try:
        as_lark(name, text)
    except LeadoutError as error:
        raise LeadoutError(f"{display_name(path)}: {error}") from None
    # A file's name is a valid regex too, so say which reading was taken.
    if name == "regex":
        note(f"the regex is read from {display_name(path)}")
    return text


def _without_blank_ends(text: str) -> str:
    """Blank lines would become part of a regex. Spaces on the regex's own line are kept."""
    lines = text.split("\n")
    filled = [number for number, line in enumerate(lines) if line.strip()]
    return "\n".join(lines[filled[0] : filled[-1] + 1]) if filled else ""


def _names_file(name: str, argument: str) -> bool:
    # Unlike Path.exists, os.path.exists does not raise for a text that is too long to be a name.
    if os.path.exists(argument) and not os.path.isdir(argument):  # noqa: PTH110, PTH112
        return True
    if name == "regex":
        return bool(_FILE_NAME.fullmatch(argument))
    if name == "grammar":
        return not (_RULE.search(argument) or "\n" in argument)
    return not argument.lstrip().startswith(("{", "[", "'{"))
