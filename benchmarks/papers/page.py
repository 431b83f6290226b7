"""Rewrites the marked parts of papers.md from the saved results."""

from pathlib import Path

from benchmarks.papers import results
from benchmarks.papers.experiments import EXPERIMENTS
from benchmarks.papers.plots import plot
from benchmarks.papers.tables import finished_cases, markdown
from leadout.atomic import atomic_write
from leadout.errors import LeadoutError


def rewrite(page: Path, work: Path, out: Path) -> None:
    """An experiment with no saved results keeps what the page says of it."""
    text = page.read_text("utf-8")
    for experiment in EXPERIMENTS:
        saved = work / f"{experiment.name}.json"
        if not saved.exists():
            continue
        result = results.load(saved)
        if not (cases := finished_cases(experiment, result)):
            continue
        section = markdown(experiment, result)
        if experiment.timed:
            image = f"images/papers-{experiment.name}.svg"
            (out.parent / "images").mkdir(exist_ok=True)
            plot(experiment, cases, out.parent / image)
            section += f"\n\n![Measured and expected speed-up]({image})"
        start, end = f"<!-- {experiment.name}: start -->", f"<!-- {experiment.name}: end -->"
        before, _, rest = text.partition(start)
        _, marked, after = rest.partition(end)
        if not marked:
            raise LeadoutError(f"{page} lacks {start} or {end}; put them back")
        text = f"{before}{start}\n{section}\n{end}{after}"
    with atomic_write(out) as file:
        file.write(text.encode())
