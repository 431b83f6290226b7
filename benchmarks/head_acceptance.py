"""The accepted length of a trained MTP head, in leadout and in llama.cpp's server. A head that is
run wrongly still gives the right text, so only this shows that it is run as well as it can be."""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import leadout
from benchmarks.peers.conversion import DEFAULT_WORK, kept
from benchmarks.peers.report import Report, progress
from benchmarks.serving.servers import start_program
from benchmarks.trained_mtp import texts, write_trained
from leadout.text import Tokenizer
from tests.support.llama_cpp_tools import HERE

PROMPT_TOKENS, ANSWER_TOKENS = 24, 40  # together, the length that the model is trained on
Prompts = Sequence[list[int]]


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    accepted: int


def accepted_length(answers: Sequence[Answer]) -> float:
    """Tokens for each pass of the target. The first token comes from the prefill."""
    decoded = sum(len(answer.tokens) - 1 for answer in answers)
    return decoded / (decoded - sum(answer.accepted for answer in answers))


def held_out_prompts(folder: Path, count: int) -> Prompts:
    """Only prose, since any head can continue the rules of a table."""
    text, tokenizer = texts(folder)[1], Tokenizer.from_folder(folder)
    cuts = (
        text[end - PROMPT_TOKENS : end] for end in range(PROMPT_TOKENS, len(text), PROMPT_TOKENS)
    )
    prose = [cut for cut in cuts if re.fullmatch("[A-Za-z,. ]+", tokenizer.decode(cut))]
    return prose[:: max(len(prose) // count, 1)][:count]


def convert(checkout: Path, folder: Path, out: Path) -> None:
    job = json.dumps([[str(folder), "--outtype=f32", f"--outfile={out}"]])
    subprocess.run([sys.executable, HERE / "convert.py", checkout, job], check=True)


def ours(model: Path, weights: str | None, prompts: Prompts, depth: int) -> list[Answer]:
    """With a fixed length, the head drafts alone."""
    llm = leadout.load(model, threads=1, draft_weights=weights)
    if not llm.draft.startswith("its own MTP head"):
        raise SystemExit(f"{model} drafts with {llm.draft}, and not with its own head")
    settings = {"temperature": 0, "max_tokens": ANSWER_TOKENS, "draft_length": depth}
    outs = (llm.generate(prompt, **settings) for prompt in prompts)
    return [Answer(out.token_ids, out.stats.accepted) for out in outs]


def theirs(checkout: Path, file: Path, prompts: Prompts, depth: int) -> list[Answer]:
    command = [checkout / "build/bin/llama-server", "-m", file, "-t", 1, "-c", 512, "-np", 1]
    command += ["--spec-type", "draft-mtp", "--spec-draft-n-max", depth, "--spec-draft-p-min", 0]
    body = {"temperature": 0, "n_predict": ANSWER_TOKENS, "return_tokens": True}
    body["cache_prompt"] = False
    with start_program(command, quiet=True) as server:
        replies = [
            server.http.post("/completion", json=body | {"prompt": p}).raise_for_status().json()
            for p in prompts
        ]
    return [Answer(reply["tokens"], reply["timings"]["draft_n_accepted"]) for reply in replies]


def compare(folder: Path, file: Path, checkout: Path, prompts: Prompts, depth: int) -> dict:
    sides = {
        "llama.cpp": theirs(checkout, file, prompts, depth),
        "From safetensors": ours(folder, "stored", prompts, depth),
        "From the GGUF file": ours(file, "stored", prompts, depth),
        "With the head in int8": ours(file, None, prompts, depth),
    }
    # Where rounding makes the engines write different texts, their counts are not comparable.
    by_prompt = zip(*sides.values(), strict=True)
    alike = [each for each in by_prompt if all(a.tokens == each[0].tokens for a in each)]
    if not alike:
        raise SystemExit("llama.cpp and leadout wrote different texts for every prompt")
    lengths = map(accepted_length, zip(*alike, strict=True))
    row = {"Depth": depth, "Same texts": f"{len(alike)} of {len(prompts)}"}
    return row | {name: f"{length:.3f}" for name, length in zip(sides, lengths, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.head_acceptance",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("llama_cpp", type=Path, help="a checkout, built in its build folder")
    add("--depths", type=int, nargs="+", default=[1, 3, 5], help="drafts in a row")
    add("--prompts", type=int, default=48, help="from text that was held out")
    add("--steps", type=int, default=800, help="of training")
    add("--work", type=Path, default=DEFAULT_WORK, help="for the trained model")
    arguments = parser.parse_args()
    checkout, name = arguments.llama_cpp, f"trained-mtp-{arguments.steps}"
    folder = kept(arguments.work / name, partial(write_trained, steps=arguments.steps))
    file = kept(arguments.work / f"{name}.gguf", partial(convert, checkout, folder))
    prompts, rows = held_out_prompts(folder, arguments.prompts), []
    for depth in arguments.depths:
        progress(f"depth {depth}")
        rows.append(compare(folder, file, checkout, prompts, depth))
    report = Report(arguments.work / "head_acceptance.json", vars(arguments))
    report.table("Accepted length", rows, f"Greedy answers of {ANSWER_TOKENS} tokens.")


if __name__ == "__main__":
    main()
