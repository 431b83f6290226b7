"""leadout beside llama.cpp, transformers and CTranslate2: same prompts, threads and weights."""

import argparse
import gc
import json
from collections.abc import Sequence
from pathlib import Path

import leadout
from benchmarks.peers import passes
from benchmarks.peers.conversion import DEFAULT_WORK, GGUF_TYPES, gguf_file
from benchmarks.peers.race import leadout_writers, race, report_race
from benchmarks.peers.report import Report, progress
from leadout.checkpoints import open_checkpoint
from leadout.kernels.cpu import instruction_set
from leadout.loading.load import load_target
from leadout.machine import default_threads
from leadout.settings import LoadSettings

PARTS = (*GGUF_TYPES, "transformers", "t5-float32", "t5-int8")
OWN_WEIGHTS = {"Q8_0": "int8", "Q4_0": "int4"}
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


def against_llama_cpp(kind: str, arguments: argparse.Namespace, report: Report) -> None:
    import llama_cpp

    from benchmarks.peers.llama_cpp_model import LlamaCppModel
    from benchmarks.peers.llama_cpp_peer import LlamaCppPeer

    threads, name = arguments.threads, Path(arguments.model).name
    prompts = spec_bench_prompts(arguments, arguments.prompts)
    file = gguf_file(arguments.model, kind, arguments.work)
    weights = OWN_WEIGHTS.get(kind) if arguments.own_weights else None
    target, drafts = load_target(
        arguments.model if weights else file, LoadSettings(weights=weights, threads=threads)
    )
    context = max(*map(len, prompts), passes.CONTEXT, arguments.prefill) + arguments.tokens + 32

    def both_ways(file: Path) -> dict[str, LlamaCppModel]:
        labels = {"llama.cpp": False, "llama.cpp, flash attention": True}
        return {label: LlamaCppModel(file, threads, context, on) for label, on in labels.items()}

    models = both_ways(file)
    scorers: dict[str, passes.Scorer] = {"leadout": passes.LeadoutScorer(target.model), **models}
    prefill = {label: passes.prefill_seconds(s, arguments.prefill) for label, s in scorers.items()}
    costs = passes.pass_seconds(scorers, arguments.repeats)
    report.table(
        f"{name} in {kind}: milliseconds a pass, and prefill",
        [
            {"Engine": label}
            | passes.in_milliseconds(costs[label])
            | {"Prefill, tokens/s": f"{arguments.prefill / prefill[label]:.0f}"}
            for label in scorers
        ],
        f"Passes follow {passes.CONTEXT} tokens and score every row; medians of "
        f"{arguments.repeats}. The prefill is one run of {arguments.prefill} tokens, on which "
        f"leadout is {min(prefill[label] for label in models) / prefill['leadout']:.2f}× as fast "
        "as the better of llama.cpp's.",
    )
    if not arguments.prompts:
        return

    best = min(models, key=lambda label: costs[label][1] + costs[label][4])
    small = both_ways(gguf_file(arguments.draft, arguments.llama_cpp_draft, arguments.work))
    small_costs = passes.pass_seconds(small, arguments.repeats, rows=[1])
    best_small = min(small, key=lambda label: small_costs[label][1])
    peer = LlamaCppPeer(models[best], small[best_small], costs[best], small_costs[best_small][1])
    llm = leadout.LLM(target, drafts.load(arguments.draft))
    title = f"{name} in {kind}: decoding beside llama.cpp"
    engines = {"leadout": leadout_writers(llm), "llama.cpp": peer.writers()}
    answers = race(title, engines, prompts, arguments.tokens, report)
    note = (
        f"{conditions(llm, prompts, threads)} "
        f"{f'It quantizes to {weights} itself' if weights else 'Both read the same GGUF file'}. "
        f"llama-cpp-python {llama_cpp.__version__}, flash attention "
        f"{'on' if models[best].flash_attention else 'off'}, draft in {arguments.llama_cpp_draft}; "
        f"tuned in hindsight, ending at {peer.settings['prompt lookup']} for lookup, and "
        f"{peer.settings['draft model']} for the draft model."
    )
    report_race(title, answers, note, report)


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
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="a GGUF type means llama.cpp")
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="the target")
    add("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for every engine")
    add("--prompts", type=int, default=6, help="for llama.cpp; 0 measures only the passes")
    add("--tokens", type=int, default=64, help="the most in an answer")
    add("--longest-prompt", type=int, default=400, help="a task with none gives its shortest")
    add("--prefill", type=int, default=512, help="tokens in the timed prefill")
    add("--repeats", type=int, default=3, help="of each timed pass")
    add("--own-weights", action="store_true", help="leadout's int8 and int4, not the GGUF file")
    add("--llama-cpp-draft", choices=GGUF_TYPES, default="Q8_0", help="its draft's type")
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
        if part in GGUF_TYPES:
            against_llama_cpp(part, arguments, report)
        elif part == "transformers":
            against_transformers(arguments, report)
        else:
            against_ctranslate2(part.removeprefix("t5-"), arguments, report)
        gc.collect()


if __name__ == "__main__":
    main()
