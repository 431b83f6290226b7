"""What one forward pass costs by its rows, and what a prefill costs."""

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Protocol

from benchmarks.peers.race import SETTLE_SECONDS
from leadout import Model, Span
from leadout.cache.cached_tokens import PREFILL_ROWS
from leadout.kernels import Floats

ROWS = (1, 2, 3, 4, 6, 8, 12, 16)
CONTEXT = 256


class Scorer(Protocol):
    def clear(self) -> None: ...

    def score(self, tokens: Sequence[int], rows: int = 1) -> Floats:
        """Logits of the last `rows` tokens. A prefix that is in the cache is reused."""


class LeadoutScorer:
    """Reads a prompt in the same chunks as the engine. Calls must share one text."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.clear()

    def clear(self) -> None:
        self._cache, self._length = self._model.new_cache(()), 0

    def score(self, tokens: Sequence[int], rows: int = 1) -> Floats:
        start = min(self._length, len(tokens) - rows)
        self._cache.keep(start)
        self._length = len(tokens)
        while len(tokens) - start > max(rows, PREFILL_ROWS):
            end = min(start + PREFILL_ROWS, len(tokens) - rows)
            self._forward(tokens[:end], start, 0)
            start = end
        return self._forward(tokens, start, rows)

    def _forward(self, tokens: Sequence[int], start: int, rows: int) -> Floats:
        parents = range(start - 1, len(tokens) - 1)
        return self._model.forward([Span(self._cache, tokens[start:], parents, rows)])


def score_seconds(scorer: Scorer, length: int, rows: int = 1) -> float:
    tokens = [100 + position % 150 for position in range(length)]
    start = time.perf_counter()
    scorer.score(tokens, rows)
    return time.perf_counter() - start


def prefill_seconds(scorer: Scorer, length: int) -> float:
    score_seconds(scorer, 2)  # brings the weights into memory
    scorer.clear()
    return score_seconds(scorer, length)


def pass_seconds(
    scorers: Mapping[str, Scorer], repeats: int, rows: Sequence[int] = ROWS, context: int = CONTEXT
) -> dict[str, dict[int, float]]:
    """The median time of a pass that scores every one of its rows, by scorer and row count."""
    samples: dict[str, dict[int, list[float]]] = {name: {n: [] for n in rows} for name in scorers}
    for _ in range(repeats):
        for name, scorer in scorers.items():
            time.sleep(SETTLE_SECONDS)
            score_seconds(scorer, context)
            for count in rows:
                samples[name][count].append(score_seconds(scorer, context + count, count))
    return {
        name: {count: statistics.median(seconds) for count, seconds in by_rows.items()}
        for name, by_rows in samples.items()
    }


def in_milliseconds(seconds: Mapping[int, float]) -> dict[str, str]:
    return {f"{n} row{'s' * (n > 1)}": f"{1e3 * value:.1f}" for n, value in seconds.items()}
