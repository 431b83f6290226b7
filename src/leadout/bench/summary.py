"""From timed runs to speed-ups."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from leadout.bench.runs import Pair

RESAMPLES = 2000
LOOP_TOKENS, LOOP_REPEATS = 32, 3


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval. One prompt gives no interval."""

    value: float
    low: float | None = None
    high: float | None = None


def speedup(pairs: Sequence[Pair], *, end_to_end: bool = False) -> Estimate | None:
    """Total plain time over total speculative time. None if nothing was decoded.

    Where the two texts differ in length, decoding is compared by time per token.
    """
    return mean_speedup([pairs], end_to_end=end_to_end)


def mean_speedup(
    categories: Iterable[Sequence[Pair]], *, end_to_end: bool = False
) -> Estimate | None:
    """The mean of the categories' speed-ups. The bootstrap resamples prompts within each."""
    tables = [table for table in map(_table, categories) if table[:, :, 2].any(axis=0).all()]
    if not tables:
        return None
    value = float(np.mean([_ratio(table.sum(axis=0), end_to_end) for table in tables]))
    if min(map(len, tables)) < 2:
        return Estimate(value)
    random, resampled = np.random.default_rng(0), []
    for table in tables:
        counts = random.multinomial(len(table), np.full(len(table), 1 / len(table)), RESAMPLES)
        resampled.append(_ratio(np.einsum("rp,psf->sfr", counts, table), end_to_end))
    low, high = np.nanpercentile(np.mean(resampled, axis=0), [2.5, 97.5])
    return Estimate(value, float(low), float(high))


def loops(tokens: Sequence[int]) -> bool:
    """Whether an answer ends by repeating itself, which makes it unfairly easy to guess."""
    for period in range(1, len(tokens) // LOOP_REPEATS + 1):
        tail = tokens[-max(LOOP_TOKENS, LOOP_REPEATS * period) :]
        if len(tail) >= LOOP_TOKENS and tail[period:] == tail[:-period]:
            return True
    return False


def looped(pair: Pair) -> bool:
    return loops(pair.plain.token_ids) or loops(pair.speculative.token_ids)


def _table(pairs: Sequence[Pair]) -> NDArray[np.float64]:
    """[prompt, side, (seconds to the first token, seconds decoding, tokens decoded)]"""
    runs = [run for pair in pairs for run in (pair.plain, pair.speculative)]
    figures = [(run.first_token_seconds, run.decode_seconds, run.decode_tokens) for run in runs]
    return np.array(figures, np.float64).reshape(-1, 2, 3)


def _ratio(totals: NDArray[np.float64], end_to_end: bool) -> NDArray[np.float64]:
    (plain_first, plain, plain_tokens), (first, seconds, tokens) = totals
    with np.errstate(invalid="ignore"):  # a resample may hold only answers of one token
        speculative = seconds / tokens * plain_tokens
        return np.asarray((plain + end_to_end * plain_first) / (speculative + end_to_end * first))
