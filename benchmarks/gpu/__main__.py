"""Runs the checks and benchmarks that need an NVIDIA GPU, and writes one report. It needs no
network: it writes random weights, about 45 GB for all the stages, and keeps them for the next run.
"""

import argparse
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.gpu import packages
from benchmarks.gpu.findings import passed, section
from benchmarks.gpu.stages import MACHINE, STAGES, Options, Stage, run_stage

SECONDS = 450  # for a stage, so that it fits a job slot of eight minutes
REHEARSAL = "This was a rehearsal on toy shapes, with a few of the cases. It measures no speed."


def parse(words: list[str]) -> argparse.Namespace:
    stages = "\n".join(f"  {name:16}{stage.about}" for name, stage in STAGES.items())
    parser = argparse.ArgumentParser(
        prog="scripts/test-gpu",
        description=__doc__,
        epilog=f"stages, the most telling first:\n{stages}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, home = parser.add_argument, packages.ROOT / "build/gpu"
    add("stages", nargs="*", metavar="STAGE", help="by default, all")
    add("--llama-bench", type=Path, help="from a CUDA build of llama.cpp; by default, on the PATH")
    add("--work", type=Path, default=home, help="for the weights (default: build/gpu)")
    add("--out", type=Path, help="for report.md and the logs (default: the same)")
    add("--rounds", type=int, default=3, help="in which the sides take turns (default: 3)")
    add("--seconds", type=float, default=SECONDS, help=f"a stage's limit (default: {SECONDS})")
    add("--small", action="store_true", help="rehearse on toy shapes, and show no speed")
    add("--emulate", action="store_true", help="the same on the emulator, without a GPU")
    arguments = parser.parse_args(words)
    if unknown := [name for name in arguments.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}; choose from {', '.join(STAGES)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main(words: list[str]) -> int:
    arguments = parse(words)
    small = arguments.small or arguments.emulate
    # A rehearsal's files never mix with real ones.
    work, out = (
        folder.resolve() / ("rehearsal" if small else "")
        for folder in (arguments.work, arguments.out or arguments.work)
    )
    llama_bench = arguments.llama_bench and str(arguments.llama_bench)
    rounds = 1 if small else arguments.rounds
    options = Options(str(work), small, arguments.emulate, llama_bench, rounds)
    packages.make_importable(arguments.work.resolve())

    def run(name: str, stage: Stage, seconds: float) -> bool:
        print(f"Running {name}: {stage.about}", flush=True)
        start, now = time.monotonic(), datetime.now(UTC)
        findings = run_stage(stage, options, out / name, seconds)
        note = f"Run on {now:%Y-%m-%d at %H:%M} UTC, in {time.monotonic() - start:.0f} s."
        text = section(f"{name}: {stage.about}", note, findings)
        (out / name).mkdir(parents=True, exist_ok=True)
        (out / name / "section.md").write_text(text, "utf-8")
        write_report(out, small)
        print(f"\n{text}", flush=True)
        return passed(findings)

    if not run("machine", MACHINE, SECONDS):
        raise SystemExit(f"No stage can run here. {packages.absent_packages()}".strip())
    chosen = arguments.stages or STAGES
    failed = [name for name in chosen if not run(name, STAGES[name], arguments.seconds)]
    print(f"Failed or unfinished: {', '.join(failed)}." if failed else "No check failed.")
    print(f"The report is {out / 'report.md'}")
    return 1 if failed else 0


def write_report(out: Path, small: bool) -> None:
    """It holds each stage's latest run, so stages may be run one at a time."""
    files = {name: out / name / "section.md" for name in ("machine", *STAGES)}
    note = "The weights are random. A figure is the median of its rounds, with their range."
    parts = [f"# leadout on a GPU\n\n{REHEARSAL if small else note}\n"]
    if waiting := [name for name, file in files.items() if not file.exists()]:
        parts.append(f"Not run: {', '.join(waiting)}.\n")
    parts += [file.read_text("utf-8") for file in files.values() if file.exists()]
    (partial := out / "report.md.partial").write_text("\n".join(parts), "utf-8")
    partial.replace(out / "report.md")


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
