"""Prompts from CSV and its relatives, as spreadsheets export them."""

import csv
import io
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from leadout.errors import LeadoutError
from leadout.files.records import (
    BadRow,
    Prompt,
    bad_row,
    field_key,
    known_keys,
    missing_field,
    parse_record,
    prompt_keys,
)

_DELIMITERS = ",;\t|"
# With one column, commas are text: a spreadsheet set to semicolons leaves them unquoted.
NO_DELIMITER = "\x1f"
# Likewise, in a typed line such as `"To be" is by whom?` the quotation marks are text.
_OPENS_WITH_QUOTATION = re.compile(r'"(?:[^"]|"")*+".*[^\s,;|]')
_HEADER_SEARCH_LINES = 20
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    delimiter: str
    padded: bool  # whether a space follows each delimiter
    has_title: bool  # whether there is text above the header


def find_header(text: str, column: str | None) -> Header | None:
    """The first row that names the prompt's column."""
    delimiters = _DELIMITERS
    has_title = False
    for number, line in _first_lines(text):
        if stated := SEPARATOR_LINE.fullmatch(line):
            delimiters = stated[1]
            continue
        for delimiter in delimiters:
            names = split_line(line, delimiter)
            if any(field_key(name) in prompt_keys(column) for name in names):
                if len(names) == 1:
                    return Header(number, names, NO_DELIMITER, False, has_title)
                return Header(number, names, delimiter, delimiter + " " in line, has_title)
        has_title = has_title or bool(line.strip(delimiters + '" '))
    return None


def looks_like_table(text: str) -> bool:
    """Whether the first row holds only plain names, and the next rows have as many cells."""
    lines = [line for _, line in _first_lines(text)][:4]
    return len(lines) > 1 and any(
        re.fullmatch(rf'"?\w*"?({re.escape(delimiter)}"?\w[\w ]{{0,30}}"?)+', lines[0])
        and len({len(split_line(line, delimiter)) for line in lines}) == 1
        for delimiter in _DELIMITERS
    )


def missing_header(text: str, column: str | None) -> LeadoutError:
    _, line = _first_lines(text.lstrip())[0]
    names = max((split_line(line, delimiter) for delimiter in _DELIMITERS), key=len)
    return LeadoutError(f"{missing_field(names, column)}, or add a header row")


def table_rows(text: str, header: Header, column: str | None) -> Iterator[Prompt | BadRow]:
    keys = [field_key(name) for name in header.names]
    for key in known_keys(column):
        if keys.count(key) > 1:
            raise LeadoutError(f"line {header.line} has two columns named {key!r}: rename one")
    if header.has_title:
        logging.getLogger(__name__).warning(
            "skipped the text above the header on line %d", header.line
        )
    rows = [(line, cells) for line, cells in table_cells(text, header) if "".join(cells).strip()]
    named = max(index for index, key in enumerate(keys) if key) + 1
    # Some exports end every row, or only the header, with a delimiter.
    widths = {len(cells) for _, cells in rows}
    width = max(named, *widths) if len(widths) == 1 and named > 1 else len(keys)
    first_prompt = min(index for index, key in enumerate(keys) if key in prompt_keys(column))
    for line, cells in rows:
        if cells == header.names:  # joined files repeat their header
            continue
        if len(cells) == width and not "".join(cells[named:]).strip():
            yield parse_record(line, list(zip(header.names, cells, strict=False)), column)
        else:
            yield bad_row(
                line,
                f"the row has {len(cells)} cell(s) and the header names {named}: give every cell, "
                f"and put quotes around text that holds {header.delimiter!r} or a line break",
                # The columns from the prompt on may be misaligned, so they are left out.
                list(zip(header.names[:first_prompt], cells, strict=False)),
            )


def table_cells(text: str, header: Header) -> list[tuple[int, list[str]]]:
    """The rows under the header, each with the line that it starts on."""
    lines = io.StringIO("".join(text.split("\n", header.line)[header.line :]))
    rows = []
    line = header.line + 1
    # The csv module's limit on a cell is process-wide, and shorter than a long prompt.
    old_limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))
    try:
        for first in lines:
            is_literal = header.delimiter == NO_DELIMITER and _OPENS_WITH_QUOTATION.match(first)
            reader = csv.reader(
                chain([first], lines),
                delimiter=header.delimiter,
                skipinitialspace=header.padded,
                quoting=csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL,
                strict=True,
            )
            rows.append((line, next(reader)))
            line += reader.line_num
    except csv.Error:
        # After a stray quotation mark, the starts of the later rows are unknown.
        raise LeadoutError(
            f"line {line} has a quote that is not closed at the end of its cell: "
            'close it, and write a quote inside a quoted cell as ""'
        ) from None
    finally:
        csv.field_size_limit(old_limit)
    return rows


def _first_lines(text: str) -> list[tuple[int, str]]:
    lines = text.split("\n", _HEADER_SEARCH_LINES)[:_HEADER_SEARCH_LINES]
    return [(number, line) for number, line in enumerate(lines, 1) if line.strip()]


def split_line(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except (csv.Error, ValueError):  # a very long cell or an impossible delimiter: not a header
        return [line]
