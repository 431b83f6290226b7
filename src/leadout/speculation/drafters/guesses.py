"""Turns a drafter's logits into drafts, and a drafter's drafts into nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from leadout.cache.tokens import Path, Tokens
from leadout.errors import LeadoutError
from leadout.kernels import Edits, Floats, top
from leadout.kernels._drafting import NOT_A_TOKEN, softmax, split
from leadout.logits import Adjustment, DeviceLogits, DeviceRow, Logits, Ranking, SparseLogits
from leadout.noise import Noise, contenders
from leadout.sampling.sampler import NoTokenError, Sampler
from leadout.speculation.draft_queue import DraftQueue
from leadout.speculation.drafters.protocol import NO_DRAFT, Draft, PendingDraft, Query
from leadout.speculation.tree import Tree

CONTENDERS = 12  # the top tokens, over which a drafter's confidence is normalized
# A draft's logits differ from the target's by about this much, which scales its confidence.
LOGIT_ERROR = 0.8


@dataclass(slots=True)
class Guesser:
    """A query's `guess`: it turns the logits after one node into a draft."""

    sampler: Sampler
    noise: Noise
    tokens: Tokens  # up to the node
    depth: int
    branches: int
    is_fixed: bool = False  # whether the query's whole `limit` is wanted
    queue: DraftQueue | None = None  # set if the drafts are to stay on the GPU
    edits: Edits | None = None  # for those drafts

    def __call__(self, logits: ArrayLike) -> Draft:
        return self.after((), logits)

    def after(self, path: Path, logits: ArrayLike) -> Draft:
        """For the token after some more drafts."""
        text = self.tokens.with_drafts(path)
        if self.sampler.rule.needs_draft_probs:
            return drawn_draft(self.sampler, self.noise, text, logits)
        offset = self.depth + len(path)
        return ranked_draft(self.sampler, self.noise, text, offset, self.branches, logits)

    @property
    def needs_rows(self) -> bool:
        """Whether it needs whole rows of logits, and not just their rankings."""
        return self.sampler.rule.needs_draft_probs or self.sampler.adjusts(len(self.tokens))

    def ranking(self, row: int, count: int, depth: int) -> Ranking:
        """What to ask of a pass for the token this many drafts into the step."""
        cuts = self.sampler.truncation
        return Ranking((row,), count, cuts, self.noise.keys([depth]) if cuts.temperature else ())


def queue_of(query: Query) -> DraftQueue | None:
    """The queries of one call all have the same."""
    return query.guess.queue if isinstance(query.guess, Guesser) else None


def guess_each(
    queries: Sequence[Query], rows: Sequence[SparseLogits | DeviceRow | None]
) -> list[Draft]:
    """Each query's guess from its row of logits, if it has one."""
    if queries and queue_of(queries[0]):
        return pending_drafts(
            queries, [[row] if isinstance(row, DeviceRow) else [] for row in rows]
        )
    pairs = zip(queries, rows, strict=True)
    return [q.guess(row) if isinstance(row, SparseLogits) else NO_DRAFT for q, row in pairs]


def pending_drafts(queries: Sequence[Query], rows: Sequence[Sequence[DeviceRow]]) -> list[Draft]:
    """Queues the choice of drafts. `rows` has each query's logits for one depth after another."""
    levels: list[list[list[int]]] = [[[] for _ in own] for own in rows]
    by_pass: dict[DeviceLogits, list[tuple[list[int], Ranking]]] = {}
    for query, own, chosen in zip(queries, rows, levels, strict=True):
        guess = cast(Guesser, query.guess)
        for depth, (logits, row) in enumerate(own):
            ranking = guess.ranking(row, guess.branches, guess.depth + depth)
            if guess.edits:
                ranking.adjustment = Adjustment(guess.edits, [split(guess.tokens, guess.depth)[1]])
            by_pass.setdefault(logits, []).append((chosen[depth], ranking))
    pending = cast(DraftQueue, queue_of(queries[0])).pending
    for logits, wanted in by_pass.items():
        answers = logits.choose([ranking for _, ranking in wanted], pending)
        for (tokens, _), answer in zip(wanted, answers, strict=True):
            tokens += answer
    return [PendingDraft(levels=own) for own in levels]


