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
from leadout.speculation.excerpt import Excerpt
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
    queried: Sequence[int]  # those of the drafters that the strategy may query
    _stalled: set[int] = field(default_factory=set)  # drafters that a prefill got no further
    _excerpt: Excerpt = field(default_factory=Excerpt)

    def depth(self, generated: int) -> int:
        """The most drafts in a row. The first token needs no pass of its own, so it has none, and
        the last token of a step is always the target's."""
        length, room = self.sampler.settings.draft_length, self.sampler.max_tokens - generated - 1
        if not (generated and self.drafters) or (length is None and not self.planner.may_draft):
            return 0
        return max(room if length is None else min(length, room), 0)

    def propose(self, tree: Tree, caches: SequenceCaches, generated: int) -> Proposal:
        self._tell_planner(tree.tokens, caches, generated)
        self.planner.begin_step(len(tree.roots))
        if not (depth := self.depth(generated)):
            return tree.roots
        return (yield from self.strategy.propose(tree, self.planner, depth))

    def drafter_to_prefill(
        self, tokens: Tokens, caches: SequenceCaches, generated: int
    ) -> int | None:
        """A drafter that the next step would query, and that lacks more than a chunk of the text.
        A drafter that does not pay is never prefilled."""
        if not self.depth(generated):
            return None
        self._tell_planner(tokens, caches, generated)
        is_fixed = self.sampler.settings.draft_length is not None
        for index in self.queried:
            if not self.planner.drafters[index].prefilled and (
                is_fixed or self.planner.would_query(index)
            ):
                return index
        return None

    def prefill(self, index: int, tree: Tree, caches: SequenceCaches) -> int:
        """One chunk of a drafter's prefill. Returns its tokens, or 0 if they are not known."""
        before = self._missing(index, tree.tokens, caches)
        self.drafters[index].prefill(self.query(tree, caches, Expansion(index, (), 1), Node()))
        if (after := self._missing(index, tree.tokens, caches)) == before:
            self._stalled.add(index)
        return PREFILL_ROWS if before - after == PREFILL_ROWS else 0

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
            tokens=self._text_for(expansion.drafter, tree.tokens).with_drafts(node.path),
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
        for index in self.queried:
            if self.drafters[index].reads.logits:
                self.drafters[index].observe(tree, caches.drafter_state(index))

    def _tell_planner(self, tokens: Tokens, caches: SequenceCaches, generated: int) -> None:
        self.planner.tokens_left = self.sampler.max_tokens - generated
        for index in self.queried:
            record = self.planner.drafters[index]
            record.missing = self._missing(index, tokens, caches)
            record.prefilled = record.missing <= PREFILL_ROWS or index in self._stalled

    def _missing(self, index: int, tokens: Tokens, caches: SequenceCaches) -> int:
        text = self._text_for(index, tokens)
        return self.drafters[index].missing(text, caches.drafter_state(index))

    def _text_for(self, index: int, tokens: Tokens) -> Tokens:
        if self.drafters[index].reads.whole_text or self.sampler.settings.drafts_decide_text:
            return tokens
        return self._excerpt.of(tokens)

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
