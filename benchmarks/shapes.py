"""Plain decoding, prefill and the cost of extra rows, beside llama-bench on the same GGUF files."""

import argparse
import json
import statistics
import subprocess
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.peers.conversion import DEFAULT_WORK
from benchmarks.peers.report import Report, progress
from benchmarks.random_models import CONFIGS, random_model
from leadout.backends.native.model import NativeModel
from leadout.cache.cached_tokens import CachedTokens, score_together
from leadout.checkpoints import open_checkpoint
from leadout.kernels import open_cpu
from leadout.machine import default_threads

ROWS = (1, 2, 4, 8, 16)


def ours(model: NativeModel, prefill: int, steps: int) -> dict[str, float]:
    """As llama-bench does, on random tokens and from an empty cache. Of a pass's drafts, half are
    accepted and the rest are rolled back."""
    random = np.random.default_rng(0)

    def draw(count: int) -> list[int]:
        return random.integers(model.vocab_size, size=count).tolist()

    cache, text, start = CachedTokens(model, ()), draw(prefill), time.perf_counter()
    while cache.missing(text):
        model.forward([cache.prefill(text)])
    score_together(model, [cache.score(text, [()])])
    figures = {"prefill": prefill / (time.perf_counter() - start)}

    cache, text, seconds = CachedTokens(model, ()), draw(1), defaultdict(list)
    for rows in (*[1] * steps, *ROWS * 4):
        drafts, start = draw(rows - 1), time.perf_counter()
        score_together(model, [cache.score(text, [tuple(drafts[:n]) for n in range(rows)])])
        seconds[rows].append(time.perf_counter() - start)
        text += drafts[: rows // 2] + draw(1)
    figures["decode"] = steps / sum(seconds[1][:steps])
    one = statistics.median(seconds[1][steps:])
    return figures | {f"{rows} rows": statistics.median(seconds[rows]) / one for rows in ROWS[1:]}


def theirs(file: Path, arguments: argparse.Namespace) -> dict[str, float]:
    """The better of its two kinds of attention."""
    flags = ["-m", file, "-t", arguments.threads, "-p", arguments.prefill, "-n", arguments.steps]
    flags += ["-r", 1, "-fa", arguments.flash_attention, "-o", "json"]
    flags += arguments.peer_flags.split()
    line = [*map(str, [arguments.llama_bench, *flags])]
    runs = json.loads(subprocess.run(line, capture_output=True, check=True).stdout)
    kinds = {"its prefill": "n_prompt", "its decode": "n_gen"}
    return {name: max(run["avg_ts"] for run in runs if run[key]) for name, key in kinds.items()}


def measure(file: Path, arguments: argparse.Namespace) -> dict[str, str]:
    model, rounds = NativeModel(open_checkpoint(file), open_cpu(arguments.threads)), []
    ours(model, 2, 1)
    for _ in range(arguments.repeats):
        rounds.append(ours(model, arguments.prefill, arguments.steps))
        rounds[-1] |= theirs(file, arguments) if arguments.llama_bench else {}
    median = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    row = {"File": file.stem}
    for name in ("decode", "prefill"):
        row[f"{name.title()}, tok/s"] = f"{median[name]:.1f}"
        if arguments.llama_bench:
            ratio = statistics.median(each[name] / each[f"its {name}"] for each in rounds)
            row[f"llama.cpp's {name}"] = f"{median[f'its {name}']:.1f}"
            row[f"{name.title()} over it"] = f"{ratio:.2f}×"
    row["GB/s"] = f"{median['decode'] * (model.pass_bytes or 0) / 1e9:.1f}"
    return row | {f"{rows} rows over 1": f"{median[f'{rows} rows']:.2f}" for rows in ROWS[1:]}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.shapes",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("models", nargs="+", help=f"GGUF files, or for random weights {' or '.join(CONFIGS)}")
    add("--llama-bench", type=Path, help="the program, built for this machine")
    add("--flash-attention", default="0,1", help="llama-bench's settings, of which the best counts")
    add("--peer-flags", default="--no-warmup", help="ik_llama.cpp's: '-w 0', or '-w 0 -rtr 1'")
    add("--prefill", type=int, default=512, help="tokens")
    add("--steps", type=int, default=24, help="of plain decoding")
    add("--repeats", type=int, default=3, help="rounds, in which the engines alternate")
    add("--threads", type=int, default=default_threads(), help="for both engines")
    add("--work", type=Path, default=DEFAULT_WORK, help="for the random models")
    arguments = parser.parse_args()
    rows = []
    for name in arguments.models:
        progress(name)
        file = random_model(name, arguments.work) if name in CONFIGS else Path(name)
        rows.append(measure(file, arguments))
    report = Report(arguments.work / "shapes.json", vars(arguments))
    report.table("Passes", rows, f"Medians of {arguments.repeats}, on {arguments.threads} threads.")


if __name__ == "__main__":
    main()
