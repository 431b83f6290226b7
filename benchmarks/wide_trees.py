"""Tokens a pass with no drafter, where rows are nearly free as on a GPU, replayed on the CPU.

Run it as `python -m benchmarks.wide_trees --model FILE --prompts spec_bench.jsonl`. The engine runs
on a simulated clock, so the figures are counts that do not depend on the machine. Lookup reads
nothing of the target but its answer, so its two sides replay that answer without the model.
"""

import argparse
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean, quantiles

import numpy as np

from leadout import LLM
from leadout.bench.prompts import choose_prompts
from leadout.bench.runs import messages
from leadout.bench.summary import loops
from leadout.loading.load import load_target
from leadout.logits import HostLogits
from leadout.model import Abilities, Model, Span
from leadout.settings import LoadSettings
from leadout.speculation.drafters.lookup import LookupDrafter
from leadout.speculation.drafters.protocol import Drafts
from leadout.speculation.drafters.recycling import RecyclingDrafter

ROW_COST = 0.001  # of a pass
SIDES = ("Lookup, one chain", "Lookup, a tree", "Lookup and recycling")


class FreeRows(Abilities):
    """A model on a simulated device, and that device's clock."""

    def __init__(self, model: Model, rows: int) -> None:
        self.vocab_size, self.context_length = model.vocab_size, model.context_length
        self.new_cache, self.forward = model.new_cache, model.forward
        self.tree_rows, self.now = rows, 0.0

    def forward_on_device(self, spans: Sequence[Span], pending: None) -> HostLogits:
        self.now += 1 + ROW_COST * sum(len(span.tokens) for span in spans)
        return HostLogits(self.forward(spans))


class Positions(list):
    """A cache that holds only each slot's position."""

    def keep(self, length: int, slots: Sequence[int] = ()) -> None:
        self[length:] = [self[slot] for slot in slots]


class Replay:
    """A model that predicts the next token of `text` at each position, whatever came before."""

    def __init__(self, model: Model) -> None:
        self.vocab_size, self.context_length = model.vocab_size, model.context_length
        self.text: list[int] = []

    def new_cache(self, source: Sequence[int]) -> Positions:
        return Positions()

    def forward(self, spans: Sequence[Span]) -> np.ndarray:
        (span,) = spans
        for parent in span.parents:
            span.cache.append(span.cache[parent] + 1 if parent >= 0 else 0)
        logits = np.zeros((span.scored, self.vocab_size), np.float32)
        for row, position in enumerate(span.cache[len(span.cache) - span.scored :]):
            logits[row, self.text[min(position + 1, len(self.text) - 1)]] = 1
        return logits


def tokens_a_pass(counts: Sequence[Sequence[int]]) -> list[float]:
    """For each side. A prompt's counts are its decoded tokens, then each side's passes."""
    tokens, *passes = map(sum, zip(*counts, strict=True))
    return [tokens / own for own in passes]


def mean_of_tasks(tasks: Sequence[Sequence[Sequence[int]]]) -> list[float]:
    return [*map(mean, zip(*map(tokens_a_pass, tasks), strict=True))]


def table_row(name: str, prompts: int, figures: Sequence[float]) -> str:
    gains = [f"{figures[-1] / other:.2f}×" for other in figures[:-1]]
    return f"| {' | '.join([name, str(prompts), *(f'{n:.2f}' for n in figures), *gains])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--weights", choices=("int8", "int4"))
    parser.add_argument("--prompts", type=Path, help="by default, the built-in ones")
    parser.add_argument("--limit", type=int, default=60)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    settings = LoadSettings(weights=arguments.weights, threads=arguments.threads)
    target, _ = load_target(arguments.model, settings)

    def engine(model: Model, *drafters: object) -> LLM:
        device = FreeRows(model, arguments.rows)
        return LLM(replace(target, model=device), Drafts(drafters, ""), lambda: device.now)

    replay, tokenizer = Replay(target.model), target.tokenizer
    both = engine(target.model, RecyclingDrafter(), LookupDrafter())
    chain, tree = engine(replay, LookupDrafter()), engine(replay, LookupDrafter())
    tasks: dict[str, list[list[int]]] = {}
    prompts = choose_prompts(arguments.prompts, limit=arguments.limit)
    for prompt in prompts:
        tokens = tokenizer.encode(tokenizer.render_chat(messages(prompt)), special_tokens=False)
        answer = both.generate(tokens, max_tokens=arguments.tokens)
        if loops(answer.token_ids) or len(answer.token_ids) < 2:
            continue
        replay.text = tokens + answer.token_ids
        runs = [
            chain.generate(tokens, max_tokens=arguments.tokens, draft_length=arguments.rows - 1),
            tree.generate(tokens, max_tokens=arguments.tokens),
            answer,
        ]
        assert all(run.token_ids == answer.token_ids for run in runs)
        counts = [len(answer.token_ids) - 1, *(run.stats.target_calls for run in runs)]
        tasks.setdefault(prompt.category, []).append(counts)

    titles = ["Task", "Prompts", *SIDES, "Over the chain", "Over the tree"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for name, counts in tasks.items():
        print(table_row(name, len(counts), tokens_a_pass(counts)))
    used = sum(map(len, tasks.values()))
    print(table_row("Mean of the tasks", used, mean_of_tasks([*tasks.values()])))
    draw = random.Random(0).choices
    resampled = (mean_of_tasks([draw(t, k=len(t)) for t in tasks.values()]) for _ in range(1000))
    low, *_, high = quantiles((figures[-1] / figures[0] for figures in resampled), n=40)
    print(
        f"\nGreedy, {arguments.rows} rows. The gain over the chain has a 95% interval of {low:.2f} "
        f"to {high:.2f}. Left out: {len(prompts) - used} answers that loop or end at once."
    )


if __name__ == "__main__":
    main()
