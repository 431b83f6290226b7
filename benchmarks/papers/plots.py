"""Speed-ups as SVG, measured beside expected."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.papers import published
from benchmarks.papers.experiments import CHEN_LENGTH, SWEPT_LENGTHS, Case, Experiment
from benchmarks.papers.results import DEFAULTS, CaseResult, Estimate, speedup, variant
from benchmarks.papers.tables import Cases, expected, swept
from leadout.atomic import atomic_write


def plot(experiment: Experiment, cases: Cases, path: Path) -> None:
    by_length = experiment.draft_length is not None
    if by_length:
        cases = [(case, found) for case, found in cases if case.swept]
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels = figure.subplots(1, len(cases), sharey=True, squeeze=False)[0]
    for axes, (case, found) in zip(panels, cases, strict=True):
        (_by_length if by_length else _by_draft)(axes, case, found)
        axes.axhline(1, color="0.7", linewidth=0.8)
        axes.set_title(case.title, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("speed-up")
    panels[0].set_ylim(bottom=0)
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=5, frameon=False)
    # Text stays text, which keeps the file small; the salt keeps its ids the same between runs.
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "papers"}),
        atomic_write(path) as file,
    ):
        figure.savefig(file, format="svg", metadata={"Date": None})


def _by_draft(axes: Axes, case: Case, found: CaseResult) -> None:
    samples, lengths = found["samples"], found["gamma"]
    names = [*(variant(draft, gamma) for draft, gamma in lengths.items()), DEFAULTS]
    _measured(axes, range(len(names)), [speedup(samples, name) for name in names])
    flat, by_rows = zip(*(expected(found, samples, *item) for item in lengths.items()), strict=True)
    axes.plot(flat, "_", color="0.5", markersize=16, label="expected, flat")
    axes.plot(by_rows, "_", color="C1", markersize=16, label="expected, by rows")
    theirs = [published.T5_SPEED.get((case.title, draft)) for draft in lengths]
    axes.plot([row[-1] if row else float("nan") for row in theirs], "*k", label="paper")
    axes.set_xticks(range(len(names)), [*lengths, DEFAULTS], rotation=40, fontsize=9)
    axes.set_xlim(-0.5, len(names) - 0.5)


def _by_length(axes: Axes, case: Case, found: CaseResult) -> None:
    (draft,) = found["gamma"]
    samples, lengths = swept(found, draft), range(1, SWEPT_LENGTHS[-1] + 1)
    _measured(axes, SWEPT_LENGTHS, [speedup(samples, variant(draft, n)) for n in SWEPT_LENGTHS])
    flat, by_rows = zip(*(expected(found, samples, draft, n) for n in lengths), strict=True)
    axes.plot(lengths, flat, color="0.5", label="expected, flat")
    axes.plot(lengths, by_rows, color="C1", label="expected, by rows")
    axes.axhline(speedup(samples, DEFAULTS).value, color="C2", linestyle="--", label=DEFAULTS)
    axes.plot(CHEN_LENGTH, published.CHINCHILLA[case.title][0], "*k", label="paper")
    axes.set_xticks(SWEPT_LENGTHS)
    axes.set_xlabel(f"draft length γ, on {len(samples)} prompts")


def _measured(axes: Axes, places: Sequence[int], found: Sequence[Estimate]) -> None:
    axes.vlines(places, [item.low for item in found], [item.high for item in found], color="C0")
    axes.plot(places, [item.value for item in found], "o", color="C0", label="measured")
