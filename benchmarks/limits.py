"""leadout at its edges: its best case, its worst, long texts and a busy machine."""

import argparse
import difflib
import gc
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import MappingProxyType
from typing import cast

import psutil

import leadout
from benchmarks.peers.conversion import DEFAULT_WORK, model_folder
from benchmarks.peers.report import Report, progress
from leadout.backends.native.model import NativeModel
from leadout.bench.costs import pass_costs
from leadout.bench.prompts import BUILT_IN, WARM_UP
from leadout.bench.runs import Pair, Run, timed_pair, timed_run
from leadout.bench.summary import speedup
from leadout.files import Prompt
from leadout.kernels.bandwidth import read_bandwidth
from leadout.loading.load import load_target
from leadout.machine import default_threads
from leadout.settings import WEIGHTS, LoadSettings
from tests.support.gguf_files import write_random_gguf

OLD_NAME, NEW_NAME = "calc", "subtotal"
EDITED_FILE = '''\
"""Prices for a small shop."""

import json

TAX_RATE = 0.2
FREE_SHIPPING = 50


def calc(items):
    total = 0
    for item in items:
        total += item["price"] * item["count"]
    return total


def load_items(path):
    with open(path) as file:
        return json.load(file)


def tax(items):
    amount = calc(items)
    return round(amount * TAX_RATE, 2)


def weight(items):
    grams = 0
    for item in items:
        grams += item["grams"] * item["count"]
    return grams


def shipping(items):
    if calc(items) >= FREE_SHIPPING:
        return 0
    if weight(items) > 2000:
        return 9
    return 4


def discount(items, code):
    rates = {"SPRING": 0.1, "STAFF": 0.25}
    if code not in rates:
        return 0
    return calc(items) * rates[code]


def describe(item):
    name = item["name"].title()
    return f"{item['count']} x {name}"


def receipt(items, code=None):
    lines = [describe(item) for item in items]
    due = calc(items) - discount(items, code)
    due += tax(items) + shipping(items)
    lines.append(f"Due: {due:.2f}")
    lines.append("Thank you for your order.")
    text = "\\n".join(lines)
    return text
'''
EDIT_REQUEST = (
    f"```python\n{EDITED_FILE}```\n\nRename the function `{OLD_NAME}` to `{NEW_NAME}` everywhere "
    "in this file. Change nothing else. Reply with the complete updated file only."
)
# Runs in a fresh interpreter, and prints the seconds that each stage took.
START_UP = """
import json, sys, time
launched, model, weights, threads, question = json.loads(sys.argv[1])
import leadout
from leadout.loading.load import load_target
from leadout.checkpoints.folder import FolderCheckpoint
from leadout.checkpoints.gguf_checkpoint import GgufCheckpoint
from leadout.settings import LoadSettings
seconds = {"Python and imports": time.time() - launched, "Tokenizers": 0.0}

def timed(stage, call):
    start, tokenizers = time.time(), seconds["Tokenizers"]
    result = call()
    spent = time.time() - start - (seconds["Tokenizers"] - tokenizers)
    seconds[stage] = seconds.get(stage, 0.0) + spent
    return result

for kind in FolderCheckpoint, GgufCheckpoint:
    kind.tokenizer = lambda self, read=kind.tokenizer: timed("Tokenizers", lambda: read(self))
settings = LoadSettings(weights=weights, threads=threads)
target, drafts = timed("Target", lambda: load_target(model, settings))
llm = timed("Draft", lambda: leadout.LLM(target, drafts.load("auto")))
messages = [{"role": "user", "content": question}]
stream = timed("Chat template", lambda: llm.chat(messages, stream=True))
timed("Prefill", lambda: next(stream))
print(json.dumps(seconds | {"To the first token": time.time() - launched}))
"""


