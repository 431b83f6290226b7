"""How often a drafter is right, at every position of the target's own text."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from leadout.bench.passages import Passage
from leadout.bench.runs import Clock
from leadout.cache.cached_tokens import CachedTokens, score_together
from leadout.cache.tokens import Tokens
from leadout.kernels import Floats
from leadout.model import Model
from leadout.sampling.noise import Noise
from leadout.speculation.drafters.model import ModelDrafter
from leadout.speculation.drafters.protocol import DeclaredDrafter, Draft
from leadout.speculation.drafts import keep_probs
from leadout.speculation.tree import ROOT, Tree

BULK = 32  # positions that a model scores in one pass

First = tuple[int, Floats | None] | None  # a draft, and the distribution that it was drawn from


@dataclass(frozen=True)
class Trace:
    """One drafter on one answer. The sequences have an item for each of its tokens."""

    accepted: Sequence[bool | None]  # under the rule in use; None where nothing was drafted
    overlaps: Sequence[float]  # Σ min(p, q); 0 where nothing was drafted. Empty if not asked for
    max_tokens: int
    prefill_seconds: float  # for the drafter to read the prompt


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
    firsts, settings = (
        [_FirstDrafts(drafter, text, clock) for drafter in drafters],
        text.sampler.settings,
    )
    if settings.temperature == 0 or (settings.acceptance_rule.keeps_text and not overlaps):
        rows: Iterator[Floats] = (_one_hot(token, model.vocab_size) for token in text.answer)
    else:
        rows = _target_probs(model, text)
    verdicts = [
        [_judge(text, position, target_probs, draft) for draft in drafts]
        for position, (target_probs, *drafts) in enumerate(zip(rows, *firsts, strict=True))
    ]
    return [
        Trace(
            [accepted for accepted, _ in row],
            [overlap for _, overlap in row if overlaps],
            text.sampler.max_tokens,
            first.prefill_seconds,
        )
        for first, row in zip(firsts, zip(*verdicts, strict=True), strict=True)
    ]


class _FirstDrafts:
    """A drafter's first draft at each position."""

    def __init__(self, drafter: DeclaredDrafter, text: Passage, clock: Clock) -> None:
        self._drafter, self._text, self._state = drafter, text, dict[str, Any]()
        if drafter.reads.keys_and_values:
            text.settled(text.prompt)  # the target's work is not the drafter's prefill
        start = clock()
        self._first = self._at(range(1))
        self.prefill_seconds = clock() - start

    def __iter__(self) -> Iterator[First]:
        yield from self._first
        # Any other drafter might learn a position's token from the queries after it.
        bulk = BULK if isinstance(self._drafter, ModelDrafter) else 1
        positions = range(1, len(self._text.answer))
        for start in range(0, len(positions), bulk):
            yield from self._at(positions[start : start + bulk])

    def _at(self, positions: range) -> list[First]:
        queries = [self._text.query(at, self._state, at - positions[0]) for at in positions]
        return [self._first_of(draft) for draft in self._drafter.propose(queries)]

    def _first_of(self, draft: Draft) -> First:
        tree = Tree(Tokens.of(()), Noise(0), sampler := self._text.sampler)
        nodes = tree.attach(ROOT, 0, draft.tokens, draft.confidence, draft.parents, 1, True)
        if draft.probs is not None:
            keep_probs(tree, draft, nodes, sampler.vocab_size)
        return next(((tree.token(n), tree.draft_probs.get(n)) for n in tree.chain(ROOT)), None)


def _target_probs(model: Model, text: Passage) -> Iterator[Floats]:
    cache = CachedTokens(model, text.source)
    while cache.missing(text.prompt) > BULK:
        model.forward([cache.prefill(text.prompt)])
    for start in range(0, len(text.answer), BULK):
        positions = range(start, min(start + BULK, len(text.answer)))
        job = cache.score(text.before(start), [tuple(text.answer[start:at]) for at in positions])
        for at, logits in zip(positions, score_together(model, [job])[0], strict=True):
            yield text.sampler.distribution(text.before(at), logits)


def _judge(text: Passage, position: int, p: Floats, draft: First) -> tuple[bool | None, float]:
    if draft is None:
        return None, 0.0
    settings, written, token = text.sampler.settings, text.answer[position], draft[0]
    q = _one_hot(token, len(p)) if draft[1] is None else draft[1]
    noise = Noise(text.seed, position, choice=1)  # apart from the noise that drew the draft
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
