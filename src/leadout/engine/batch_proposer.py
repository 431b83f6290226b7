"""Builds a batch's draft trees side by side, so that its sequences share the drafters' passes."""

from collections.abc import Callable

from leadout.engine.scheduler import Batch
from leadout.engine.sequence import Sequence, isolated
from leadout.kernels._drafting import Planner
from leadout.speculation.proposer import Proposer
from leadout.speculation.strategies import Expansion
from leadout.speculation.tree import Tree

Trees = dict[Sequence, Tree]
Call = list[tuple[Sequence, Proposer, Expansion]]  # what one call of one drafter is to expand


class BatchProposer:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock

    def propose(self, batch: Batch) -> Trees:
        """A tree for each decoding sequence, except those that fail or that are waiting for a
        drafter's prefill."""
        return self._trees(batch.decoding, batch)

    def _trees(self, sequences: list[Sequence], batch: Batch) -> Trees:
        trees: Trees = {}
        drafting: dict[Sequence, Proposer] = {}
        size, crowded, prefilled = len(batch.decoding), bool(batch.prefilling), False
        for place, sequence in enumerate(sequences):
            trees[sequence] = tree = sequence.new_tree()
            proposer, caches = sequence.proposer, sequence.caches
            if proposer is None or not proposer.begin(
                tree, caches, sequence.generated, place, size, crowded
            ):
                continue
            if proposer.unprefilled is None or sequence.unprefilled:
                drafting[sequence] = proposer
                continue
            del trees[sequence]
            # Prefill only one chunk in each step, so that other sequences hardly wait.
            if not prefilled:
                prefilled = True
                with isolated(sequence):
                    proposer.prefill(proposer.unprefilled, tree, caches, self._clock)
        while drafting:
            calls: dict[int, Call] = {}
            for sequence, proposer in [*drafting.items()]:
                try:
                    expansion = proposer.next_expansion(len(drafting))
                except Exception as error:  # from the sequence's grammar
                    sequence.fail(error)
                    del trees[sequence], drafting[sequence]
                    continue
                if expansion is None:
                    del drafting[sequence]
                else:
                    drafter = id(proposer.drafters[expansion.drafter])
                    calls.setdefault(drafter, []).append((sequence, proposer, expansion))
            for call in calls.values():
                try:
                    self._call(call, trees)
                except Exception as error:
                    for sequence, _, _ in call:
                        del trees[sequence], drafting[sequence]
                    trees |= self._recover(call, batch, error)
        return trees

    def _call(self, call: Call, trees: Trees) -> None:
        start, queries, served = self._clock(), [], []
        for sequence, proposer, expansion in call:
            queries += proposer.queries(trees[sequence], sequence.caches, expansion)
            served.append((proposer.planner, len(expansion.nodes)))
        index = expansion.drafter
        drafts = proposer.drafters[index].propose(queries)
        for sequence, proposer, expansion in call:
            proposer.add(trees[sequence], expansion, drafts)
            drafts = drafts[len(expansion.nodes) :]
        # One call may draft a whole fixed chain, so its time is not that of a single pass.
        if not all(expansion.is_fixed for _, _, expansion in call):
            Planner.record_call(served, index, self._clock() - start)

    def _recover(self, call: Call, batch: Batch, error: Exception) -> Trees:
        """A failed call does not say which query caused it, so each sequence is retried alone."""
        trees: Trees = {}
        for sequence, _, expansion in call:
            sequence.forget_drafter(expansion.drafter)
            if len(call) == 1:
                sequence.fail(error)
            else:
                trees |= self._trees([sequence], batch)
        return trees