def edit(arguments: argparse.Namespace, report: Report) -> None:
    llm = leadout.load(arguments.model, weights=arguments.weights, threads=arguments.threads)
    timed_run(llm, WARM_UP, max_tokens=16)
    prompt, most = Prompt(0, text=EDIT_REQUEST), arguments.edit_tokens
    runs = {
        "speculative, file in the prompt": timed_run(llm, prompt, max_tokens=most),
        "plain": timed_run(llm, prompt, max_tokens=most, speculate=False),
        "speculative, file also as `prediction`": timed_run(
            llm, prompt, max_tokens=most, prediction=EDITED_FILE
        ),
    }
    plain = runs["plain"]
    code = plain.text.split("```")[1].partition("\n")[2] if "```" in plain.text else plain.text
    before, after = EDITED_FILE.splitlines(), code.splitlines()
    matcher = difflib.SequenceMatcher(None, before, after, autojunk=False)
    changed = sum(max(b - a, d - c) for tag, a, b, c, d in matcher.get_opcodes() if tag != "equal")
    exact = code.strip() == EDITED_FILE.replace(OLD_NAME, NEW_NAME).strip()
    report.keep("edit: answer", plain.text)
    report.table(
        f"Renaming a function in a {len(before)}-line file, {target_name(arguments)}",
        [
            {
                "Decoding": name,
                "Tokens/s": f"{tokens_per_second([run]):.1f}",
                "Over plain": f"{plain.decode_seconds / run.decode_seconds:.2f}×",
                "Tokens a pass": f"{run.decode_tokens / (len(run.chunks) - 1):.1f}",
                "Same text": "yes" if run.token_ids == plain.token_ids else "NO",
            }
            for name, run in sorted(runs.items(), key=lambda item: item[0] != "plain")
        ],
        f"One run each, of {len(plain.token_ids)} tokens. The rename touches "
        f"{EDITED_FILE.count(OLD_NAME)} lines; the model changed {changed}, and its file is "
        f"{'' if exact else 'not '}exactly the one asked for. Drafts: {llm.draft}.",
    )


