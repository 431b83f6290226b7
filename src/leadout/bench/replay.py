"""Predicts a fixed draft length's speed-up by replaying traces against measured costs.

Accepted drafts come in runs, whereas the papers' formula takes positions as independent.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from leadout import theory
from leadout.bench.acceptance import Trace, acceptance


@dataclass(frozen=True)
class Prediction:
    length: int
    speedup: float  # of decoding
    formula: float
    tokens_per_pass: float


def predict(
    traces: Sequence[Trace], length: int, pass_seconds: Mapping[int, float], draft_seconds: float
) -> Prediction:
    """Predict the speed-up from traces, one of which must have two tokens or more. `pass_seconds`
    maps a number of rows to the time of a pass."""
    steps = [drafts for trace in traces for drafts in replay(trace, length)]
    tokens = sum(len(trace.accepted) - 1 for trace in traces)
    seconds = sum(trace.prefill_seconds for trace in traces if length and len(trace.accepted) > 1)
    for drafts in steps:
        seconds += _interpolated(pass_seconds, drafts + 1)
        # A call that returns no draft still takes time.
        calls = 1 if traces[0].drafts_blocks else max(drafts, 1)
        seconds += draft_seconds * calls * (length > 0)
    c = draft_seconds / pass_seconds[1]
    formula = theory.speedup(acceptance(traces), length, c, row_costs=pass_seconds)
    return Prediction(length, tokens * pass_seconds[1] / seconds, formula, tokens / len(steps))


def replay(trace: Trace, length: int) -> Iterator[int]:
    """The number of drafts in each of the engine's steps."""
    position = 1  # the prefill gives the first token
    while position < len(trace.accepted):
        drafts, accepted = min(length, trace.max_tokens - position - 1), 0
        fates = trace.chains[position] if trace.chains else trace.accepted[position:]
        ahead = [*fates[:drafts], None]
        while ahead[accepted]:
            accepted += 1
        # The trace says nothing after a miss, so assume that the drafter fills the whole length.
        yield accepted if ahead[accepted] is None else drafts
        position += accepted + 1


def _interpolated(pass_seconds: Mapping[int, float], rows: int) -> float:
    counts = sorted(pass_seconds)
    return float(np.interp(rows, counts, [pass_seconds[count] for count in counts]))
