"""Splits a task's file into the rows to evaluate, a pilot, and text for n-gram tables."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.papers.experiments import CNN, DIALOG, HUMANEVAL, LM1B, Task
from leadout.errors import LeadoutError

Row = dict[str, Any]

PILOT_ROWS = 2
OPENING_WORDS = 4
_NOT_CHAT = frozenset({"translation", "summarization", "qa", "math_reasoning", "rag"})


@dataclass(frozen=True)
class Split:
    pilot: list[Row]
    evaluated: list[Row]
    table_texts: list[str]


def split(folder: Path, task: Task, count: int) -> Split:
    """The first rows of a fitting length are used. Tables are made of all the others."""
    path = folder / task.file
    try:
        rows = _rows(path)
        fitting = [row for row in rows if len(row["prompt"].split()) in task.words]
    except OSError as error:
        raise LeadoutError(f"cannot read {path} ({error.strerror}); see docs/papers.md") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise LeadoutError(f"{path} is not as docs/papers.md describes: {error!r}") from None
    if len(fitting) < count + PILOT_ROWS:
        raise LeadoutError(
            f"{path} has {len(fitting)} prompts of {task.words.start} to {task.words.stop - 1} "
            f"words, but {count + PILOT_ROWS} are needed; add rows or lower --scale"
        )
    used = fitting[: count + PILOT_ROWS]
    keys = ("prompt", "reference") if task.file == CNN.file else ("reference",)
    seen = {row.get(key) for row in used for key in keys}
    texts = [row[key] for row in rows for key in keys if key in row and row[key] not in seen]
    return Split(used[count:], used[:count], texts)


def _rows(path: Path) -> list[Row]:
    lines = [line for line in path.read_text("utf-8-sig").split("\n") if line.strip()]
    if path.name == LM1B.file:
        return [{"prompt": " ".join(s.split()[:OPENING_WORDS]), "reference": s} for s in lines]
    rows = [json.loads(line) for line in lines]
    if path.name == DIALOG.file:
        return _questions_by_turns(rows)
    code = path.name == HUMANEVAL.file
    keys = ("prompt", "entry_point", "test") if code else ("prompt", "reference")
    return [{key: row[key] for key in keys} for row in rows]


def _questions_by_turns(rows: list[Row]) -> list[Row]:
    """The first question of each chat category, then the second of each, and so on."""
    counts: Counter[str] = Counter()
    ranked = []
    for row in rows:
        if row["category"] not in _NOT_CHAT and len(row["turns"][0].split()) in DIALOG.words:
            counts[row["category"]] += 1
            ranked.append((counts[row["category"]], len(ranked), row["turns"][0]))
    return [{"prompt": question} for _, _, question in sorted(ranked)]
