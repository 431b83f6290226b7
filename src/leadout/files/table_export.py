"""A batch's prompts with their answers, as a table for a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import dropwhile
from operator import not_
from pathlib import Path
from typing import Any

from leadout.atomic import atomic_write, check_writable
from leadout.errors import LeadoutError
from leadout.files.prompt_files import PromptFile
from leadout.files.records import BadRow, Prompt, field_key
from leadout.files.table_rows import NO_DELIMITER, SEPARATOR_LINE, Header, split_line, table_cells
from leadout.files.text_files import display_name

# What starts a formula. Spreadsheets skip leading spaces, and East Asian editions also accept the
# full-width signs.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
# A signed number, in any locale's format, is not a formula, and neither is a lone dash.
_NUMBER = re.compile(r"\s*[+-](\d+([.,'\s]\d{3})*([.,]\d+)?([eE][+-]?\d+)?\s?[%€]?)?\s*")
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".numbers", ".json", ".jsonl", ".parquet")

Row = list[str]


@dataclass(frozen=True)
class _Table:
    above: list[Row]  # a title, or a line that states the separator
    names: Row
    rows: list[tuple[int, Row]]  # each with the line of its prompt
    delimiter: str


def check_export(path: Path, others: Iterable[Path | None]) -> None:
    """Raise now what would go wrong at the end. `others` are files that must stay as they are."""
    name = display_name(path)
    if str(path) == "-":
        raise LeadoutError("--export needs a file's name, such as answers.csv")
    if path.suffix.lower() in _OTHER_FORMATS:
        raise LeadoutError(f"--export writes CSV, so {name} would not open; end its name in .csv")
    for other in filter(None, others):
        is_linked = path.exists() and other.exists() and path.samefile(other)
        if is_linked or path.resolve() == other.resolve():
            raise LeadoutError(f"{name} is named twice and would be overwritten; choose another")
    check_writable(path)


def export_table(path: Path, source: PromptFile, results: Iterable[Mapping[str, Any]]) -> None:
    """`results` has one entry for each of the source's rows."""
    default = "\t" if path.suffix.lower() == ".tsv" else ","
    if source.header:
        table = _own_table(source.text, source.header, default)
    else:
        table = _listed(source.rows, default)
    cells = {row.line: _answer(result) for row, result in zip(source.rows, results, strict=True)}
    turns = max(len(answers) for answers, _ in cells.values())
    added = ["answer"] if turns <= 1 else [f"answer_{turn}" for turn in range(1, turns + 1)]
    width = max(len(table.names), *(len(row) for _, row in table.rows))
    names = [_unused(name, table.names) for name in (*added, "finish_reason", "error")]

    lines = [*table.above, _padded(table.names, width) + names]
    for line, row in table.rows:
        answers, ending = cells.get(line, ([], ["", ""]))
        lines.append(_padded(row, width) + _padded(answers, len(added)) + ending)
    text = io.StringIO()
    for row in lines:
        if len(row) == 1 and row[0] == f"sep={table.delimiter}":
            text.write(f"{row[0]}\r\n")  # Excel ignores it inside quotes
        else:
            csv.writer(text, delimiter=table.delimiter).writerow(map(_as_text, row))
    with atomic_write(path) as file:  # without the byte-order mark, Excel would not read UTF-8
        file.write(text.getvalue().encode("utf-8-sig", errors="backslashreplace"))


def _own_table(text: str, header: Header, default: str) -> _Table:
    delimiter = default if header.delimiter == NO_DELIMITER else header.delimiter
    above = []
    for line in text.split("\n", header.line - 1)[:-1]:
        if stated := SEPARATOR_LINE.fullmatch(line):
            delimiter = stated[1]
            above.append([f"sep={delimiter}"])
        else:
            above.append(split_line(line, header.delimiter))
    # Blank rows between others stay, so that the answers line up with the user's own sheet.
    rows = [(line, _trimmed(cells)) for line, cells in table_cells(text, header)]
    while not rows[-1][1]:
        rows.pop()
    return _Table([*dropwhile(not_, above)], _trimmed(header.names), rows, delimiter)


def _listed(rows: Iterable[Prompt | BadRow], delimiter: str) -> _Table:
    """A table for prompts that came as text or JSON."""
    listed = []
    for row in rows:
        if isinstance(row, Prompt):
            label = "" if row.id is None else str(row.id)
            listed.append((row.line, [label, row.category or "", "\n\n".join(row.turns)]))
        else:
            listed.append((row.line, []))
    return _Table([], ["id", "category", "prompt"], listed, delimiter)


def _answer(result: Mapping[str, Any]) -> tuple[Row, Row]:
    """The text of each turn, and how the row ended."""
    if "error" in result:
        return [], ["", result["error"]]
    answers = [*result.get("earlier_answers", ()), result]
    is_cut = any(answer["finish_reason"] == "length" for answer in answers)
    return [answer["text"] for answer in answers], ["length" if is_cut else "stop", ""]


def _as_text(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def _trimmed(row: Row) -> Row:
    """The row without its trailing empty cells, which some exports add to every row."""
    return row[: max((place for place, cell in enumerate(row, 1) if cell.strip()), default=0)]


def _padded(row: Row, width: int) -> Row:
    return row + [""] * (width - len(row))


def _unused(name: str, taken: Iterable[str]) -> str:
    keys = {field_key(other) for other in taken}
    while name in keys:
        name = f"new_{name}"
    return name
