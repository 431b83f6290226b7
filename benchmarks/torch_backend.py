"""The torch backend on the CPU beside transformers' `generate`, plain and with the same draft.

Run it as `python -m benchmarks.torch_backend`.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

import leadout
from benchmarks.peers.conversion import DEFAULT_WORK
from benchmarks.peers.race import Answer, Writer, race
from benchmarks.peers.report import Report
from benchmarks.peers.transformers_peer import load
from leadout.loading.load import load_target
from leadout.machine import default_threads
from leadout.settings import LoadSettings

# The first warms the engines up. They are short, since torch reads a prompt slowly in bfloat16.
QUESTIONS = (
    "Say hello.",
    "Why is the sky blue?",
    "Write a Python function that reverses a list.",
    "What is 17 times 23? Show the steps.",
    "Write a short story about a lighthouse.",
    "How do I boil an egg?",
    "Explain what a hash table is.",
)


def writer(module: Any, **options: Any) -> Writer:
    def write(prompt: Sequence[int], max_tokens: int) -> Answer:
        ids, start = torch.tensor([prompt]), time.perf_counter()
        output = module.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, **options
        )
        return Answer(output[0, len(prompt) :].tolist(), time.perf_counter() - start)

    return write


def leadout_writer(llm: leadout.LLM) -> Writer:
    def write(prompt: Sequence[int], max_tokens: int) -> Answer:
        llm.clear_cache()
        start = time.perf_counter()
        return Answer(
            llm.generate(prompt, max_tokens=max_tokens).token_ids, time.perf_counter() - start
        )

    return write


def rate(answers: Sequence[Answer]) -> float:
    return sum(len(a.token_ids) for a in answers) / sum(a.decode_seconds for a in answers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=("stored", "float32"), default="stored")
    parser.add_argument("--prompts", type=int, choices=range(1, len(QUESTIONS)), default=2)
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--drop-in", action="store_true", help="time custom_generate too")
    parser.add_argument("--out", type=Path, default=DEFAULT_WORK / "torch_backend.json")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    cache = "f32" if arguments.dtype == "float32" else "f16"
    settings = LoadSettings(backend="torch", cache=cache, threads=arguments.threads)
    target, drafts = load_target(arguments.model, settings)
    llm, dtype = leadout.LLM(target, drafts.load(arguments.draft)), target.model.module.dtype
    module, draft = load(arguments.model, dtype), load(arguments.draft, dtype)
    ours = {"load": leadout_writer(llm)}
    if arguments.drop_in:
        drop_in = leadout.custom_generate
        ours["custom_generate"] = writer(module, assistant_model=draft, custom_generate=drop_in)
    theirs = {"plain": writer(module), "assisted": writer(module, assistant_model=draft)}

    # An empty system turn keeps the template from adding its own.
    chats = (
        [{"role": "system", "content": ""}, {"role": "user", "content": question}]
        for question in QUESTIONS[: arguments.prompts + 1]
    )
    text = target.tokenizer
    prompts = [text.encode(text.render_chat(chat), special_tokens=False) for chat in chats]
    report = Report(arguments.out, vars(arguments))
    title = f"{Path(arguments.model).name}: the torch backend beside transformers"
    engines = {"leadout": ours, "transformers": theirs}
    answers = race(title, engines, prompts, arguments.tokens, report)
    plain, assisted = answers["transformers", "plain"], answers["transformers", "assisted"]
    rows = [
        {
            "Engine": " ".join(key),
            "Tokens/s": f"{rate(own):.2f}",
            "Over transformers plain": f"{rate(own) / rate(plain):.2f}×",
            "On its worst prompt": f"{min(rate([a]) / rate([b]) for a, b in pairs):.2f}×",
            "Over transformers assisted": f"{rate(own) / rate(assisted):.2f}×",
            "Same text": f"{sum(a.token_ids == b.token_ids for a, b in pairs)} of {len(own)}",
        }
        for key, own in answers.items()
        for pairs in [list(zip(own, plain, strict=True))]
    ]
    report.table(
        title,
        rows,
        f"End to end, with the prompt's reading; greedy; {arguments.prompts} prompts, up to "
        f"{arguments.tokens} tokens each; {arguments.threads} threads; the target in {dtype} on "
        f"both sides; transformers {transformers.__version__}, torch {torch.__version__}. "
        f"leadout's load drafts with {llm.draft}; the rest with the same model in {dtype}.",
    )


if __name__ == "__main__":
    main()
