"""The process of one job. It writes down each finding at once, in case it is cut short."""

import importlib
import json
import sys
import traceback
from dataclasses import replace
from pathlib import Path

from benchmarks.gpu.findings import FAILED, NOT_MEASURED, Finding
from benchmarks.gpu.stages import Options
from leadout.errors import OutOfMemoryError


def publishable(finding: Finding, options: Options) -> Finding:
    """A rehearsal's times say nothing about a GPU, so they are never shown."""
    if not (finding.is_timed and options.small):
        return finding
    return replace(finding, result="ran as a rehearsal", verdict=NOT_MEASURED)


def main(told: str, file: str, job: str, *arguments: str) -> None:
    options, (module, function) = Options(**json.loads(told)), job.split(".")
    with Path(file).open("w", encoding="utf-8", buffering=1) as out:
        try:
            run = getattr(importlib.import_module(f"benchmarks.gpu.{module}"), function)
            for finding in run(options, *arguments):
                out.write(line := publishable(finding, options).line())
                print(line, end="", flush=True)
        except Exception as error:
            traceback.print_exc()
            verdict = NOT_MEASURED if isinstance(error, OutOfMemoryError) else FAILED
            cause = f"{type(error).__name__}: {error}"
            out.write(Finding(" ".join([job, *arguments]), cause, verdict).line())


if __name__ == "__main__":
    main(*sys.argv[1:])
