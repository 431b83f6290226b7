"""leadout's server beside llama.cpp's and ik_llama.cpp's, each at its best settings, on one file.

Every server gets the same rendered prompts in turn, with no prefix cached, and is timed by its
client. A few other prompts choose each peer's settings first.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.conversion import DEFAULT_WORK
from benchmarks.peers.race import SETTLE_SECONDS
from benchmarks.peers.report import Report, progress
from benchmarks.serving.servers import Server, start_program
from leadout.bench.prompts import WARM_UP, choose_prompts, even_sample
from leadout.checkpoints import open_checkpoint
from leadout.kernels.cpu import instruction_set
from leadout.machine import cpu_name, default_threads

LLAMA_DRAFT = ["--spec-type", "ngram-mod,draft-simple", "--spec-draft-n-max", "3"]
IK_DRAFT = ["--spec-type", "draft:n_max=3,p_min=0.0"]
OURS, OUR_PLAIN = "leadout", "leadout, plain"


@dataclass(frozen=True)
class Timing:
    text: str
    tokens: int
    first_token: float  # seconds from the request
    total: float


Side = Callable[[str], Timing]


def timed(server: Server, tokens: int, fields: Mapping[str, Any], prompt: str) -> Timing:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": True, **fields}
    body["stream_options"] = {"include_usage": True}
    time.sleep(SETTLE_SECONDS)
    start, times, events = time.perf_counter(), [], []
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                times.append(time.perf_counter() - start)
                events.append(json.loads(line[6:]))
    text = "".join(choice["text"] for event in events for choice in event["choices"])
    return Timing(text, events[-1]["usage"]["completion_tokens"], times[0], times[-1])


def peer_settings(arguments: argparse.Namespace) -> dict[str, dict[str, list[object]]]:
    """By peer and by the name of its settings, a command line."""
    common = ["-m", arguments.file, "-t", arguments.threads, "-c", 4096, "-np", 1]
    draft = ["-md", arguments.peer_draft] if arguments.peer_draft else None
    peers: dict[str, dict[str, list[object]]] = {}
    if program := arguments.llama_server:
        lookup = ["--spec-type", "ngram-mod"]
        choices = {"plain": [], "lookup": lookup} | (
            {"draft": draft + LLAMA_DRAFT} if draft else {}
        )
        peers["llama.cpp"] = {name: [program, *common, *more] for name, more in choices.items()}
    if program := arguments.ik_server:
        choices = {"plain": []} | ({"draft": draft + IK_DRAFT} if draft else {})
        choices |= {f"{name}, -rtr": [*more, "-rtr"] for name, more in choices.items()}
        peers["ik_llama.cpp"] = {name: [program, *common, *more] for name, more in choices.items()}
    return peers


def speed(timings: Sequence[Timing], end_to_end: bool) -> float:
    """Tokens a second. In decoding, the first token belongs to the prefill."""
    if end_to_end:
        return sum(t.tokens for t in timings) / sum(t.total for t in timings)
    return sum(t.tokens - 1 for t in timings) / sum(t.total - t.first_token for t in timings)


def ratio(ours: Sequence[Timing], theirs: Sequence[Timing], end_to_end: bool) -> str:
    """With a 95% bootstrap interval over prompts."""

    def over(chosen: Sequence[int]) -> float:
        first, second = (speed([side[i] for i in chosen], end_to_end) for side in (ours, theirs))
        return first / second

    resamples = np.random.default_rng(0).integers(len(ours), size=(1000, len(ours)))
    low, high = np.percentile([over(chosen) for chosen in resamples], [2.5, 97.5])
    return f"{over(range(len(ours))):.2f}× ({low:.2f}–{high:.2f})"


def alternate(sides: Mapping[str, Side], prompts: Sequence[str]) -> dict[str, list[Timing]]:
    timings: dict[str, list[Timing]] = {name: [] for name in sides}
    for turn, prompt in enumerate(prompts):
        for name in [*sides][:: -1 if turn % 2 else 1]:
            timings[name].append(sides[name](prompt))
        progress(
            f"{turn + 1}: " + ", ".join(f"{n} {speed(t, True):.1f}" for n, t in timings.items())
        )
    return timings


def race(arguments: argparse.Namespace, stack: ExitStack, report: Report) -> bool:
    tokenizer = open_checkpoint(arguments.file).tokenizer()
    everything = choose_prompts(arguments.data / "spec_bench.jsonl")
    chosen = even_sample(everything, arguments.prompts)
    trial = even_sample([prompt for prompt in everything if prompt not in chosen], arguments.trials)
    (warm_up,), trials, prompts = (
        [tokenizer.render_chat([{"role": "user", "content": prompt.text}]) for prompt in each]
        for each in ([WARM_UP], trial, chosen)
    )

    def side(server: Server, **fields: object) -> Side:
        timed(server, 16, fields, warm_up)
        return partial(timed, server, arguments.tokens, fields)

    flags = ["--model", arguments.file, "--threads", arguments.threads, "--prefix-memory", 0]
    line = [sys.executable, "-m", "leadout", "serve", *flags, "--draft", arguments.draft]
    ours = stack.enter_context(start_program(line, quiet=True))
    sides = {OURS: side(ours), OUR_PLAIN: side(ours, speculate=False)}
    for peer, settings in peer_settings(arguments).items():
        candidates = {
            f"{peer}, {name}": side(
                stack.enter_context(start_program(line, True)), cache_prompt=False
            )
            for name, line in settings.items()
        }
        tried = alternate(candidates, trials)
        for end_to_end in (False, True):
            best = max(tried, key=lambda name: speed(tried[name], end_to_end))
            sides[best] = candidates[best]

    timings = alternate(sides, prompts)
    report.keep("timings", {name: [*map(asdict, own)] for name, own in timings.items()})
    rows = [
        {"Server": name}
        | {"Decoding, tok/s": f"{speed(own, False):.1f}", "End to end": f"{speed(own, True):.1f}"}
        | {"Ours over it": ratio(timings[OURS], own, False)}
        | {"Over it end to end": ratio(timings[OURS], own, True)}
        for name, own in timings.items()
    ]
    same = [t.text for t in timings[OURS]] == [t.text for t in timings[OUR_PLAIN]]
    note = (
        f"{len(prompts)} Spec-Bench prompts, up to {arguments.tokens} tokens; {arguments.threads} "
        f"threads of {cpu_name()}, with the {instruction_set()} kernels. leadout's two texts were "
        f"{'identical' if same else 'NOT identical'}."
    )
    report.table(arguments.file.stem, rows, note)
    return same


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.race",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("data", type=Path, help="the folder with spec_bench.jsonl")
    add("file", type=Path, help="the GGUF file that every server runs")
    add("--llama-server", type=Path, help="llama.cpp's, built for this machine")
    add("--ik-server", type=Path, help="ik_llama.cpp's, built for this machine")
    add("--draft", default="auto", help="leadout's")
    add("--peer-draft", type=Path, help="a GGUF draft model for the peers")
    add("--prompts", type=int, default=60, help="from all of Spec-Bench's tasks in turn")
    add("--trials", type=int, default=3, help="other prompts, which choose each peer's settings")
    add("--tokens", type=int, default=128, help="the most in an answer")
    add("--threads", type=int, default=default_threads(), help="for every server")
    add("--json", type=Path, default=DEFAULT_WORK / "race.json", help="for every timing")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        return int(not race(arguments, stack, Report(arguments.json, vars(arguments))))


if __name__ == "__main__":
    sys.exit(main())
