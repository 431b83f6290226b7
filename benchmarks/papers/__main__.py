"""Rerun the papers' experiments, and rewrite the tables and plots of docs/papers.md."""

import argparse
import logging
import math
import sys
from pathlib import Path

from benchmarks.humaneval_runner import passes
from benchmarks.papers import data, page
from benchmarks.papers.experiments import EXPERIMENTS
from benchmarks.papers.measure import run_experiment
from leadout.errors import LeadoutError

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs" / "papers.md"


def _arguments() -> argparse.Namespace:
    names = [experiment.name for experiment in EXPERIMENTS]
    parser = argparse.ArgumentParser("python -m benchmarks.papers", description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="the folder of data files that docs/papers.md lists")
    add("--work", type=Path, default=ROOT / "build" / "papers", help="where results are saved")
    add("--only", nargs="+", choices=names, default=names, help="the experiments to run")
    add("--scale", type=float, default=1, help="multiplies the numbers of prompts")
    add("--small", action="store_true", help="a smoke run, which writes only to WORK/small")
    add("--run-code", action="store_true", help="run generated HumanEval code, for pass@1")
    add("--report", action="store_true", help="run nothing; rewrite the page from saved results")
    add("--threads", type=int, help="by default, as in leadout.load")
    arguments = parser.parse_args()
    if not 0 < arguments.scale < math.inf:
        parser.error("--scale must be a number above 0")
    return arguments


def _run(arguments: argparse.Namespace) -> None:
    names = [] if arguments.report else arguments.only
    chosen = [item.scaled(arguments.scale) for item in EXPERIMENTS if item.name in names]
    work, out = arguments.work, PAGE
    if arguments.small:
        chosen = [experiment.small() for experiment in chosen]
        work, out = work / "small", work / "small" / PAGE.name

    # Check all the arguments before the long runs start.
    for experiment in chosen:
        for case in experiment.cases:
            data.split(arguments.data, case.task, case.prompts)
    if arguments.run_code and not passes("pass"):
        raise LeadoutError("an empty program fails in the subprocess; leave out --run-code")
    work.mkdir(parents=True, exist_ok=True)

    try:
        for experiment in chosen:
            run_experiment(experiment, arguments.data, work, arguments.threads, arguments.run_code)
    finally:
        page.rewrite(PAGE, work, out)
        print(f"wrote {out}")


def main() -> None:
    log = logging.getLogger(__package__)
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        _run(_arguments())
    except (LeadoutError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
