"""What a decoding step costs outside its passes, on a one-layer toy model whose passes are tiny.

Run it as `python -m benchmarks.step_cost --beside CHECKOUT`, where CHECKOUT is another copy of
leadout with its own `.venv`. The two take turns, so a slow spell of the machine falls on both.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

PROMPT = [3 + 37 * n * n % 297 for n in range(40)]
TOKENS = 200
# Each is the draft and the settings. "model" is a toy that mostly agrees with the target.
CASES = {
    "plain": (None, {}),
    "plain, sampled": (None, {"temperature": 1.0}),
    "six drafts from a model": ("model", {"draft_length": 6}),
    "the same, sampled": ("model", {"draft_length": 6, "temperature": 1.0}),
    "planned, with a model": ("model", {}),
    "planned, with no drafter": ("auto", {}),
}


def serve(folder: Path) -> None:
    """Answer each case's name with its figures. This runs in either checkout, so it keeps to the
    documented interface."""
    import leadout

    load = partial(leadout.load, folder / "target", threads=1)
    llms = {None: load(None), "auto": load("auto")}
    llms["model"] = load(folder / "draft", draft_weights="stored")
    for line in sys.stdin:
        name, count_calls = json.loads(line)
        draft, settings = CASES[name]
        llms[draft].clear_cache()
        stream = llms[draft].generate(
            PROMPT, max_tokens=TOKENS, ignore_eos=True, seed=1, stream=True, **settings
        )
        next(stream), next(stream)  # both models have now read the prompt
        events: list[str] = []
        sys.setprofile((lambda _, e, __, add=events.append: add(e)) if count_calls else None)
        start = time.thread_time()
        steps = len([*stream])
        seconds = time.thread_time() - start
        sys.setprofile(None)
        figures = {"seconds": seconds / steps, "calls": events.count("call") / steps}
        print(json.dumps(figures | {"tokens": stream.result().token_ids}), flush=True)


class Checkout:
    def __init__(self, python: str | Path, folder: str) -> None:
        command = [python, "-P", __file__, "--serve", folder]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)

    def run(self, case: str, count_calls: bool = False) -> dict:
        print(json.dumps([case, count_calls]), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def compare(sides: list[Checkout], case: str, rounds: int) -> str:
    timings: list[list[float]] = [[] for _ in sides]
    for turn in range(1 + rounds):
        for index in range(len(sides))[:: 1 if turn % 2 else -1]:
            timings[index].append(sides[index].run(case)["seconds"])
    counted = [side.run(case, count_calls=True) for side in sides]
    if any(result["tokens"] != counted[0]["tokens"] for result in counted):
        raise SystemExit(f"the checkouts wrote different tokens for {case}")
    seconds = [median(own[1:]) for own in timings]  # the first round only warms up
    cells = [f"{s * 1e6:.0f} µs, {c['calls']:.0f}" for s, c in zip(seconds, counted, strict=True)]
    ratios = [f"{other / seconds[0]:.2f}" for other in seconds[1:]]
    return f"| {' | '.join([case, *cells, *ratios])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", type=Path, help="another checkout, with a .venv")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(arguments.serve)
    from tests.support.tiny_models import write_llama

    with tempfile.TemporaryDirectory() as folder:
        write_llama(Path(folder, "target"), num_hidden_layers=1)
        write_llama(Path(folder, "draft"), num_hidden_layers=1, noise=0.05)
        sides, titles = [Checkout(sys.executable, folder)], ["Step", "This checkout"]
        if arguments.beside:
            sides.append(Checkout(arguments.beside / ".venv/bin/python", folder))
            titles += [arguments.beside.name, "Times less"]
        print("CPU time and Python calls for a step, with its passes, on one thread.\n")
        print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
        for case in CASES:
            print(compare(sides, case, arguments.rounds), flush=True)
        for side in sides:
            side.process.communicate()
    return None


if __name__ == "__main__":
    main()
