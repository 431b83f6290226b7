"""What quantizing costs in accuracy: leadout's int8 and int4 beside llama.cpp's Q8_0 and Q4_0.

Each format scores the same passages, and is compared with the weights as stored.
"""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.peers.conversion import DEFAULT_WORK, gguf_file
from benchmarks.peers.llama_cpp_model import BATCH_ROWS, LlamaCppModel
from benchmarks.peers.report import Report, progress
from leadout import Span
from leadout.backends.native.model import NativeModel
from leadout.checkpoints import open_checkpoint
from leadout.kernels import Floats, open_cpu
from leadout.machine import default_threads

Scorer = Callable[[Sequence[int]], Floats]
Measures = NDArray[np.float64]  # [passages, (loss, KL divergence, top-token agreement)]

PEER_OF = {"int8": "Q8_0", "int4": "Q4_0"}


def read_passages(data: Path, model: str, count: int, length: int) -> list[list[int]]:
    """The openings of the first articles that are long enough."""
    tokenizer, passages = open_checkpoint(model).tokenizer(), []
    for line in (data / "cnn_dailymail.jsonl").read_text(encoding="utf-8").splitlines():
        tokens = tokenizer.encode(json.loads(line)["prompt"].removeprefix("summarize: "))
        if len(tokens) > length:
            passages.append(tokens[: length + 1])
        if len(passages) == count:
            return passages
    raise SystemExit(f"only {len(passages)} articles have {length} tokens; ask for fewer")


def formats(arguments: argparse.Namespace) -> Iterator[tuple[str, int, Scorer]]:
    """Name, weight bytes and scorer, one format in memory at a time. Stored weights come first."""

    def ours(weights: str | None) -> tuple[str, int, Scorer]:
        cpu = open_cpu(arguments.threads)
        model = NativeModel(open_checkpoint(arguments.model), cpu, weights=weights)

        def score(tokens: Sequence[int]) -> Floats:
            parents = range(-1, len(tokens) - 1)
            return model.forward([Span(model.new_cache(), tokens, parents, len(tokens))])

        return f"leadout {weights}" if weights else "as stored", model.weight_bytes, score

    def theirs(kind: str) -> tuple[str, int, Scorer]:
        file = gguf_file(arguments.model, kind, arguments.work)
        model = LlamaCppModel(file, arguments.threads, arguments.length, flash_attention=False)
        return f"llama.cpp {kind}", model.weight_bytes, lambda ids: model.score(ids, len(ids))

    yield ours(None)
    for weights in arguments.weights:
        yield ours(weights)
        yield theirs(PEER_OF[weights])


def log_probabilities(logits: Floats) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def compare(stored_logits: Floats, logits: Floats, following: Sequence[int]) -> list[float]:
    """Mean loss, KL divergence from the stored weights, and top-token agreement."""
    stored, own = log_probabilities(stored_logits), log_probabilities(logits)
    return [
        float(-own[np.arange(len(own)), following].mean()),
        float((np.exp(stored) * (stored - own)).sum(axis=1).mean()),
        float((stored.argmax(axis=1) == own.argmax(axis=1)).mean()),
    ]


def with_error(values: NDArray[np.float64], digits: int, sign: str = "") -> str:
    """Tokens of one passage are not independent, so the standard error is over passages."""
    error = values.std(ddof=1) / np.sqrt(len(values))
    return f"{values.mean():{sign}.{digits}f} ± {error:.{digits}f}"


def differences(measures: Measures, baseline: Measures) -> dict[str, str]:
    loss, divergence, agreement = (measures - baseline).T
    return {
        "Perplexity, %": with_error(100 * np.expm1(loss), 2, "+"),
        "KL divergence": with_error(divergence, 5, "+"),
        "Same top token, %": with_error(100 * agreement, 1, "+"),
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds cnn_dailymail.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--weights", nargs="+", choices=PEER_OF, default=[*PEER_OF])
    parser.add_argument("--passages", type=int, default=16)
    parser.add_argument("--length", type=int, default=128, help="tokens in a passage")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--work", type=Path, default=DEFAULT_WORK, help="for converted models")
    parser.add_argument("--json", type=Path, help="by default quality.json in the work folder")
    arguments = parser.parse_args()
    if arguments.passages < 2 or not 1 <= arguments.length <= BATCH_ROWS:
        parser.error(f"give 2 or more passages, of 1 to {BATCH_ROWS} tokens")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    report = Report(arguments.json or arguments.work / "quality.json", vars(arguments))
    passages = read_passages(arguments.data, arguments.model, arguments.passages, arguments.length)
    stored: list[Floats] = []
    measures: dict[str, Measures] = {}
    rows = []
    for name, size, score in formats(arguments):
        by_passage = []
        for index, tokens in enumerate(passages):
            logits = score(tokens[:-1])
            if not measures:
                stored.append(logits.copy())
            by_passage.append(compare(stored[index], logits, tokens[1:]))
        del score
        measures[name] = np.array(by_passage)
        loss, divergence, agreement = measures[name].T
        rows.append(
            {
                "Weights": name,
                "MB": f"{size / 1e6:.0f}",
                "Perplexity": f"{np.exp(loss.mean()):.3f}",
                "Change, %": differences(measures[name], measures["as stored"])["Perplexity, %"],
                "KL divergence": with_error(divergence, 5),
                "Same top token, %": with_error(100 * agreement, 1),
            }
        )
        report.keep(name, {"bytes": size, "loss_kl_agreement_by_passage": by_passage})
        progress(str(rows[-1]))
    report.table(
        f"Accuracy of quantized weights, {Path(arguments.model).name}",
        rows,
        f"The first {arguments.length} tokens of {len(passages)} CNN/DailyMail articles. KL "
        "divergence is in nats, from the stored weights; ± is one standard error over articles.",
    )
    report.table(
        "leadout minus llama.cpp, on the same articles",
        [
            {"Weights": f"{ours} minus {PEER_OF[ours]}"}
            | differences(measures[f"leadout {ours}"], measures[f"llama.cpp {PEER_OF[ours]}"])
            for ours in arguments.weights
        ],
    )


if __name__ == "__main__":
    main()