def worst(arguments: argparse.Namespace, report: Report) -> None:
    rows = []
    with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
        useless = Path(folder) / "random.gguf"
        write_random_gguf(model_folder(arguments.small_model), useless)
        drafts: dict[str, str | Path] = {"random weights, the target's shape": useless}
        for name, draft in (drafts | {"the default": "auto"}).items():
            llm = leadout.load(arguments.small_model, draft, threads=arguments.threads)
            settings = {"temperature": 1.5, "max_tokens": arguments.worst_tokens}
            timed_run(llm, WARM_UP, speculate=False, max_tokens=4)
            pairs = [
                timed_pair(llm, BUILT_IN[turn // 2 % len(BUILT_IN)], turn, **settings)
                for turn in range(arguments.worst_pairs)
            ]
            chunks = [chunk for pair in pairs for chunk in pair.speculative.chunks]
            same = sum(pair.first_difference is None for pair in pairs)
            rows.append(
                {
                    "Draft": name if draft is useless else f"{name} ({llm.draft})",
                    "End to end, over plain": end_to_end(pairs),
                    "Tokens": sum(len(chunk.token_ids) for chunk in chunks),
                    "Drafted": sum(chunk.drafted for chunk in chunks),
                    "Accepted": sum(chunk.accepted for chunk in chunks),
                    "Same text": f"{same} of {len(pairs)}",
                }
            )
    report.table(
        f"The worst case: {Path(arguments.small_model).name} at temperature 1.5",
        rows,
        f"Alternating answers of up to {arguments.worst_tokens} tokens, starting with a planner "
        "that has learnt nothing; brackets hold 95% bootstrap intervals.",
    )


def context(arguments: argparse.Namespace, report: Report) -> None:
    llm, model = load_with_model(arguments.model, arguments.weights, arguments.threads)
    text = llm.encode((arguments.data / "lm1b.txt").read_text(encoding="utf-8")[:100_000])
    count, rows = arguments.context_new_tokens, []
    for length in (64, arguments.context_tokens):
        llm.generate(text[:length], max_tokens=1, speculate=False)  # the next call reuses this
        bandwidth = read_bandwidth(model.kernels.cpu)
        answer = llm.generate(text[:length], min_tokens=count, max_tokens=count, speculate=False)
        bandwidth = max(bandwidth, read_bandwidth(model.kernels.cpu))
        cache_bytes = (answer.stats.prompt_tokens + count // 2) * model.cache_bytes_per_token
        allowed = (model.pass_bytes + cache_bytes) / bandwidth
        measured = answer.stats.decode_seconds / answer.stats.target_calls
        rows.append(
            {
                "Context": answer.stats.prompt_tokens,
                "Weights, MB": f"{model.pass_bytes / 1e6:.0f}",
                "Cache, MB": f"{cache_bytes / 1e6:.0f}",
                "Bandwidth, GB/s": f"{bandwidth / 1e9:.1f}",
                "ms a token that the bytes allow": f"{1e3 * allowed:.1f}",
                "ms a token": f"{1e3 * measured:.1f}",
                "Over the limit": f"{measured / allowed - 1:+.0%}",
            }
        )
    report.table(
        f"Plain decoding by context, {target_name(arguments)}",
        rows,
        f"{count} new tokens. Bandwidth is the best read probe just before and just after them.",
    )


def creep(arguments: argparse.Namespace, report: Report) -> None:
    llm, model = load_with_model(arguments.small_model, None, arguments.threads)
    prompt = llm.encode("The history of the town, from its founding to the present day:")
    quarter, rows = arguments.creep_tokens // 4, []
    for speculate in (False, True):
        llm.clear_cache()
        count = 4 * quarter + 2  # the last mark comes before the answer ends
        stream = llm.generate(
            prompt,
            stream=True,
            temperature=0.8,
            seed=1,
            min_tokens=count,
            max_tokens=count,
            speculate=speculate,
        )
        marks: list[tuple[int, float, int]] = []  # tokens written, the time, resident bytes
        written = 0
        for chunk in stream:
            written += len(chunk.token_ids)
            if written > len(marks) * quarter and len(marks) <= 4:
                marks.append((written, time.perf_counter(), psutil.Process().memory_info().rss))
        for (start, began, _), (end, ended, resident) in itertools.pairwise(marks):
            middle = len(prompt) + (start + end) // 2
            fresh = "" if speculate else f"{1e3 * pass_costs(model, (), middle, rounds=25)[1]:.1f}"
            cache_growth = (end - marks[0][0]) * model.cache_bytes_per_token
            rows.append(
                {
                    "Decoding": "speculative" if speculate else "plain",
                    "Tokens": f"{start}–{end}",
                    "ms a token": f"{1e3 * (ended - began) / (end - start):.1f}",
                    "ms for a fresh pass at that context": fresh,
                    "Resident, MB": f"{resident / 1e6:.0f}",
                    "Growth, MB": f"{(resident - marks[0][2]) / 1e6:.1f}",
                    "The target's cache explains, MB": f"{cache_growth / 1e6:.1f}",
                }
            )
    report.table(
        f"Time and memory over one long answer, {Path(arguments.small_model).name}",
        rows,
        f"Temperature 0.8; drafts: {llm.draft}. A fresh pass is the model alone, without sampling, "
        "on a new cache as long as the middle of that quarter. Growth is since the first token.",
    )


def neighbour(arguments: argparse.Namespace, report: Report) -> None:
    many, count = arguments.threads, arguments.neighbour_tokens
    llms = {n: leadout.load(arguments.small_model, None, threads=n) for n in {1, many}}
    runs: dict[tuple[int, bool], list[Run]] = {
        (threads, busy): [] for busy in (False, True) for threads in sorted(llms)
    }
    for _ in range(arguments.repeats):
        for (threads, busy), own in runs.items():
            with busy_process() if busy else nullcontext():
                own.append(timed_run(llms[threads], WARM_UP, min_tokens=count, max_tokens=count))
    alone = tokens_per_second(runs[1, False])
    report.table(
        f"Beside one busy process, {Path(arguments.small_model).name}",
        [
            {
                "Threads": threads,
                "Machine": "one busy process" if busy else "quiet",
                "Tokens/s": f"{tokens_per_second(own):.1f}",
                "Over one quiet thread": f"{tokens_per_second(own) / alone:.2f}×",
            }
            for (threads, busy), own in runs.items()
        ],
        f"Plain decoding on {default_threads()} cores; {arguments.repeats} alternating answers of "
        f"{count} tokens.",
    )


def startup(arguments: argparse.Namespace, report: Report) -> None:
    def start() -> dict[str, float]:
        job = [time.time(), arguments.model, arguments.weights, arguments.threads, WARM_UP.text]
        output = subprocess.check_output([sys.executable, "-c", START_UP, json.dumps(job)])
        return cast(dict[str, float], json.loads(output))

    start()  # brings the files into the page cache
    runs = [start() for _ in range(arguments.repeats)]
    report.table(
        f"Seconds from the start of the process to the first token, {target_name(arguments)}",
        [{stage: f"{statistics.median(run[stage] for run in runs):.2f}" for stage in runs[0]}],
        f"Files cached, the default draft, a one-line question; medians of {len(runs)}.",
    )


@contextmanager
def busy_process() -> Iterator[None]:
    # It ends by itself if this process is killed.
    spin = f"import os\nprint(flush=True)\nwhile os.getppid() == {os.getpid()}: sum(range(10**6))"
    with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            process.stdout.readline()
            yield
        finally:
            process.kill()


def load_with_model(
    name: str, weights: str | None, threads: int
) -> tuple[leadout.LLM, NativeModel]:
    target, drafts = load_target(name, LoadSettings(weights=weights, threads=threads))
    return leadout.LLM(target, drafts.load("auto")), cast(NativeModel, target.model)


def target_name(arguments: argparse.Namespace) -> str:
    return Path(arguments.model).name + (f" in {arguments.weights}" if arguments.weights else "")


def tokens_per_second(runs: Sequence[Run]) -> float:
    return sum(run.decode_tokens for run in runs) / sum(run.decode_seconds for run in runs)


def end_to_end(pairs: Sequence[Pair]) -> str:
    if (ratio := speedup(pairs, end_to_end=True)) is None:
        return "nothing was decoded"
    interval = "" if ratio.low is None else f" ({ratio.low:.3f}–{ratio.high:.3f})"
    return f"{ratio.value:.3f}×{interval}"


PARTS = MappingProxyType(
    {part.__name__: part for part in (edit, worst, context, creep, neighbour, startup)}
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.limits",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("data", type=Path, help="the folder that holds lm1b.txt")
    add("--parts", nargs="+", choices=PARTS, default=[*PARTS], help="what to measure")
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="edit, context, startup")
    add("--weights", choices=WEIGHTS, help="quantize --model")
    add("--small-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the other parts")
    add("--edit-tokens", type=int, default=600, help="the most in the edit's answer")
    add("--worst-pairs", type=int, default=20, help="alternations for each draft")
    add("--worst-tokens", type=int, default=64, help="the most in each of their answers")
    add("--context-tokens", type=int, default=4000, help="the long context")
    add("--context-new-tokens", type=int, default=32, help="timed after it")
    add("--creep-tokens", type=int, default=2000, help="the long answer")
    add("--neighbour-tokens", type=int, default=96, help="in each answer")
    add("--repeats", type=int, default=3, help="for neighbour and startup")
    add("--threads", type=int, default=default_threads(), help="for every part")
    add("--work", type=Path, default=DEFAULT_WORK, help="for temporary models")
    add("--json", type=Path, help="or else limits.json in the work folder")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    arguments.work.mkdir(parents=True, exist_ok=True)
    report = Report(arguments.json or arguments.work / "limits.json", vars(arguments))
    for name in arguments.parts:
        start = time.perf_counter()
        PARTS[name](arguments, report)
        gc.collect()
        progress(f"{name}: {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
