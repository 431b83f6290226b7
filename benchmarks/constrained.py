"""JSON to a schema: speculative decoding over plain decoding with the same schema.

The tasks are model-written, and were fixed before any was timed.
"""

import argparse
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jsonschema

from benchmarks.peers.conversion import DEFAULT_WORK
from benchmarks.peers.report import Report, progress
from leadout import LLM
from leadout.bench.runs import Pair, Run, timed_pair, timed_run
from leadout.bench.summary import speedup
from leadout.constraints.compiler import ConstraintCompiler
from leadout.files import Prompt
from leadout.loading.load import load_target
from leadout.settings import WEIGHTS, LoadSettings, Settings

TASKS = Path(__file__).with_name("constrained.json")


@dataclass(frozen=True)
class Answer:
    task: str
    pair: Pair
    forced: int
    valid: bool


def is_valid(run: Run, schema: Mapping[str, Any]) -> bool:
    try:
        jsonschema.validate(json.loads(run.text), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def row(name: str, answers: Sequence[Answer]) -> dict[str, object]:
    pairs, count = [answer.pair for answer in answers], len(answers)
    tokens = sum(len(pair.plain.token_ids) for pair in pairs)
    passes = sum(len(pair.speculative.chunks) for pair in pairs)
    ratio = speedup(pairs)
    assert ratio is not None
    interval = "" if ratio.low is None or count < 5 else f" ({ratio.low:.2f}–{ratio.high:.2f})"
    return {
        "Task": name,
        "Speed-up": f"{ratio.value:.2f}×{interval}",
        "Tokens": tokens,
        "Unforced": f"{1 - sum(answer.forced for answer in answers) / tokens:.0%}",
        "Tokens a pass": f"{tokens / passes:.1f}",
        "Valid": f"{sum(answer.valid for answer in answers)} of {count}",
        "Identical": f"{sum(pair.first_difference is None for pair in pairs)} of {count}",
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.constrained",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="the target")
    add("--weights", choices=WEIGHTS, help="quantize it")
    add("--draft", default="auto", help="none leaves only the forced tokens")
    add("--prompts", type=int, default=12, help="taken from the tasks in turn; there are 60")
    add("--max-tokens", type=int, default=400, help="an answer that this cuts off is invalid")
    add("--threads", type=int, help="by default, all")
    add("--json", type=Path, default=DEFAULT_WORK / "constrained.json", help="for the figures")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    report = Report(arguments.json, vars(arguments))
    loading = LoadSettings(weights=arguments.weights, threads=arguments.threads)
    target, drafts = load_target(arguments.model, loading)
    llm = LLM(target, drafts.load(None if arguments.draft == "none" else arguments.draft))
    compiler = ConstraintCompiler(target.tokenizer, target.model.vocab_size, target.rules.end)
    tasks = json.loads(TASKS.read_text(encoding="utf-8"))
    turns = zip(*([(task, text) for text in task["inputs"]] for task in tasks), strict=True)
    chosen = [job for turn in turns for job in turn][: arguments.prompts]

    # A warm-up, so that neither side pays for compiling a schema or for paging in the weights.
    for task in tasks:
        llm.generate("Hello", json_schema=task["schema"], max_tokens=1)
    timed_run(llm, Prompt(1, text="Describe a town as JSON."), json_schema={}, max_tokens=24)

    answers = []
    for turn, (task, text) in enumerate(chosen):
        schema, prompt = task["schema"], Prompt(1, text=f"{task['instruction']}\n\n{text}")
        # Each task sees both orders of the two sides.
        order = turn + turn // len(tasks)
        pair = timed_pair(llm, prompt, order, json_schema=schema, max_tokens=arguments.max_tokens)
        constraint = compiler.compile(
            Settings(json_schema=schema), 0, target.tokenizer.vocabulary.space_prefix
        )
        assert constraint is not None
        tokens = pair.plain.token_ids
        # The end token counts as forced, as nothing else may follow the closing brace.
        forced = sum(bool(constraint.forced(tokens[:n])) for n in range(len(tokens)))
        forced += pair.plain.finish_reason == "stop"
        valid = is_valid(pair.plain, schema) and is_valid(pair.speculative, schema)
        answers.append(Answer(task["name"], pair, forced, valid))
        progress(f"{turn + 1} of {len(chosen)}: {pair.speculative.text}")

    names = dict.fromkeys(answer.task for answer in answers)
    rows = [row(name, [answer for answer in answers if answer.task == name]) for name in names]
    report.table(
        f"JSON to a schema: {Path(arguments.model).name}",
        [*rows, row("All", answers)],
        f"Greedy, with the draft {llm.draft}. Decoding time, the draft's prefill included; the "
        "sides alternate. Brackets hold 95% bootstrap intervals.",
    )


if __name__ == "__main__":
    main()
