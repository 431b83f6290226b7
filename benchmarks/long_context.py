"""Prefill and plain decoding in a long context, beside another checkout of leadout.

The prompt grows with each request, as an agent's does, and the prefix cache keeps what came before.
The checkouts take turns at each request, so a slow spell of the machine falls on both.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from statistics import median

PIECE = 576  # tokens that a request adds: four whole passes of a prefill
STEPS, TURNS = 16, 5  # of decoding, after the whole prompt


def serve(model: str, text: Path, threads: int) -> None:
    """Time each request. This runs in either checkout, so it keeps to the documented interface."""
    import leadout

    llm = leadout.load(model, None, threads=threads)
    tokens = llm.encode(text.read_text(encoding="utf-8"))
    llm.generate(tokens[:200], max_tokens=2)  # reads the weights for the first time
    llm.clear_cache()
    for line in sys.stdin:
        length, steps = json.loads(line)
        prompt = list(islice(cycle(tokens), length))
        start = time.perf_counter()
        stream = llm.generate(
            prompt, max_tokens=1 + steps, temperature=0, ignore_eos=True, logprobs=0, stream=True
        )
        next(stream)
        first = time.perf_counter()
        list(stream)
        figures = {"prefill": first - start, "decode": time.perf_counter() - first}
        result = stream.result()
        print(json.dumps(figures | {"answer": repr(result.logprobs)}), flush=True)


class Checkout:
    def __init__(self, python: str | Path, arguments: argparse.Namespace) -> None:
        flags = [arguments.model, arguments.text, "--threads", str(arguments.threads), "--serve"]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            [python, "-P", __file__, *flags], stdin=pipe, stdout=pipe, text=True
        )
        self.python = python
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.request(1, 0, "prefill")  # waits until the model is loaded
        self.seconds.clear()

    def request(self, length: int, steps: int, phase: str) -> str:
        print(json.dumps([length, steps]), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise SystemExit(f"{self.python} stopped with the error above")
        figures = json.loads(line)
        self.seconds[phase].append(figures[phase])
        return figures["answer"]


def print_row(name: str, rates: list[float]) -> None:
    cells = [f"{rate:.1f}" for rate in rates] + [f"{rates[0] / rate:.2f}×" for rate in rates[1:]]
    print(f"| {' | '.join([name, *cells])} |")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_context", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="a file for the prompt, repeated if it is short")
    parser.add_argument("--beside", type=Path, help="another checkout, with a .venv")
    parser.add_argument("--tokens", type=int, default=6000, help="in the whole prompt")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    if arguments.serve:
        return serve(arguments.model, arguments.text, arguments.threads)

    sides, titles = [Checkout(sys.executable, arguments)], ["Tokens a second", "This checkout"]
    if arguments.beside:
        sides.append(Checkout(arguments.beside / ".venv/bin/python", arguments))
        titles += [arguments.beside.name, "Over it"]
    tokens = arguments.tokens
    lengths = [*range(PIECE, tokens, PIECE), tokens]
    requests = [(n, 0, "prefill") for n in lengths] + [(tokens, STEPS, "decode")] * TURNS
    for turn, request in enumerate(requests):
        if len({side.request(*request) for side in sides[:: 1 if turn % 2 else -1]}) > 1:
            raise SystemExit(f"the checkouts' answers differ after {request[0]} tokens")
    for side in sides:
        side.process.communicate()

    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for count in sorted({1, len(lengths)}):
        length = lengths[count - 1]
        rates = [length / sum(side.seconds["prefill"][:count]) for side in sides]
        print_row(f"Prefill of {length:,}", rates)
    print_row("Decoding after it", [STEPS / median(side.seconds["decode"]) for side in sides])
    return None


if __name__ == "__main__":
    main()
