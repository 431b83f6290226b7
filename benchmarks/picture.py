"""Draws the README's picture: a real answer, coloured by what became of the drafts.

python -m benchmarks.picture
"""

from collections.abc import Iterable, Iterator
from html import escape
from itertools import groupby
from pathlib import Path

import leadout
from leadout.checkpoints import open_checkpoint
from leadout.cli.flags.options import DEFAULT_MODEL
from leadout.engine.marks import Marker

PROMPT = "Write a short Python function that tests for a prime."
DRAFT_LENGTH = 5  # fixed, because the planner's choices depend on the machine's timings
OUT = Path(__file__).parents[1] / "docs/images/drafts.svg"

COLUMNS, CHARACTER_WIDTH, LINE_HEIGHT, MARGIN = 100, 8.4, 20, 18
STYLE = """
text { font: 14px ui-monospace, Menlo, Consolas, monospace; fill: #e6edf3; white-space: pre }
.accepted { fill: #7ee787 }
.rejected { fill: #ff7b72; text-decoration: line-through }
.corrected { fill: #79c0ff; font-weight: bold }
.note { fill: #9198a1 }
"""
LEGEND = [
    ("accepted", "accepted draft"),
    ("plain", "   "),
    ("rejected", "rejected draft"),
    ("plain", "   "),
    ("corrected", "the model's correction"),
    ("plain", "   not drafted"),
]

Piece = tuple[str, str]  # a class of STYLE, and text


def main() -> None:
    llm, marker = leadout.load(DEFAULT_MODEL), Marker(open_checkpoint(DEFAULT_MODEL).tokenizer())
    stream = llm.chat([{"role": "user", "content": PROMPT}], stream=True, draft_length=DRAFT_LENGTH)
    answer = [piece for chunk in stream for piece in marker.add(chunk)]
    done = stream.result()
    command = f'$ leadout run --show-drafts --draft-length {DRAFT_LENGTH} "{PROMPT}"'
    figures = f"{len(done.token_ids)} tokens in {done.stats.target_calls + 1} passes of the model"
    gap = ("plain", "\n\n")
    OUT.write_text(
        draw([("note", command), gap, *answer, gap, *LEGEND, ("note", f"\n{figures}")]), "utf-8"
    )


def draw(pieces: Iterable[Piece]) -> str:
    lines = []
    for row, line in enumerate(_wrapped(pieces), 1):
        runs = groupby(line, key=lambda cell: cell[0])
        spans = "".join(
            f'<tspan class="{kind}">{escape("".join(char for _, char in run))}</tspan>'
            for kind, run in runs
        )
        lines.append(f'<text x="{MARGIN}" y="{MARGIN + row * LINE_HEIGHT - 5}">{spans}</text>\n')
    width = round(COLUMNS * CHARACTER_WIDTH) + 2 * MARGIN
    height = len(lines) * LINE_HEIGHT + 2 * MARGIN
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" xml:space="preserve">\n'
        f"<title>An answer, with its accepted and rejected drafts</title>\n<style>{STYLE}</style>\n"
        f'<rect width="100%" height="100%" rx="8" fill="#0d1117"/>\n{"".join(lines)}</svg>\n'
    )


def _wrapped(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Lines of single characters, broken between words."""
    line: list[Piece] = []
    for kind, text in pieces:
        for char in text.replace("\n", "\\n") if kind == "rejected" else text:
            if char == "\n":
                yield line
                line = []
                continue
            line.append((kind, char))
            if len(line) > COLUMNS:
                spaces = [at for at, (_, shown) in enumerate(line) if shown == " "]
                end = spaces[-1] + 1 if spaces else COLUMNS
                yield line[:end]
                line = line[end:]
    yield line


if __name__ == "__main__":
    main()
