"""The perplexity of GGUF files on leadout and on llama.cpp, over the same tokens.

As in llama-perplexity, the text is cut into chunks, and the second half of each is scored.
Exits with an error if the two differ by more than 1%.
"""

import argparse
import math
import re
import subprocess
from pathlib import Path

import numpy as np

from leadout import Span
from leadout.backends.native.model import NativeModel
from leadout.checkpoints import open_checkpoint
from leadout.kernels import open_cpu
from leadout.machine import default_threads

CHUNK_TOKENS = 512
TOLERANCE = 0.01


def on_leadout(file: Path, text: Path, chunks: int, threads: int) -> float:
    checkpoint = open_checkpoint(file)
    tokenizer, model = checkpoint.tokenizer(), NativeModel(checkpoint, open_cpu(threads))
    start_token, half = tokenizer.encode("")[:1], CHUNK_TOKENS // 2
    tokens = tokenizer.encode(text.read_text(encoding="utf-8"))
    if len(tokens) < chunks * CHUNK_TOKENS:
        raise SystemExit(f"{text} has only {len(tokens)} tokens; ask for fewer --chunks")
    losses = []
    for start in range(0, chunks * CHUNK_TOKENS, CHUNK_TOKENS):
        chunk = start_token + tokens[start + len(start_token) : start + CHUNK_TOKENS]
        span = Span(model.new_cache(), chunk[:-1], range(-1, CHUNK_TOKENS - 2), half - 1)
        for logits, following in zip(model.forward([span]), chunk[half + 1 :], strict=True):
            shifted = logits.astype(np.float64) - logits.max()
            losses.append(math.log(np.exp(shifted).sum()) - shifted[following])
    return math.exp(np.mean(losses))


def on_llama_cpp(program: Path, file: Path, text: Path, chunks: int, threads: int) -> float:
    sizes = {"-c": CHUNK_TOKENS, "-b": CHUNK_TOKENS, "--chunks": chunks, "-t": threads}
    flags = [str(word) for pair in sizes.items() for word in pair]
    command = [str(program), "-m", str(file), "-f", str(text), "--no-escape", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if not (found := re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr)):
        raise SystemExit(f"llama-perplexity failed:\n{done.stderr[-1000:]}")
    return float(found[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="GGUF")
    parser.add_argument("--text", type=Path, required=True, help="plain text, in UTF-8")
    parser.add_argument("--llama-perplexity", type=Path, required=True, help="the program")
    parser.add_argument("--chunks", type=int, default=4)
    parser.add_argument("--threads", type=int, default=default_threads())
    arguments = parser.parse_args()
    settings, worst = (arguments.text, arguments.chunks, arguments.threads), 0.0
    print("| File | leadout | llama.cpp | Difference |\n|---|---|---|---|")
    for file in arguments.files:
        ours = on_leadout(file, *settings)
        theirs = on_llama_cpp(arguments.llama_perplexity, file, *settings)
        print(f"| {file.name} | {ours:.3f} | {theirs:.3f} | {ours / theirs - 1:+.2%} |", flush=True)
        worst = max(worst, abs(ours / theirs - 1))
    if worst > TOLERANCE:
        raise SystemExit(f"the perplexities differ by more than {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
