"""The prompts to measure on."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from leadout.errors import LeadoutError
from leadout.files import BadRow, Prompt, read_prompts

log = logging.getLogger("leadout")

UNCATEGORIZED = "prompts"
SPEC_BENCH_CHAT = frozenset(
    {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}
)
SPEC_BENCH_OTHERS = frozenset({"translation", "summarization", "qa", "math_reasoning", "rag"})

_WRITTEN = {
    "chat": (
        "Why does bread go stale faster in the fridge than on the counter?",
        "Suggest a plan for a rainy weekend with two children and very little money.",
    ),
    "code": (
        "Write a Python function that merges overlapping intervals, with a docstring.",
        "Write a SQL query that lists each customer's three largest orders, and explain it.",
    ),
    "writing": (
        "Write a short story about a ferry pilot on her last day at work.",
        "Make this note polite and clear: the boiler is broken again, nobody came on Tuesday "
        "although you promised, and we have had no hot water for five days.",
    ),
}
BUILT_IN = tuple(
    Prompt(0, id=f"{category}-{number}", category=category, text=text)
    for category, texts in _WRITTEN.items()
    for number, text in enumerate(texts, 1)
)
WARM_UP = Prompt(0, id="warm-up", text="Describe how a kite stays up.")


def choose_prompts(
    path: Path | None, *, column: str | None = None, limit: int | None = None
) -> list[Prompt]:
    """An even sample of the file, or without one of the built-in set."""
    if path is None:
        if column is not None:
            raise LeadoutError("--column names a field of a prompt file; give --prompts too")
        return even_sample(BUILT_IN, limit)
    rows = read_prompts(path, column=column)
    if bad := [row for row in rows if isinstance(row, BadRow)]:
        log.warning(
            "leaving out %d of %d rows; line %d: %s", len(bad), len(rows), bad[0].line, bad[0].error
        )
    return even_sample([row for row in rows if isinstance(row, Prompt)], limit)


def even_sample(prompts: Sequence[Prompt], limit: int | None = None) -> list[Prompt]:
    """`limit` prompts, shared evenly among the categories and evenly spaced within each.

    The categories take turns, so that a run cut short is still balanced.
    """
    if limit is not None and limit < 1:
        raise LeadoutError(f"--limit must be 1 or more, not {limit}")
    groups = by_category(prompts)
    turns = sorted((turn, g) for g, group in enumerate(groups) for turn in range(len(group)))
    turns = turns[:limit]
    counts = {g: turn + 1 for turn, g in turns}
    return [groups[g][(2 * turn + 1) * len(groups[g]) // (2 * counts[g])] for turn, g in turns]


def by_category(prompts: Sequence[Prompt]) -> list[list[Prompt]]:
    """Every prompt gets a category. Spec-Bench's eight chat categories become one task."""
    names = {prompt.category for prompt in prompts}
    merged = SPEC_BENCH_CHAT if names <= SPEC_BENCH_CHAT | SPEC_BENCH_OTHERS else frozenset()
    if not (names >= SPEC_BENCH_CHAT or names & {"math_reasoning", "rag"}):
        merged = frozenset()  # a user's own "math" and "coding" stay apart
    groups: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        name = "chat" if prompt.category in merged else prompt.category or UNCATEGORIZED
        groups.setdefault(name, []).append(replace(prompt, category=name))
    return list(groups.values())


def label(prompt: Prompt) -> str:
    return f"line {prompt.line}" if prompt.id is None else str(prompt.id)
