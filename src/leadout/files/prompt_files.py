"""The one reader of prompt files. Content decides the format, since extensions are often wrong."""

import logging
from collections.abc import Iterable, Iterator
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
from leadout.files.text_files import display_name, read_text, unfenced

MAX_BYTES = 64 * 2**20
MAX_ROWS = 1_000_000
_NAMED_FIELDS = 12  # in a note


@dataclass(frozen=True)
class PromptFile:
    rows: list[Prompt | BadRow]
    text: str
    header: Header | None  # if the file is a table


def read_prompts(path: Path, *, column: str | None = None) -> list[Prompt | BadRow]:
    """Every row of the file, in order, for a caller that takes no settings from rows. A file
    without one usable prompt raises."""
    rows = read_prompt_file(path, column=column).rows
    if unused := other_fields(rows):
        logging.getLogger(__name__).info(unused_fields_note(unused))
    return rows


def other_fields(rows: Iterable[Prompt | BadRow]) -> list[str]:
    """The keys of the fields that are neither the prompt, the id nor the category."""
    return [*{key: None for row in rows if isinstance(row, Prompt) for key, _ in row.others}]


def unused_fields_note(keys: list[str]) -> str:
    named = ", ".join(key[:40] for key in keys[:_NAMED_FIELDS])
    return f"fields not used: {named}{', ...' * (len(keys) > _NAMED_FIELDS)}"


def read_prompt_file(path: Path, *, column: str | None = None) -> PromptFile:
    name = display_name(path)
    text = unfenced(read_text(path, limit=MAX_BYTES))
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
