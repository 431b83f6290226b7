"""The cost of a model's own head: a draft token relative to a target pass, and its prefill."""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.peers.conversion import DEFAULT_WORK
from benchmarks.peers.report import Report, progress
from benchmarks.random_models import random_model
from leadout.backends.native.shortlist import FREQUENT
from leadout.bench.costs import measure_costs
from leadout.bench.passages import Drafting, Passage
from leadout.bench.runs import alternate
from leadout.cache.cached_tokens import CachedTokens, hidden_states_of
from leadout.cache.tokens import Tokens
from leadout.engine.inputs import Target
from leadout.loading.load import load_target
from leadout.machine import default_threads
from leadout.model import Model
from leadout.sampling.sampler import Sampler
from leadout.settings import LoadSettings, Settings
from leadout.speculation.drafters.protocol import DeclaredDrafter

SHAPE = "Qwen3.5-4B"
ANSWER = 16  # tokens
RARE_SHARE = 0.1  # of the text's tokens, which the head must then score beside the frequent ones


def random_passage(target: Target, length: int, temperature: float) -> Passage:
    """A synthetic text, since a model with random weights would write mostly rare tokens."""
    model, random, count = target.model, np.random.default_rng(0), length + ANSWER
    limits = np.where(random.random(count) < RARE_SHARE, model.vocab_size, FREQUENT)
    tokens = random.integers(np.minimum(limits, model.vocab_size)).tolist()
    settings = Settings(temperature=temperature)
    sampler = Sampler(settings, target.rules, model.vocab_size, length, ANSWER)
    states = hidden_states_of(model, tokens)
    return Passage(tokens[:length], [], tokens[length:], sampler, 0, states, model)


def model_prefill(model: Model, text: Passage) -> float:
    cache, start = CachedTokens(model, ()), time.perf_counter()
    while cache.missing(text.prompt):
        model.forward([cache.prefill(text.prompt)])
    return time.perf_counter() - start


def head_prefill(head: DeclaredDrafter, text: Passage) -> float:
    query, start = Drafting(head, text).queries(0)[0], time.perf_counter()
    while head.missing(Tokens.of(query.tokens), query.state):
        head.prefill(query)
    return time.perf_counter() - start


def measure(file: Path, arguments: argparse.Namespace) -> dict[str, str]:
    settings = LoadSettings(threads=arguments.threads)
    # With a head, the target runs its last layer for every token. So the baseline is a second copy.
    (target, loader), (plain, _) = (load_target(file, settings) for _ in range(2))
    if not (drafts := loader.load(arguments.draft)).drafters[-1].reads.hidden_layers:
        raise SystemExit(f"{file} has no head; name one with --draft")
    progress(drafts.description)
    model, head = target.model, drafts.drafters[-1]
    text = random_passage(target, arguments.prefill, arguments.temperature)
    costs = measure_costs(model, [head], [text], [1], rounds=5 * arguments.repeats)

    sides = [partial(model_prefill, each, text) for each in (plain.model, model)]
    sides.append(partial(head_prefill, head, text))
    rounds = [alternate(sides, turn) for turn in range(arguments.repeats)]
    own = statistics.median(its / alone for alone, _, its in rounds)
    added = statistics.median((read + its) / alone - 1 for alone, read, its in rounds)
    return {
        "File": file.stem,
        "Pass, ms": f"{costs.pass_seconds[1] * 1000:.1f}",
        "Draft token, ms": f"{costs.draft_seconds[0] * 1000:.2f}",
        "Draft token over a pass": f"{costs.c():.3f}",
        "Head's bytes over a pass's": f"{drafts.weight_bytes / model.pass_bytes:.3f}",
        "Head's prefill over the model's": f"{own:.3f}",
        "With what it adds to the model's": f"{added:.3f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.head_cost",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("model", nargs="?", default=SHAPE, help="a GGUF file or a folder; the default is random")
    add("--draft", default="auto", help="the head")
    add("--prefill", type=int, default=512, help="tokens")
    add("--temperature", type=float, default=0.0, help="of the drafts")
    add("--repeats", type=int, default=3, help="rounds, in which the sides alternate")
    add("--threads", type=int, default=default_threads(), help="for the model and the head")
    add("--work", type=Path, default=DEFAULT_WORK, help="for the random model")
    arguments = parser.parse_args()
    name = arguments.model
    row = measure(random_model(name, arguments.work) if name == SHAPE else Path(name), arguments)
    report = Report(arguments.work / "head_cost.json", vars(arguments))
    report.table("A head's cost", [row], f"Medians, on {arguments.threads} threads.")


if __name__ == "__main__":
    main()
