"""A report as one HTML file, with no scripts and nothing to fetch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files

import jinja2

from leadout.bench.report import Report
from leadout.bench.tables import findings, heading, tables
from leadout.bench.verdict import mismatches, verdict
from leadout.engine.marks import Marker, Piece
from leadout.engine.results import Chunk
from leadout.text import Tokenizer

TRACES_SHOWN = 24


@dataclass(frozen=True)
class Axes:
    """From figures to the plot's pixels. Both axes start at 0."""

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
        traces=[(prompt, run, _pieces(run, tokenizer)) for prompt, run in _traced(report)],
    )


def _traced(report: Report) -> Iterator[tuple[Report, Report]]:
    """The first prompts' answers, and every answer that differs from the plain one."""
    for place, prompt in enumerate(report["prompts"]):
        for order, run in enumerate(prompt["speculative"]):
            if (place < TRACES_SHOWN and order == 0) or run["first_difference"] is not None:
                yield prompt, run


def _pieces(run: Report, tokenizer: Tokenizer) -> list[Piece]:
    marker = Marker(tokenizer)
    for tokens, count, rejected in zip(
        run["chunks"], run["accepted"], run["rejected_ids"], strict=True
    ):
        marker.add(Chunk("", tokens, accepted=count, rejected_ids=tuple(rejected)))
    return marker.add(Chunk(run["text"], []))
