"""Builds a batch's draft trees side by side, so that its sequences share the drafters' passes."""

from collections.abc import Callable

from leadout.engine.scheduler import Batch
from leadout.engine.sequence import Sequence, isolated
from leadout.kernels._drafting import Planner
from leadout.model import Model, abilities
from leadout.speculation.draft_queue import DraftQueue
from leadout.speculation.proposer import Proposer
from leadout.speculation.strategies import Expansion
from leadout.speculation.tree import Tree

Trees = dict[Sequence, Tree]
Call = list[tuple[Sequence, Proposer, Expansion]]  # what one call of one drafter is to expand


class BatchProposer:
    def __init__(self, target: Model, clock: Callable[[], float]) -> None:
        device, self._clock = abilities(target).queue_device, clock
        self._pending_tokens = device and device.pending_tokens

    def propose(self, batch: Batch) -> tuple[Trees, DraftQueue | None]:
        """A tree for each decoding sequence, except those that fail or that are waiting for a
        drafter's prefill. The queue is there if the trees may hold pending tokens."""
        queue = DraftQueue(self._pending_tokens(), self._clock) if self._pending_tokens else None
        trees = self._trees(batch.decoding, batch, queue)
        return trees, queue if queue and queue.is_used else None

    def _trees(self, sequences: list[Sequence], batch: Batch, queue: DraftQueue | None) -> Trees:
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
            calls: dict[tuple[int, bool], Call] = {}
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
                    index = expansion.drafter
                    kind = id(proposer.drafters[index]), index == proposer.queued
                    calls.setdefault(kind, []).append((sequence, proposer, expansion))
            for (_, is_queued), call in calls.items():
                try:
                    self._call(call, trees, queue if is_queued else None)
                except Exception as error:
                    for sequence, _, _ in call:
                        del trees[sequence], drafting[sequence]
                    trees |= self._recover(call, batch, queue, error)
        return trees

    def _call(self, call: Call, trees: Trees, queue: DraftQueue | None) -> None:
        start, queries, served = self._clock(), [], []
        if queue:
            queue.begin_call()
        for sequence, proposer, expansion in call:
            queries += proposer.queries(trees[sequence], sequence.caches, expansion, queue)
            served.append((proposer.planner, len(expansion.nodes)))
        index = expansion.drafter
        drafts = proposer.drafters[index].propose(queries)
        for sequence, proposer, expansion in call:
            proposer.add(trees[sequence], expansion, drafts)
            drafts = drafts[len(expansion.nodes) :]
        # One call may draft a whole fixed chain, so its time is not that of a single pass.
        timer = None
        if not all(expansion.is_fixed for _, _, expansion in call):
            timer = Planner.record_call(served, index, None if queue else self._clock() - start)
        if queue:
            queue.end_call(timer)

    def _recover(
        self, call: Call, batch: Batch, queue: DraftQueue | None, error: Exception
    ) -> Trees:
        """A failed call does not say which query caused it, so each sequence is retried alone."""
        trees: Trees = {}
        for sequence, _, expansion in call:
            sequence.forget_drafter(expansion.drafter)
            if len(call) == 1:
                sequence.fail(error)
            else:
                trees |= self._trees([sequence], batch, queue)
        return trees
