"""The one reader of prompt files. Content decides the format, since extensions are often wrong."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from leadout.errors import LeadoutError
from leadout.files.json_rows import json_rows, looks_like_json
from leadout.files.records import BadRow, Prompt
from leadout.files.table_rows import (
    Header,
    find_header,
    looks_like_table,
    missing_header,
    table_rows,
)
from leadout.files.text_files import display_name, read_text

MAX_BYTES = 64 * 2**20
MAX_ROWS = 1_000_000


@dataclass(frozen=True)
class PromptFile:
    rows: list[Prompt | BadRow]
    text: str
    header: Header | None  # if the file is a table


def read_prompts(path: Path, *, column: str | None = None) -> list[Prompt | BadRow]:
    """Every row of the file, in order. A file without one usable prompt raises."""
    return read_prompt_file(path, column=column).rows


def read_prompt_file(path: Path, *, column: str | None = None) -> PromptFile:
    name = display_name(path)
    text = _unfenced(read_text(path, limit=MAX_BYTES))
    try:
        found, header = _rows(text, path.suffix.lower(), column)
        rows = list(islice(found, MAX_ROWS + 1))
    except LeadoutError as error:
        raise LeadoutError(f"{name}: {error}") from None
    if len(rows) > MAX_ROWS:
        raise LeadoutError(f"{name} is over the limit of {MAX_ROWS:,} rows: split it")
    if not rows:
        raise LeadoutError(f"{name} holds no prompts: write one on each line")
    if isinstance(rows[0], BadRow) and all(isinstance(row, BadRow) for row in rows):
        raise LeadoutError(f"{name} has no usable row; line {rows[0].line}: {rows[0].error}")
    return PromptFile(rows, text, header)


def _unfenced(text: str) -> str:
    """Remove the Markdown fence around a file pasted from a chat, keeping the line numbers."""
    opening = re.match(r"```\w*(?=\n)", text)
    if opening and text.rstrip().endswith("\n```"):
        return text.rstrip()[opening.end() : -3]
    return text


def _rows(
    text: str, suffix: str, column: str | None
) -> tuple[Iterator[Prompt | BadRow], Header | None]:
    if not text.strip():
        return iter(()), None
    if looks_like_json(text):
        return json_rows(text, column), None
    header = find_header(text, column)
    named_as_table = suffix in (".csv", ".tsv")
    if suffix in (".json", ".jsonl", ".ndjson") and (header is None or header.has_title):
        return json_rows(text, column), None
    if header is None:
        if named_as_table or column is not None or looks_like_table(text):
            raise missing_header(text, column)
        return _text_rows(text), None
    if header.has_title and not named_as_table:
        # This may be plain text in which one line happens to contain ", prompt,".
        if header.padded and column is None:
            return _text_rows(text), None
        raise LeadoutError(
            f"line {header.line} looks like a table's header under other text: "
            "rename the file to .csv if it is one, and use JSON Lines if not"
        )
    return table_rows(text, header, column), header


def _text_rows(text: str) -> Iterator[Prompt]:
    for number, line in enumerate(text.split("\n"), 1):
        if prompt := line.strip():
            yield Prompt(number, text=prompt, turns=(prompt,))
