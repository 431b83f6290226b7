"""The 8-bit cache against f16 on the CPU: memory, speed in a long context, and KL divergence.

Both formats read the same text, and take turns at each pass. With --divergence, it gives the mean
KL divergence from the same engine's f16 cache, over the second half of the tokens, as
llama-perplexity does. Quantized weights round their inputs, which amplifies any difference; the f32
cache's row shows how much. Float weights show the cache's own error.
"""

import argparse
import re
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from leadout import Span
from leadout.backends.native.model import NativeModel
from leadout.cache.paged import PagedCache
from leadout.checkpoints import open_checkpoint
from leadout.kernels import Floats, open_cpu
from leadout.machine import default_threads

CHUNK = 144  # rows in a pass of a prefill
LAST_CHUNKS = 4  # of a prefill, which give its speed at the full length
DECODING_STEPS = 40


def following(cache: PagedCache, tokens: Sequence[int], scored: int) -> Span:
    cache.commit(len(cache))
    return Span(cache, tokens, range(len(cache) - 1, len(cache) + len(tokens) - 1), scored)


def seconds_of(
    sides: dict[NativeModel, PagedCache], passes: Sequence[Sequence[int]], scored: int
) -> np.ndarray:
    """As [pass, side]."""
    seconds = np.zeros((len(passes), len(sides)))
    for turn, tokens in enumerate(passes):
        for side, (model, cache) in [*enumerate(sides.items())][:: -1 if turn % 2 else 1]:
            span, start = following(cache, tokens, scored), time.perf_counter()
            model.forward([span])
            seconds[turn, side] = time.perf_counter() - start
    return seconds


def print_speeds(models: Sequence[NativeModel], tokens: Sequence[int], count: int) -> None:
    def print_row(name: str, f16: float, q8: float) -> None:
        print(f"| {name} | {f16:.1f} | {q8:.1f} | {q8 / f16:.2f}× |", flush=True)

    print("| | f16 | q8 | q8 over f16 |\n|---|---|---|---|")
    print_row(f"Cache of {count:,} tokens, MB", *(m.cache_bytes(count) / 1e6 for m in models))
    seconds_of({model: model.new_cache() for model in models}, [tokens[:1]], 1)  # a warm-up
    sides = {model: model.new_cache() for model in models}
    chunks = [tokens[start : min(start + CHUNK, count)] for start in range(0, count, CHUNK)]
    seconds = seconds_of(sides, chunks, 0)
    print_row(f"Prefill of {count:,} tokens, tokens/s", *(count / seconds.sum(axis=0)))
    last = sum(map(len, chunks[-LAST_CHUNKS:]))
    print_row(f"Its last {last} tokens, tokens/s", *(last / seconds[-LAST_CHUNKS:].sum(axis=0)))
    seconds = seconds_of(sides, [[token] for token in tokens[count:][:DECODING_STEPS]], 1)
    print_row("Decoding after it, tokens/s", *(1 / np.median(seconds, axis=0)))


def second_half_logits(model: NativeModel, tokens: Sequence[int]) -> Iterator[Floats]:
    cache, half, tokens = model.new_cache(), len(tokens) // 2, tokens[:-1]
    for start in range(0, len(tokens), CHUNK):
        chunk = tokens[start : start + CHUNK]
        scored = min(max(start + len(chunk) - half, 0), len(chunk))
        yield from model.forward([following(cache, chunk, scored)])


def log_softmax(logits: Floats) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def on_leadout(expected: Sequence[Floats], found: Iterable[Floats]) -> tuple[float, float, float]:
    """The mean divergence, its standard error, and the percentage of equal likeliest tokens."""
    divergences, agreements = [], []
    for rows in zip(expected, found, strict=True):
        p, q = map(log_softmax, rows)
        divergences.append((np.exp(p) * (p - q)).sum())
        agreements.append(p.argmax() == q.argmax())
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
    print(f"| {name} | {mean:.6f} ± {error:.6f} | {agreement:.1f}% |", flush=True)


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cache_formats", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="plain text in UTF-8, of twice --tokens or more")
    parser.add_argument("--tokens", type=int, help="8000, or 2048 with --divergence")
    parser.add_argument("--divergence", action="store_true", help="instead of the speeds")
    parser.add_argument("--llama-perplexity", type=Path, help="the program, for a GGUF model")
    parser.add_argument("--threads", type=int, default=default_threads())
    arguments = parser.parse_args(words)
    if arguments.llama_perplexity and not arguments.divergence:
        parser.error("--llama-perplexity needs --divergence")
    checkpoint, cpu = open_checkpoint(arguments.model), open_cpu(arguments.threads)
    count = arguments.tokens or (2048 if arguments.divergence else 8000)
    tokens = checkpoint.tokenizer().encode(arguments.text.read_text("utf-8"))
    if len(tokens) < 2 * count:  # llama-perplexity asks for as much
        raise SystemExit(f"{arguments.text} has only {len(tokens)} tokens; ask for fewer --tokens")
    if not arguments.divergence:
        print_speeds([NativeModel(checkpoint, cpu, cache=c) for c in ("f16", "q8")], tokens, count)
        return

    def logits(cache: str) -> Iterator[Floats]:
        return second_half_logits(NativeModel(checkpoint, cpu, cache=cache), tokens[:count])

    print("| Cache | KL divergence from f16 | Same likeliest token |\n|---|---|---|")
    expected = [*logits("f16")]
    for cache in "f32", "q8":
        print_divergence(f"leadout's {cache}", *on_leadout(expected, logits(cache)))
    if arguments.llama_perplexity:
        print_divergence("llama.cpp's q8_0", *on_llama_cpp(arguments, count))


if __name__ == "__main__":
    main()
