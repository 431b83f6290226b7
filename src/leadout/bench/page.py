"""A report as one HTML file, with no scripts and nothing to fetch."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files

import jinja2

from leadout.bench.report import Report
from leadout.bench.tables import findings, heading, tables

Decode = Callable[[Sequence[int]], str]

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


def render_page(report: Report, decode: Decode) -> str:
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
        heading=heading(report),
        tables=tables(report),
        findings=findings(report),
        axes=Axes(longest, math.ceil(2.1 * max([1, *heights])) / 2),
        measured=measured,
        predicted=predicted,
        traces=[
            (prompt, list(_pieces(prompt["speculative"][0], decode)))
            for prompt in report["prompts"][:TRACES_SHOWN]
        ],
    )


def _pieces(run: Report, decode: Decode) -> Iterator[tuple[str, str]]:
    """(kind, text) for each stretch of an answer."""
    written: list[int] = []
    for tokens, count, rejected in zip(
        run["chunks"], run["accepted"], run["rejected_ids"], strict=True
    ):
        own = "corrected" if rejected else "plain"
        for kind, ids in (
            ("accepted", tokens[:count]),
            ("rejected", rejected),
            (own, tokens[count:]),
        ):
            # A token's spaces, and the rest of a split character, depend on those before it.
            before = decode(written[-4:]).rstrip("\ufffd")
            if text := decode([*written[-4:], *ids]).rstrip("\ufffd")[len(before) :]:
                yield kind, text
            if kind != "rejected":
                written += ids