def guess_rows(queries: Sequence[Query], logits: Logits, rows: Sequence[int]) -> list[Draft]:
    """Each query's guess from its row of a draft model's pass. Few need the whole row."""
    if isinstance(logits, DeviceLogits) and queue_of(queries[0]):
        return pending_drafts(queries, [[DeviceRow(logits, row)] for row in rows])
    drafts: list[Draft] = [NO_DRAFT] * len(queries)
    rankings, waiting = [], []
    for index, query in enumerate(queries):
        guess = query.guess
        if isinstance(guess, Guesser) and not guess.needs_rows:
            count = max(guess.branches, CONTENDERS)
            rankings.append(ranking := guess.ranking(rows[index], count, guess.depth))
            waiting.append((index, guess.branches, ranking.truncation.temperature))
        else:
            drafts[index] = guess(logits.row(rows[index]))
    for place, ranked in enumerate(logits.rank(rankings) if rankings else ()):
        index, branches, temperature = waiting[place]
        drafts[index] = _siblings(*ranked[0], branches, temperature)
    return drafts


def ranked_draft(
    sampler: Sampler, noise: Noise, tokens: Sequence[int], offset: int, count: int, raw: ArrayLike
) -> Draft:
    """The `count` tokens that the target is likeliest to choose, given the noise it will use."""
    temperature, adjusts = sampler.settings.temperature, sampler.adjusts(len(tokens))
    try:
        if isinstance(raw, SparseLogits) and not adjusts:
            sparse, logits = raw, raw.values
        else:
            sparse, logits = None, sampler.adjusted(tokens, _fitted(raw, sampler))
        if temperature == 0:
            ids, scores = top(logits, max(count, CONTENDERS))
            ids = sparse.ids[ids[:count]].tolist() if sparse else ids
        else:
            probs = sampler.truncated(logits)
            by_id = sparse.spread(probs, 0) if sparse else probs  # the noise is keyed on the id
            ids, scores = contenders(noise, by_id, offset, CONTENDERS)
    except NoTokenError:
        return NO_DRAFT
    return _siblings(ids, scores, count, temperature)


def _siblings(ids: list[int], scores: list[float], count: int, temperature: float) -> Draft:
    """The best few tokens, each with the probability that the target chooses it."""
    confidence = softmax(scores, (temperature or 1) / LOGIT_ERROR, count)
    return Draft(ids[:count], confidence, [-1] * len(confidence))


def drawn_draft(sampler: Sampler, noise: Noise, tokens: Sequence[int], raw: ArrayLike) -> Draft:
    """One token drawn with fresh noise, and the very distribution that it was drawn from."""
    if sampler.settings.temperature == 0:
        return ranked_draft(sampler, noise, tokens, 0, 1, raw)
    try:
        probs = sampler.distribution(tokens, _fitted(raw, sampler))
    except NoTokenError:
        return NO_DRAFT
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


def keep_probs(tree: Tree, draft: Draft, nodes: Sequence[int], vocab_size: int) -> None:
    """Record the distribution q of each sampled draft. `nodes` is what `Tree.attach` returned."""
    assert draft.probs is not None
    for token, node, row in zip(draft.tokens, nodes, draft.probs, strict=True):
        if node < 0 and node != NOT_A_TOKEN:
            continue
        probs = np.asarray(row, np.float32)
        # Dropping a sampled draft would bias the text, so an invalid one is an error.
        if probs.shape != (vocab_size,) or node == NOT_A_TOKEN or not probs[token] > 0:
            raise LeadoutError(
                f"a draft's probs must be the {vocab_size} probabilities that its "
                "token was drawn from; use query.guess(), or leave probs out"
            )
        tree.draft_probs[node] = probs
