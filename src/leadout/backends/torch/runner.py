"""Runs a step on a GPU. The draft model's chains, the target's pass and both sides' choices of
tokens are queued together, so that the host waits once."""

import math
from collections import abc
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from leadout.backends.torch.orders import Chain, Choice, Chosen, Order, Outcome
from leadout.backends.torch.queued_chain import QueuedChain
from leadout.cache.cached_tokens import CachedTokens
from leadout.engine.runner import score_prompt, target_jobs
from leadout.engine.scheduler import Batch
from leadout.engine.sequence import Sequence
from leadout.sampling.noise import position_key
from leadout.sampling.sampler import Sampler
from leadout.speculation.drafters.model import ModelDrafter
from leadout.speculation.drafters.protocol import DeclaredDrafter, Draft
from leadout.speculation.drafts import attach, confidences
from leadout.speculation.planner.costs import RowCosts
from leadout.speculation.planner.planner import WARM
from leadout.speculation.tree import Tree

if TYPE_CHECKING:
    from leadout.backends.torch.static_model import StaticModel


class DeviceRunner:
    def __init__(
        self,
        model: "StaticModel",
        drafters: abc.Sequence[DeclaredDrafter],
        costs: RowCosts,
        clock: Callable[[], float],
    ) -> None:
        self._model, self._costs, self._clock = model, costs, clock
        self._draft: StaticModel | None = None  # a draft model whose passes can be queued
        for index, drafter in enumerate(drafters):
            if not isinstance(drafter, ModelDrafter):
                continue
            if isinstance(draft := drafter.model, type(model)) and draft.device == model.device:
                self._draft, self._drafter, self._index = draft, drafter, index

    def strategy(self, sampler: Sampler, chain_drafters: abc.Sequence[int]) -> QueuedChain | None:
        settings = sampler.settings
        if not (self._draft and settings.acceptance_rule.keeps_text) or sampler.reshapes:
            return None
        fixed = None if settings.draft_length is None else chain_drafters
        return QueuedChain(self._index, self._draft.context_length, fixed)

    def score(self, batch: Batch, trees: Mapping[Sequence, Tree]) -> None:
        """Score the trees, and add to each the chain that its strategy has asked for."""
        start = self._clock()
        if not (jobs := target_jobs(batch, trees)):
            return
        orders, caches, warm = [], {}, True
        for sequence, (span, rows) in jobs.items():
            if (tree := trees.get(sequence)) is None:
                orders.append(Order(span))
                continue
            offsets, chain, strategy = [0] * span.scored, None, sequence.proposer.strategy
            for node, row in zip(tree.nodes, rows, strict=True):
                offsets[row] = len(node.path)
            if isinstance(strategy, QueuedChain) and (length := strategy.take_length()):
                state = sequence.caches.drafter_state(self._index)
                caches[sequence] = cache = self._drafter.cache(state, sequence.caches.source)
                warm &= cache.missing(tree.tokens) <= WARM
                first, _ = self._drafter.job(cache, tree.tokens, [()])
                chain = Chain(first, _choices(sequence, tree, range(length)))
                offsets += range(1, length + 1)
            on_host = sequence.verifier.needs_logits(len(tree.tokens))
            orders.append(
                Order(span, chain, None if on_host else _choices(sequence, tree, offsets))
            )

        step = self._model.run(orders, self._draft)

        links = [len(order.chain.choices) for order in orders if order.chain]
        if batch.only_decodes and step.typical and warm:
            count = sum(len(order.span.tokens) for order in orders) + sum(links)
            self._costs.observe(count, self._clock() - start - step.draft_seconds)
            if links:
                costs = next(iter(caches)).proposer.planner.drafters[self._index].costs
                costs.observe(round(sum(links) / max(links)), step.draft_seconds / max(links))
        for (sequence, (_, rows)), outcome in zip(jobs.items(), step.outcomes, strict=True):
            if sequence not in trees:
                score_prompt(sequence, [row for row in outcome.rows if not isinstance(row, Chosen)])
                continue
            if outcome.drafts:
                self._attach(sequence, trees[sequence], outcome, caches[sequence])
                rows = range(len(trees[sequence].nodes))
            for node, row in zip(trees[sequence].nodes, rows, strict=True):
                if not isinstance(result := outcome.rows[row], Chosen):
                    node.logits = result
                elif math.isnan(
                    result.scores[0]
                ):  # the sampler then reports that none can be chosen
                    node.logits = np.full(self._model.vocab_size, np.nan, np.float32)
                else:
                    node.choice = result.token

    def _attach(
        self, sequence: Sequence, tree: Tree, outcome: Outcome, draft_cache: CachedTokens
    ) -> None:
        """Tell the caches, the tree and the planner what was drawn."""
        assert sequence.caches.target is not None
        sampler, tokens = sequence.sampler, [draft.token for draft in outcome.drafts]
        sequence.caches.target.drew(tokens)
        draft_cache.drew(tokens[:-1])
        sure = [confidences(d.scores, sampler.settings.temperature)[0] for d in outcome.drafts]
        attach(Draft(tokens, sure), self._index, tree.root, len(tokens), sampler, chain=False)
        tree.nodes = [tree.root]
        for token in tokens:
            sequence.proposer.planner.record_queries(self._index, 1)
            if not tree.ends_at(tree.nodes[-1]):
                tree.nodes.append(tree.nodes[-1].children[token])


def _choices(sequence: Sequence, tree: Tree, offsets: abc.Iterable[int]) -> list[Choice]:
    """How the GPU is to choose the tokens this many places into the step."""
    cuts = sequence.sampler.settings
    keys = (position_key(tree.noise, offset) for offset in offsets)
    return [Choice(cuts.temperature, cuts.top_k, cuts.top_p, cuts.min_p, key) for key in keys]
