"""leadout beside transformers and CTranslate2: same prompts, threads and weights."""

import argparse
import gc
import json
from collections.abc import Sequence
from pathlib import Path

import leadout
from benchmarks.peers.conversion import DEFAULT_WORK
from benchmarks.peers.race import leadout_writers, race, report_race
from benchmarks.peers.report import Report, progress
from leadout.checkpoints import open_checkpoint
from leadout.kernels.cpu import instruction_set
from leadout.machine import default_threads

PARTS = ("transformers", "t5-float32", "t5-int8")
TASKS = ("chat", "translation", "math_reasoning", "qa", "summarization", "rag")
WARM_UP = "Describe how bread is made, step by step."


def spec_bench_prompts(arguments: argparse.Namespace, count: int) -> list[list[int]]:
    """A warm-up, then the tasks in turn: those that fit in file order, then the shortest."""
    tokenizer = open_checkpoint(arguments.model).tokenizer()

    def encode(question: str) -> list[int]:
        text = tokenizer.render_chat([{"role": "user", "content": question}])
        return tokenizer.encode(text, special_tokens=False)

    by_task: dict[str, list[list[int]]] = {task: [] for task in TASKS}
    for line in (arguments.data / "spec_bench.jsonl").read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        by_task.get(row["category"], by_task["chat"]).append(encode(row["turns"][0]))
    for prompts in by_task.values():
        prompts.sort(key=lambda prompt: max(len(prompt), arguments.longest_prompt))
    in_turn = [prompt for turn in zip(*by_task.values(), strict=False) for prompt in turn]
    return [encode(WARM_UP), *in_turn[:count]]


def conditions(llm: leadout.LLM, prompts: Sequence[Sequence[int]], threads: int) -> str:
    lengths = [len(prompt) for prompt in prompts[1:]]
    return (
        f"Prompts of {min(lengths)} to {max(lengths)} tokens; {threads} threads. leadout runs its "
        f"{instruction_set()} kernels and drafts with {llm.draft}."
    )


def against_transformers(arguments: argparse.Namespace, report: Report) -> None:
    from benchmarks.peers.transformers_peer import TransformersPeer

    threads, prompts = (
        arguments.threads,
        spec_bench_prompts(arguments, arguments.transformers_prompts),
    )
    peer = TransformersPeer(
        arguments.model, arguments.draft, threads, arguments.transformers_lookup
    )
    llm = leadout.load(arguments.model, arguments.draft, threads=threads)
    title = f"{Path(arguments.model).name}: decoding beside transformers"
    engines = {"leadout": leadout_writers(llm), "transformers": peer.writers()}
    answers = race(title, engines, prompts, arguments.transformers_tokens, report)
    report_race(title, answers, f"{conditions(llm, prompts, threads)} {peer.settings}", report)


def against_ctranslate2(precision: str, arguments: argparse.Namespace, report: Report) -> None:
    from benchmarks.peers.ctranslate2_peer import CTranslate2Peer

    threads, model = arguments.threads, arguments.t5_model
    peer = CTranslate2Peer(model, precision, threads, arguments.work)
    weights = "int8" if precision == "int8" else None
    llm = leadout.load(model, arguments.t5_draft, weights=weights, threads=threads)
    lines = (arguments.data / "wmt14_en_de.jsonl").read_text(encoding="utf-8").splitlines()
    texts = [json.loads(line)["prompt"] for line in lines[: arguments.t5_prompts]]
    prompts = [llm.encode(text) for text in [f"translate English to German: {WARM_UP}", *texts]]
    title = f"{Path(model).name} in {precision}: decoding WMT14 beside CTranslate2"
    engines = {"leadout": leadout_writers(llm), "CTranslate2": {"plain": peer.write}}
    answers = race(title, engines, prompts, arguments.tokens, report)
    report_race(title, answers, f"{conditions(llm, prompts, threads)} {peer.settings}", report)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.peers",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("data", type=Path, help="the folder with spec_bench.jsonl and wmt14_en_de.jsonl")
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="the peers to run")
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="the target")
    add("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for every engine")
    add("--longest-prompt", type=int, default=400, help="a task with none gives its shortest")
    add("--transformers-prompts", type=int, default=3, help="from Spec-Bench")
    add("--transformers-tokens", type=int, default=32, help="the most in an answer")
    add("--transformers-lookup", type=int, default=2, help="tokens that its lookup drafts")
    add("--t5-model", default="google/flan-t5-large", help="the target beside CTranslate2")
    add("--t5-draft", default="auto", help="leadout's draft for it")
    add("--t5-prompts", type=int, default=6, help="from WMT14")
    add("--threads", type=int, default=default_threads(), help="for every engine")
    add("--work", type=Path, default=DEFAULT_WORK, help="for converted models")
    add("--json", type=Path, help="or else peers.json in the work folder")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    report = Report(arguments.json or arguments.work / "peers.json", vars(arguments))
    for part in arguments.parts:
        progress(f"{part}: loading")
        if part == "transformers":
            against_transformers(arguments, report)
        else:
            against_ctranslate2(part.removeprefix("t5-"), arguments, report)
        gc.collect()


if __name__ == "__main__":
    main()
