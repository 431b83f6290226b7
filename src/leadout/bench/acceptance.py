"""How often a drafter is right, at every position of the target's own text."""

import copy
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import tee

import numpy as np

from leadout.bench.passages import Drafting, Guess, Passage
from leadout.bench.runs import Clock
from leadout.cache.cached_tokens import CachedTokens, score_together
from leadout.kernels import Floats
from leadout.model import Model
from leadout.noise import Noise
from leadout.speculation.drafters.model import ModelDrafter
from leadout.speculation.drafters.protocol import DeclaredDrafter

BULK = 32  # positions that a model scores in one pass


@dataclass(frozen=True)
class Trace:
    """One drafter on one answer. The sequences have an item for each of its tokens."""

    accepted: Sequence[bool | None]  # under the rule in use; None where nothing was drafted
    overlaps: Sequence[float]  # Σ min(p, q); 0 where nothing was drafted. Empty if not asked for
    max_tokens: int
    prefill_seconds: float  # for the drafter to read the prompt
    # A head's later drafts are worse than its first. So for a step at each position, this records
    # whether each draft is accepted, up to the first miss. Other drafters do not depend on depth.
    chains: Sequence[Sequence[bool | None]] = ()
    drafts_blocks: bool = False  # whether one call drafts the whole chain


def alpha(traces: Sequence[Trace]) -> float:
    """The papers' α = E[Σ min(p, q)], over all positions."""
    return float(np.mean([overlap for trace in traces for overlap in trace.overlaps]))


def acceptance(traces: Sequence[Trace]) -> float:
    """The share of all positions at which the rule in use accepts a draft."""
    return float(np.mean([bool(verdict) for trace in traces for verdict in trace.accepted]))


def trace_passage(
    model: Model,
    drafters: Sequence[DeclaredDrafter],
    text: Passage,
    clock: Clock = time.perf_counter,
    *,
    overlaps: bool = True,
) -> list[Trace]:
    """A trace for each drafter. The target reads the text once, if its probabilities are needed."""
    tracers, settings = [_Tracer(each, text, clock) for each in drafters], text.sampler.settings
    if settings.temperature == 0 or (settings.acceptance_rule.keeps_text and not overlaps):
        probs: Iterator[Floats] = (_one_hot(token, model.vocab_size) for token in text.answer)
    else:
        probs = _target_probs(model, text)
    (rows,) = tee(probs, 1)  # a copy of this iterator looks ahead
    for position, target_probs in enumerate(rows):
        for tracer in tracers:
            tracer.add(position, target_probs, copy.copy(rows))
    return [tracer.trace(overlaps) for tracer in tracers]


class _Tracer:
    def __init__(self, drafter: DeclaredDrafter, text: Passage, clock: Clock) -> None:
        self._drafter, self._text, self._drafting = drafter, text, Drafting(drafter, text)
        if drafter.reads.keys_and_values:
            # The target's prefill must not count as the drafter's.
            text.settled(text.prompt)
        start = clock()
        self._guesses = self._drafting.guesses(0)  # first drafts, from the next position on
        self._prefill_seconds = clock() - start
        self._verdicts: list[tuple[bool | None, float]] = []
        self._chains: list[list[bool | None]] = []

    def add(self, position: int, target_probs: Floats, later: Iterator[Floats]) -> None:
        """`later` gives the target's distributions at the positions after this one."""
        if not self._guesses:
            # Only a draft model is queried in bulk. Other drafters could see the answer in later
            # queries.
            bulk = BULK if isinstance(self._drafter, ModelDrafter) else 1
            depths = range(min(bulk, len(self._text.answer) - position))
            self._guesses = self._drafting.guesses(position, depths)
        self._verdicts.append(_judge(self._text, position, target_probs, self._guesses.pop(0)))
        if self._drafter.reads.hidden_layers:
            self._chains.append(chain := [self._verdicts[-1][0]])
            while chain[-1] and (probs := next(later, None)) is not None:
                (guess,) = self._drafting.guesses(position, range(len(chain), len(chain) + 1))
                chain.append(_judge(self._text, position + len(chain), probs, guess)[0])

    def trace(self, overlaps: bool) -> Trace:
        return Trace(
            [accepted for accepted, _ in self._verdicts],
            [overlap for _, overlap in self._verdicts if overlaps],
            self._text.sampler.max_tokens,
            self._prefill_seconds,
            self._chains,
            self._drafter.block > 1,
        )


def _target_probs(model: Model, text: Passage) -> Iterator[Floats]:
    cache = CachedTokens(model, text.source)
    while cache.missing(text.prompt) > BULK:
        model.forward([cache.prefill(text.prompt)])
    for start in range(0, len(text.answer), BULK):
        positions = range(start, min(start + BULK, len(text.answer)))
        job = cache.score(text.before(start), [tuple(text.answer[start:at]) for at in positions])
        for at, logits in zip(positions, score_together(model, [job])[0], strict=True):
            yield text.sampler.distribution(text.before(at), logits)


def _judge(text: Passage, position: int, p: Floats, draft: Guess) -> tuple[bool | None, float]:
    if draft is None:
        return None, 0.0
    settings, written, token = text.sampler.settings, text.answer[position], draft[0]
    q = _one_hot(token, len(p)) if draft[1] is None else draft[1]
    noise = Noise(text.seed, position, choice=1)  # independent of the noise that drew the draft
    if settings.acceptance_rule.keeps_text:
        accepted = token == written
    elif settings.acceptance_rule.name is None or settings.lossy:
        accepted = len(list(settings.acceptance_rule.function([token], [q], [p, p], noise))) > 1
    else:
        # A token x is written with chance p(x), and as an accepted draft with min(p(x), q(x)).
        accepted = noise.uniform() * float(p[written]) < float(q[written])
    return accepted, float(np.minimum(p, q).sum())


def _one_hot(token: int, size: int) -> Floats:
    probs = np.zeros(size, np.float32)
    probs[token] = 1
    return probs
