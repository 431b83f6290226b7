"""One sequence's drafters, and the queries that build its draft trees."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from numpy.typing import ArrayLike

from leadout.cache.cached_tokens import PREFILL_ROWS
from leadout.cache.sequence_caches import SequenceCaches
from leadout.cache.tokens import Path, Tokens
from leadout.sampling.sampler import Sampler
from leadout.speculation.drafters.protocol import DeclaredDrafter, Draft, Query
from leadout.speculation.drafts import attach, drawn_draft, ranked_draft
from leadout.speculation.planner.planner import Planner
from leadout.speculation.strategies import Expansion, Proposal, Strategy
from leadout.speculation.tree import Node, Tree
from leadout.speculation.verifiers import Verdict


@dataclass
class Proposer:
    sampler: Sampler
    drafters: Sequence[DeclaredDrafter]  # cheapest first; none for plain decoding
    planner: Planner
    strategy: Strategy
    _stalled: set[int] = field(default_factory=set)  # drafters that a prefill got no further

    def depth(self, generated: int) -> int:
        """The most drafts in a row. The first token needs no pass of its own, so it has none, and
        the last token of a step is always the target's."""
        length, room = self.sampler.settings.draft_length, self.sampler.max_tokens - generated - 1
        if not (generated and self.drafters) or (length is None and not self.planner.may_draft):
            return 0
        return max(room if length is None else min(length, room), 0)

    def propose(self, tree: Tree, caches: SequenceCaches, generated: int) -> Proposal:
        self.planner.begin_step(len(tree.roots))
        if not (depth := self.depth(generated)):
            return tree.roots
        for index, record in enumerate(self.planner.drafters):
            record.prefilled = not self._needs_prefill(index, tree.tokens, caches)
        return (yield from self.strategy.propose(tree, self.planner, depth))

    def drafter_to_prefill(
        self, tokens: Tokens, caches: SequenceCaches, generated: int
    ) -> int | None:
        """A drafter that the next step would query, and that lacks more than a chunk of the text.
        A drafter that does not pay is never prefilled."""
        is_fixed = self.sampler.settings.draft_length is not None
        for index in range(len(self.drafters) if self.depth(generated) else 0):
            if self._needs_prefill(index, tokens, caches) and (
                is_fixed or self.planner.would_query(index)
            ):
                return index
        return None

    def prefill(self, index: int, tree: Tree, caches: SequenceCaches) -> None:
        """One chunk of a drafter's prefill."""
        drafter, state = self.drafters[index], caches.drafter_state(index)
        missing = drafter.missing(tree.tokens, state) if state else None
        drafter.prefill(self.query(tree, caches, Expansion(index, (), 1), Node()))
        if drafter.missing(tree.tokens, state) == missing or not state:
            self._stalled.add(index)

    def query(self, tree: Tree, caches: SequenceCaches, expansion: Expansion, node: Node) -> Query:
        tokens, sampler, depth = tree.text_at(node), self.sampler, len(node.path)
        needs_probs = sampler.settings.acceptance_rule.needs_draft_probs

        def guess_after(path: Path, logits: ArrayLike) -> Draft:
            text, offset = tokens.with_drafts(path), depth + len(path)
            if needs_probs:
                return drawn_draft(sampler, tree.noise, text, logits)
            return ranked_draft(sampler, tree.noise, text, offset, expansion.branches, logits)

        reads = self.drafters[expansion.drafter].reads
        return Query(
            tokens=tokens,
            drafted=depth,
            prompt_length=sampler.prompt_length,
            limit=expansion.limit,
            source=caches.source,
            state=caches.drafter_state(expansion.drafter),
            guess=partial(guess_after, ()),
            _target=caches.target if reads.hidden_layers or reads.keys_and_values else None,
            _needs_probs=needs_probs,
            _guess_after=guess_after,
        )

    def add(self, tree: Tree, expansion: Expansion, node: Node, draft: Draft) -> None:
        is_chain = expansion.branches == 1
        attach(draft, expansion.drafter, node, expansion.limit, self.sampler, is_chain)
        if self.sampler.constraint:
            self._prune(tree, node, expansion.drafter)

    def learn(self, tree: Tree, caches: SequenceCaches, verdict: Verdict) -> None:
        for node, token in zip(verdict.nodes, verdict.tokens, strict=False):
            self.planner.calibration.learn(node.votes, token)
            for index, proposed in node.votes.items():
                self.planner.drafters[index].record_outcome(token in proposed)
        self.planner.end_step(tree.drafted, len(verdict.nodes) or 1 + verdict.accepted_levels)
        for index, drafter in enumerate(self.drafters):
            if drafter.reads.logits:
                drafter.observe(tree, caches.drafter_state(index))

    def _needs_prefill(self, index: int, tokens: Tokens, caches: SequenceCaches) -> bool:
        missing = self.drafters[index].missing(tokens, caches.drafter_state(index))
        return missing > PREFILL_ROWS and index not in self._stalled

    def _prune(self, tree: Tree, node: Node, drafter: int) -> None:
        """Spend no rows on drafts that the grammar forbids. A draft model's logits are masked
        already, but lookup has none."""
        assert self.sampler.constraint is not None
        for token in list(node.votes.get(drafter, ())):
            child = node.children[token]
            # A draft that was drawn must be verified, or the text would be biased.
            if child.draft_probs is not None or self.sampler.constraint.allows(tree.text_at(child)):
                self._prune(tree, child, drafter)
            else:
                del node.children[token]
                for proposed in node.votes.values():
                    proposed.pop(token, None)
