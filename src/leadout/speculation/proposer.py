"""One sequence's drafters, and the queries that build its draft trees."""

from collections.abc import Callable, Sequence
from typing import cast

from leadout.cache.cached_tokens import PREFILL_ROWS
from leadout.cache.sequence_caches import SequenceCaches
from leadout.cache.tokens import Tokens
from leadout.kernels import Edits
from leadout.kernels._drafting import Planner
from leadout.sampling.edits import edits_after
from leadout.sampling.sampler import Sampler
from leadout.speculation.draft_queue import DraftQueue
from leadout.speculation.drafters.guesses import Guesser, keep_probs
from leadout.speculation.drafters.protocol import DeclaredDrafter, Draft, PendingDraft, Query
from leadout.speculation.excerpt import Excerpt
from leadout.speculation.strategies import Expansion, Proposal, Strategy
from leadout.speculation.tree import ROOT, Scores, Tree
from leadout.speculation.verifiers import Verdict


class Proposer:
    def __init__(
        self,
        sampler: Sampler,
        drafters: Sequence[DeclaredDrafter],
        planner: Planner,
        strategy: Strategy,
        queried: Sequence[int],
        in_tree: Sequence[int] = (),
        queuing: int | None = None,
    ) -> None:
        """`drafters` come cheapest first. The strategy may query those whose indices are in
        `queried`, and the planner asks those of `in_tree` about every node. The drafts of the
        one at `queuing` may stay on the GPU."""
        self.drafters, self.planner = drafters, planner
        self._sampler, self._strategy = sampler, strategy
        self._queried, self._in_tree = queried, in_tree
        self._queuing, self._edits = queuing, cast(Edits | None, None)
        self.queued: int | None = None  # the drafter whose drafts do so in this step
        self._proposal: Proposal = iter(())
        self._observers: list[int] = []  # the drafters that learn from this step's pass
        self.candidates = 0  # how many of each row's likeliest tokens they want
        self.unprefilled: int | None = None  # a drafter that this step wants, but must prefill
        self._stalled: set[int] = set()  # drafters whose prefill made no progress
        self._excerpt = Excerpt()
        self._reads_all = [
            drafter.reads.whole_text or sampler.settings.drafts_decide_text for drafter in drafters
        ]

    def depth(self, generated: int) -> int:
        """The longest chain of drafts for this step. It is 0 for the first token, which comes with
        the prefill, and it leaves room for the bonus token."""
        length = self._sampler.settings.draft_length
        if not generated or (length is None and not self.planner.may_draft):
            return 0
        room = self._sampler.max_tokens - generated - 1
        return max(room if length is None else min(length, room), 0)

    def prefill(
        self, index: int, tree: Tree, caches: SequenceCaches, clock: Callable[[], float]
    ) -> None:
        """One chunk of a drafter's prefill."""
        start, before = clock(), self._missing(index, tree.tokens, caches)
        self.drafters[index].prefill(self.queries(tree, caches, Expansion(index, (ROOT,), 1))[0])
        if (done := before - self._missing(index, tree.tokens, caches)) == PREFILL_ROWS:
            self.planner.drafter(index).record_prefill(done, clock() - start)
        elif not done:
            self._stalled.add(index)

    def begin(
        self,
        tree: Tree,
        caches: SequenceCaches,
        generated: int,
        place: int,
        batch_size: int,
        crowded: bool,
    ) -> bool:
        """Start a step, and return whether it drafts. `place` is the sequence's index in its batch,
        and `crowded` says that a prefill shares the pass, so extra rows are not cheap."""
        planner = self.planner
        planner.begin_step(len(tree.scored), place, batch_size, crowded)
        self._observers, self.candidates = [], 0
        if not (depth := self.depth(generated)):
            return False
        self.unprefilled = self._find_unprefilled(tree.tokens, caches, generated)
        if self._queuing is not None:
            adjusts = self._sampler.adjusts(len(tree.tokens))
            self._edits = edits_after(self._sampler, tree.tokens) if adjusts else None
            self.queued = None if adjusts and not self._edits else self._queuing
        cheap = []
        for index in self._in_tree:
            drafter = self.drafters[index]
            if drafter.needs_cheap_rows and not planner.rows_are_cheap:
                continue
            if in_tree := drafter.in_tree:
                cheap.append((index, in_tree(caches.drafter_state(index), caches.source)))
            if drafter.reads.candidates:
                self._observers.append(index)
                self.candidates = max(self.candidates, drafter.reads.candidates)
        self._proposal = self._strategy.propose(tree, planner, depth, cheap)
        return True

    def next_expansion(self, still_drafting: int) -> Expansion | None:
        """None once the tree is finished. `still_drafting` sequences share the drafters' calls."""
        self.planner.still_drafting = still_drafting
        return next(self._proposal, None)

    def queries(
        self,
        tree: Tree,
        caches: SequenceCaches,
        expansion: Expansion,
        queue: DraftQueue | None = None,
    ) -> list[Query]:
        index, sampler, queries = expansion.drafter, self._sampler, []
        reads, state = self.drafters[index].reads, caches.drafter_state(index)
        target = caches.target if reads.hidden_layers or reads.keys_and_values else None
        excerpt = None if self._reads_all[index] else self._excerpt.of(tree.tokens)
        for node in expansion.nodes:
            tokens, depth = tree.text_at(node), tree.depth(node)
            guess = Guesser(
                sampler,
                tree.noise,
                tokens,
                depth,
                expansion.branches,
                expansion.is_fixed,
                queue,
                self._edits,
            )
            query = Query(
                tokens if excerpt is None else excerpt.with_drafts(tree.path(node)),
                depth,
                sampler.prompt_length,
                expansion.limit,
                caches.source,
                state,
                guess,
                target,
                sampler.rule.needs_draft_probs,
                guess.after,
            )
            queries.append(query)
        return queries

    def add(self, tree: Tree, expansion: Expansion, drafts: Sequence[Draft]) -> None:
        """`drafts` answer the expansion's queries."""
        sampler, index, is_chain = self._sampler, expansion.drafter, expansion.branches == 1
        for place, node in enumerate(expansion.nodes):
            draft, limit = drafts[place], expansion.limit
            if isinstance(draft, PendingDraft):
                self.planner.add_pending(tree, node, index, draft.levels)
                continue
            added = tree.attach(
                node, index, draft.tokens, draft.confidence, draft.parents, limit, is_chain
            )
            if draft.probs is not None and sampler.rule.needs_draft_probs:
                keep_probs(tree, draft, added, sampler.vocab_size)
            if sampler.constraint:
                self._prune(tree, node, index)

    def learn(self, scores: Scores, caches: SequenceCaches, verdict: Verdict) -> None:
        tree, generated = scores.tree, len(verdict.nodes) or 1 + verdict.accepted_levels
        self.planner.end_step(tree, verdict.nodes, verdict.tokens, generated)
        if (ranked := scores.candidates) is not None:
            rows = [ranked[place] for place in range(len(scores.rows))]
            for index in self._observers:
                self.drafters[index].observe(tree, rows, caches.drafter_state(index))

    def text_for(self, index: int, tokens: Tokens) -> Tokens:
        """What this drafter reads of the text."""
        return tokens if self._reads_all[index] else self._excerpt.of(tokens)

    def _find_unprefilled(
        self, tokens: Tokens, caches: SequenceCaches, generated: int
    ) -> int | None:
        """Tell the planner how many tokens each drafter has yet to prefill. Returns one that needs
        more than a chunk and would be queried, so a drafter that does not pay is never
        prefilled."""
        found, left = None, self._sampler.max_tokens - generated
        is_fixed = self._sampler.settings.draft_length is not None
        for index in self._queried:
            missing = self._missing(index, tokens, caches)
            prefilled = missing <= PREFILL_ROWS or index in self._stalled
            self.planner.set_missing(index, missing, prefilled, left)
            if not prefilled and (is_fixed or self.planner.would_query(index)):
                found = index
        return found

    def _missing(self, index: int, tokens: Tokens, caches: SequenceCaches) -> int:
        text = self.text_for(index, tokens)
        return self.drafters[index].missing(text, caches.drafter_state(index))

    def _prune(self, tree: Tree, node: int, drafter: int) -> None:
        """Drop the drafts that the grammar forbids. A draft model's logits are already masked, but
        lookup's drafts are not."""
        assert self._sampler.constraint is not None
        for child, _ in tree.proposals(node, drafter):
            # A sampled draft must be verified, or the text would be biased.
            if child in tree.draft_probs or self._sampler.constraint.allows(tree.text_at(child)):
                self._prune(tree, child, drafter)
            else:
                tree.remove(child)
