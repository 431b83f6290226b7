"""A report as one self-contained HTML file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files

import jinja2

from leadout.bench.report import Report
from leadout.bench.tables import findings, heading, tables
from leadout.bench.verdict import mismatches, verdict
from leadout.engine.marks import Marker
from leadout.engine.results import Chunk
from leadout.text import Tokenizer
from leadout.text.markdown import asset, policy_hash
from leadout.text.markdown.elements import Node, as_markdown, as_plain_text

TRACES_SHOWN = 24


@dataclass(frozen=True)
class Axes:
    """Maps a draft length and a speed-up to the plot's pixels. Both axes start at 0."""

    longest: int
    highest: float

    def x(self, length: float) -> float:
        return round(50 + 570 * length / self.longest, 1)

    def y(self, speedup: float) -> float:
        return round(260 - 250 * speedup / self.highest, 1)

    @property
    def lengths(self) -> range:
        return range(0, self.longest + 1, math.ceil(self.longest / 16))

    @property
    def speedups(self) -> list[float]:
        step = math.ceil(self.highest / 4) / 2
        return [step * index for index in range(int(self.highest / step) + 1)]


def render_page(report: Report, tokenizer: Tokenizer) -> str:
    measured = [
        {"length": summary["draft_length"], **summary["all"]["decoding"]}
        for summary in report["summaries"]
        if summary["all"] and summary["all"]["decoding"]
    ]
    predicted = report["predicted"]["lengths"] if report["predicted"] else []
    heights = [point["high"] or point["value"] for point in measured]
    heights += [point[key] for point in predicted for key in ("speedup", "formula")]
    longest = max([4, *(point["length"] or 0 for point in (*measured, *predicted))])
    source = files("leadout.bench").joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(source).render(
        verdict=verdict(report),
        mismatches=mismatches(report),
        compared=report["comparable"],
        heading=heading(report),
        tables=tables(report),
        findings=findings(report),
        axes=Axes(longest, math.ceil(2.1 * max([1, *heights])) / 2),
        measured=measured,
        predicted=predicted,
        traces=[(prompt, run, _answer(report, run, tokenizer)) for prompt, run in _traced(report)],
        style=asset("answer.css"),
        script=(script := asset("copy.js")),
        script_hash=policy_hash(script),
    )


def _traced(report: Report) -> Iterator[tuple[Report, Report]]:
    """The first prompts' answers, and every answer that differs from the plain one."""
    for place, prompt in enumerate(report["prompts"]):
        for order, run in enumerate(prompt["speculative"]):
            if (place < TRACES_SHOWN and order == 0) or run["first_difference"] is not None:
                yield prompt, run


def _answer(report: Report, run: Report, tokenizer: Tokenizer) -> list[Node]:
    marker = Marker(tokenizer)
    for tokens, count, rejected in zip(
        run["chunks"], run["accepted"], run["rejected_ids"], strict=True
    ):
        marker.add(Chunk("", tokens, accepted=count, rejected_ids=tuple(rejected)))
    pieces = marker.add(Chunk(run["text"], []))
    # Markdown would garble raw text, JSON and an edited file.
    forms = "raw", "json_schema", "regex", "grammar", "prediction"
    is_prose = not any(map(report["settings"].get, forms))
    return as_markdown(pieces) if is_prose else as_plain_text(pieces)
