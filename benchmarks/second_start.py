"""A second start of a model, beside that of another checkout: the whole `leadout run` process, to
its first token. Each side has a cache of its own, which a first start fills."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def start(python: Path, cache: Path, flags: list[str]) -> float:
    command = [python, "-m", "leadout", "run", "Hi", "--max-tokens", "1", *flags]
    began = time.perf_counter()
    done = subprocess.run(
        command, env=os.environ | {"LEADOUT_CACHE": str(cache)}, capture_output=True, cwd=cache
    )
    if done.returncode:
        sys.exit(f"{python} failed: {done.stderr.decode(errors='replace')}")
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a checkout with leadout built in its .venv")
    parser.add_argument("--model", default=MODEL, help="a hub id, or an absolute path")
    parser.add_argument("--weights", nargs="+", default=["stored", "int8"])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    pythons = Path(sys.executable), options.other.absolute() / ".venv/bin/python"

    print("| Weights | First start, here | Second start, here | There | Ratio (range) |")
    print("|---|---|---|---|---|")
    for weights in options.weights:
        # With --json, the result names the model's digest, so finding that is timed too.
        flags = [
            "--model",
            options.model,
            "--json",
            *["--weights", weights] * (weights != "stored"),
        ]
        with tempfile.TemporaryDirectory() as here, tempfile.TemporaryDirectory() as there:
            sides = [*zip(pythons, (Path(here), Path(there)), strict=True)]
            start(*sides[1], flags)  # it also downloads the model, and reads it into memory
            first, seconds = start(*sides[0], flags), ([], [])
            for turn in range(options.rounds):
                for side in (0, 1) if turn % 2 else (1, 0):
                    seconds[side].append(start(*sides[side], flags))
        ratios = [ours / theirs for ours, theirs in zip(*seconds, strict=True)]
        ours, theirs, ratio = map(statistics.median, (*seconds, ratios))
        print(
            f"| {weights} | {first:.2f} s | {ours:.2f} s | {theirs:.2f} s "
            f"| {ratio:.3f} ({min(ratios):.2f}–{max(ratios):.2f}) |"
        )


if __name__ == "__main__":
    main()
