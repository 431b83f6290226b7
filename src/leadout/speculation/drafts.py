"""Turns a drafter's logits into drafts, and a drafter's drafts into nodes."""

import math
from collections.abc import Sequence, Sized
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from leadout.errors import LeadoutError
from leadout.kernels import Floats, top
from leadout.sampling.noise import Noise, contenders
from leadout.sampling.sampler import NoTokenError, Sampler
from leadout.speculation.drafters.protocol import Draft
from leadout.speculation.sparse_logits import SparseLogits
from leadout.speculation.tree import Node

CONTENDERS = 12  # the likeliest tokens, among which a drafter's confidence is shared out
# A draft's logits differ from the target's by about this much, which scales its confidence.
LOGIT_ERROR = 0.8
UNSTATED_CONFIDENCE = 0.6


def ranked_draft(
    sampler: Sampler, noise: Noise, tokens: Sequence[int], offset: int, count: int, raw: ArrayLike
) -> Draft:
    """The `count` tokens that the target is likeliest to choose, given the noise it will use."""
    temperature = sampler.settings.temperature
    try:
        if isinstance(raw, SparseLogits) and not sampler.adjusts(len(tokens)):
            sparse, logits = raw, raw.values
        else:
            sparse, logits = None, sampler.adjusted(tokens, _fitted(raw, sampler))
        if temperature == 0:
            ids, scores = top(logits, max(count, CONTENDERS))
            ids = sparse.ids[ids].tolist() if sparse else ids
        else:
            probs = sampler.truncated(logits)
            by_id = sparse.spread(probs, 0) if sparse else probs  # the noise is keyed on the id
            ids, scores = contenders(noise, by_id, offset, CONTENDERS)
    except NoTokenError:
        return Draft()
    return Draft(ids[:count], confidences(scores, temperature)[:count], [-1] * len(ids[:count]))


def confidences(scores: Sequence[float], temperature: float) -> list[float]:
    """For each of the best scores, falling, the probability that the target chooses its token."""
    weights = [math.exp((s - scores[0]) * (temperature or 1) / LOGIT_ERROR) for s in scores]
    total = sum(weights)
    return [weight / total for weight in weights]


def drawn_draft(sampler: Sampler, noise: Noise, tokens: Sequence[int], raw: ArrayLike) -> Draft:
    """One token drawn with fresh noise, and the very distribution that it was drawn from."""
    if sampler.settings.temperature == 0:
        return ranked_draft(sampler, noise, tokens, 0, 1, raw)
    try:
        probs = sampler.distribution(tokens, _fitted(raw, sampler))
    except NoTokenError:
        return Draft()
    token = noise.draw(probs)
    return Draft([token], [float(probs[token])], probs=[probs])


def _fitted(raw: ArrayLike, sampler: Sampler) -> Floats:
    """Logits of the target's length. Two models may pad one vocabulary differently."""
    logits = np.asarray(raw, np.float32)
    if logits.ndim != 1:
        raise LeadoutError(f"guess() takes one row of logits, not an array of shape {logits.shape}")
    if len(logits) >= sampler.vocab_size:
        return logits[: sampler.vocab_size]
    return np.pad(logits, (0, sampler.vocab_size - len(logits)), constant_values=-np.inf)


def attach(
    draft: Draft, drafter: int, onto: Node, limit: int, sampler: Sampler, chain: bool
) -> None:
    """Add what is usable of `draft` below a node. With `chain`, that is its first branch."""
    _check(draft)
    onto.votes.setdefault(drafter, {})
    nodes = {-1: onto}
    for index, token in enumerate(draft.tokens[: 8 * limit + CONTENDERS * 8]):
        parent = nodes.get(index - 1 if draft.parents is None else draft.parents[index])
        if parent is None or len(parent.path) - len(onto.path) >= limit:
            continue
        ended = parent is not onto and parent.path[-1] in sampler.rules.end
        if ended or (chain and parent.children):
            continue
        is_token = isinstance(token, int | Integral) and 0 <= token < sampler.vocab_size
        probs = None
        # Dropping a drawn draft would bias the text, so a bad one is an error.
        if draft.probs is not None and sampler.settings.acceptance_rule.needs_draft_probs:
            probs = np.asarray(draft.probs[index], np.float32)
            if probs.shape != (sampler.vocab_size,) or not (is_token and probs[token] > 0):
                raise LeadoutError(
                    f"a draft's probs must be the {sampler.vocab_size} probabilities that its "
                    "token was drawn from; use query.guess(), or leave probs out"
                )
        if is_token:
            nodes[index] = node = parent.child(int(token))
            node.draft_probs = probs
            stated = UNSTATED_CONFIDENCE if draft.confidence is None else draft.confidence[index]
            confidence = float(stated) if 0 <= stated <= 1 else UNSTATED_CONFIDENCE
            parent.votes.setdefault(drafter, {})[int(token)] = confidence


def _check(draft: object) -> None:
    if not isinstance(draft, Draft):
        raise LeadoutError(f"a drafter must propose leadout.Draft, not {type(draft).__name__}")
    if not isinstance(draft.tokens, Sized):
        raise LeadoutError("a draft's tokens must be a list of ids, which may be empty")
    for name in ("confidence", "parents", "probs"):
        values = getattr(draft, name)
        if values is not None and not (
            isinstance(values, Sized) and len(values) == len(draft.tokens)
        ):
            raise LeadoutError(f"a draft's {name} must have one entry for each of its tokens")
