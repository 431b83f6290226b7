"""The time to verify an answer from its receipt, relative to generating it without drafts."""

import argparse
import time
from collections import Counter
from pathlib import Path

import leadout
from benchmarks.peers.conversion import DEFAULT_WORK
from benchmarks.peers.report import Report, progress
from leadout.bench.prompts import BUILT_IN


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.verify",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--model", required=True, help="such as a Q4_K_M file")
    add("--tokens", type=int, default=512, help="in each answer")
    add("--prompts", type=int, default=2, help="of the built-in ones, for each temperature")
    add("--threads", type=int, help="by default, all")
    add("--device", help="by default, as leadout chooses")
    add("--json", type=Path, default=DEFAULT_WORK / "verify.json", help="for the figures")
    return parser.parse_args()


def measure(llm: leadout.LLM, prompt: str, tokens: int, temperature: float) -> Counter[str]:
    """Seconds for each side, from an empty cache."""
    settings = {"temperature": temperature, "seed": 1, "max_tokens": tokens, "ignore_eos": True}
    llm.clear_cache()
    start = time.perf_counter()
    out = llm.chat([{"role": "user", "content": prompt}], speculate=False, receipt=True, **settings)
    generating = time.perf_counter() - start
    llm.clear_cache()
    start = time.perf_counter()
    report = leadout.verify(out, llm)
    verifying = time.perf_counter() - start
    if not report or len(out.token_ids) != tokens:
        raise SystemExit(f"the answer has {len(out.token_ids)} tokens, and {report}")
    return Counter(generating=generating, verifying=verifying)


def main() -> None:
    arguments = parse_arguments()
    report = Report(arguments.json, vars(arguments))
    llm = leadout.load(arguments.model, None, threads=arguments.threads, device=arguments.device)
    # A warm-up, so that neither side pays for paging in the weights.
    measure(llm, "Hello", 8, 0)
    prompts, rows = BUILT_IN[: arguments.prompts], []
    for temperature in 0, 0.8:
        seconds = Counter[str]()
        for prompt in prompts:
            seconds += measure(llm, prompt.text, arguments.tokens, temperature)
            progress(f"temperature {temperature}: {prompt.id}")
        rows.append(
            {
                "Temperature": temperature,
                "Generating, s": f"{seconds['generating'] / len(prompts):.2f}",
                "Verifying, s": f"{seconds['verifying'] / len(prompts):.2f}",
                "Ratio": f"{seconds['generating'] / seconds['verifying']:.2f}×",
            }
        )
    report.table(
        f"Verifying {arguments.tokens} tokens: {Path(arguments.model).name}",
        rows,
        f"Means over {len(prompts)} prompts, with the model loaded. Both sides include the "
        "prompt's prefill, and verifying includes hashing the model's files afresh.",
    )


if __name__ == "__main__":
    main()
