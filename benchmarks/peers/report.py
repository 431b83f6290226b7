"""Prints each table as Markdown once it is measured, and keeps the figures behind it as JSON."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path


class Report:
    def __init__(self, file: Path, arguments: Mapping[str, object]) -> None:
        self._file = file
        self._figures: dict[str, object] = {}
        file.parent.mkdir(parents=True, exist_ok=True)
        self.keep("arguments", arguments)

    def keep(self, name: str, figures: object) -> None:
        self._figures[name] = figures
        partial = self._file.with_name(self._file.name + ".partial")
        partial.write_text(json.dumps(self._figures, indent=1, default=str))
        partial.replace(self._file)

    def table(self, title: str, rows: Sequence[Mapping[str, object]], note: str = "") -> None:
        lines = [[*rows[0]], ["---"] * len(rows[0]), *([*map(str, row.values())] for row in rows)]
        table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        print("\n\n".join(filter(None, [f"### {title}", table, note])), end="\n\n", flush=True)
        self.keep(title, {"rows": rows, "note": note})


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
