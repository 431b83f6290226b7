"""The 8-bit cache against f16 on the CPU: memory, speed in a long context, and KL divergence.

For the speeds, each cache is filled with random keys and values, and the formats take turns at each
pass. With --text it measures the divergence instead. As in llama-perplexity, that is the mean over
the second half of the text's first tokens, against the same engine's f16 cache.
"""

import argparse
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

import numpy as np

from leadout import Span
from leadout.backends.native.model import NativeModel
from leadout.cache.paged import PagedCache, run_spans
from leadout.checkpoints import open_checkpoint
from leadout.kernels import Attention, Floats, Graph, open_cpu
from leadout.machine import default_threads

CHUNK = 144  # rows in a pass of a prefill
DECODING_STEPS = 6  # for each turn of a prefill


def following(cache: PagedCache, tokens: Sequence[int], scored: int) -> Span:
    cache.commit(len(cache))
    return Span(cache, tokens, range(len(cache) - 1, len(cache) + len(tokens) - 1), scored)


def fill(model: NativeModel, cache: PagedCache, length: int) -> None:
    """Lengthen the cache with random keys and values, without running the model."""
    graph, random = Graph(model.kernels, model.layout), np.random.default_rng(0)
    given = {kind: graph.given(kind.heads * kind.head_size) for kind in model.layout.groups}
    for layer, state in enumerate(model.plan.layer_states):
        if isinstance(state, Attention):
            graph.store(given[state], given[state], layer)
    recorded = graph.finish()
    while rows := min(length - len(cache), 512):
        values = (random.standard_normal((rows, x.width), np.float32) for x in given.values())
        run_spans(recorded, [following(cache, [0] * rows, 0)], *values)


def median_seconds(sides: dict[NativeModel, PagedCache], rows: int, turns: int) -> list[float]:
    """Of a pass on each side. Every pass starts from the same length."""
    seconds: dict[NativeModel, list[float]] = {model: [] for model in sides}
    for turn in range(turns):
        for model, cache in [*sides.items()][:: -1 if turn % 2 else 1]:
            span = following(cache, range(100, 100 + rows), int(rows == 1))
            start = time.perf_counter()
            model.forward([span])
            seconds[model].append(time.perf_counter() - start)
            cache.keep(len(cache) - rows)
    return [*map(median, seconds.values())]


def print_speeds(models: Sequence[NativeModel], tokens: int, turns: int) -> None:
    def print_row(name: str, f16: float, q8: float) -> None:
        print(f"| {name} | {f16:.1f} | {q8:.1f} | {q8 / f16:.2f}× |", flush=True)

    def print_rates(name: str, rows: int, turns: int) -> None:
        print_row(f"{name}, tokens/s", *(rows / s for s in median_seconds(sides, rows, turns)))

    sides = {model: model.new_cache() for model in models}
    print("| | f16 | q8 | q8 over f16 |\n|---|---|---|---|")
    print_row(f"Cache of {tokens:,} tokens, MB", *(m.cache_bytes(tokens) / 1e6 for m in models))
    median_seconds(sides, 1, 1)  # reads the weights for the first time
    # A pass's time is linear in its depth, so the middle pass has the whole prompt's speed.
    for model, cache in sides.items():
        fill(model, cache, max(tokens - CHUNK, 0) // 2)
    print_rates(f"Prefill of {tokens:,} tokens, from its middle pass", CHUNK, turns)
    for model, cache in sides.items():
        fill(model, cache, tokens)
    print_rates(f"Prefill after {tokens:,} tokens", CHUNK, turns)
    print_rates(f"Decoding after {tokens:,} tokens", 1, DECODING_STEPS * turns)


def second_half_logits(model: NativeModel, tokens: Sequence[int]) -> Iterator[Floats]:
    cache, half, tokens = model.new_cache(), len(tokens) // 2, tokens[:-1]
    for start in range(0, len(tokens), CHUNK):
        chunk = tokens[start : start + CHUNK]
        scored = min(max(start + len(chunk) - half, 0), len(chunk))
        yield from model.forward([following(cache, chunk, scored)])


def log_softmax(logits: Floats) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def on_leadout(models: Sequence[NativeModel], tokens: Sequence[int]) -> tuple[float, float, float]:
    """The mean divergence, its standard error, and the percentage of equal likeliest tokens."""
    divergences, agreements = [], []
    for rows in zip(*(second_half_logits(model, tokens) for model in models), strict=True):
        f16, q8 = map(log_softmax, rows)
        divergences.append((np.exp(f16) * (f16 - q8)).sum())
        agreements.append(f16.argmax() == q8.argmax())
    error = np.std(divergences) / (len(divergences) - 1) ** 0.5
    return float(np.mean(divergences)), float(error), 100 * float(np.mean(agreements))


def on_llama_cpp(arguments: argparse.Namespace, count: int) -> tuple[float, float, float]:
    flags = ["-m", arguments.model, "-f", arguments.text, "--no-escape", "-fa", "on"]
    flags += ["-c", count, "-b", count, "--chunks", 1, "-t", arguments.threads]
    with tempfile.TemporaryDirectory() as folder:
        flags += ["--kl-divergence-base", Path(folder) / "f16"]
        for own in [], ["--kl-divergence", "-ctk", "q8_0", "-ctv", "q8_0"]:
            command = [*map(str, [arguments.llama_perplexity, *flags, *own])]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode:
                break
    pattern = r"Mean +KLD: *([\d.]+) ± *([\d.]+).*Same top p: *([\d.]+)"
    if not (found := re.search(pattern, done.stdout + done.stderr, re.DOTALL)):
        raise SystemExit(f"llama-perplexity failed:\n{done.stderr[-1000:]}")
    return float(found[1]), float(found[2]), float(found[3])


def print_divergence(name: str, mean: float, error: float, agreement: float) -> None:
    print(f"| {name} | {mean:.5f} ± {error:.5f} | {agreement:.1f}% |", flush=True)


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cache_formats", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, help="8000 for the speeds, and 2048 with --text")
    parser.add_argument("--turns", type=int, default=5, help="of each format, for a prefill")
    parser.add_argument("--text", type=Path, help="plain text in UTF-8, of twice that many tokens")
    parser.add_argument("--llama-perplexity", type=Path, help="the program, for a GGUF model")
    parser.add_argument("--threads", type=int, default=default_threads())
    arguments = parser.parse_args(words)
    if arguments.llama_perplexity and not arguments.text:
        parser.error("--llama-perplexity needs --text")
    checkpoint, cpu = open_checkpoint(arguments.model), open_cpu(arguments.threads)
    models = [NativeModel(checkpoint, cpu, cache=cache) for cache in ("f16", "q8")]
    if not arguments.text:
        print_speeds(models, arguments.tokens or 8000, arguments.turns)
        return

    count = arguments.tokens or 2048
    tokens = checkpoint.tokenizer().encode(arguments.text.read_text("utf-8"))
    if len(tokens) < 2 * count:  # llama-perplexity asks for as much
        raise SystemExit(f"{arguments.text} has only {len(tokens)} tokens; ask for fewer --tokens")
    print("| Cache | KL divergence from f16 | Same likeliest token |\n|---|---|---|")
    print_divergence("leadout's q8", *on_leadout(models, tokens[:count]))
    if arguments.llama_perplexity:
        print_divergence("llama.cpp's q8_0", *on_llama_cpp(arguments, count))


if __name__ == "__main__":
    main()
