"""Builds a batch's draft trees side by side, so that its sequences share the drafters' passes."""

from collections.abc import Callable

from leadout.engine.scheduler import Batch
from leadout.engine.sequence import Sequence, isolated
from leadout.sampling.noise import Noise
from leadout.speculation.strategies import Expansion
from leadout.speculation.tree import Tree

Call = dict[Sequence, Expansion]  # what one call of one drafter is to expand


class BatchProposer:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock

    def propose(self, batch: Batch) -> dict[Sequence, Tree]:
        """A tree for each decoding sequence, but for those that fail."""
        for sequence, drafter in batch.drafter_prefills.items():
            with isolated(sequence):
                start, proposer = self._clock(), sequence.proposer
                if tokens := proposer.prefill(drafter, _new_tree(sequence), sequence.caches):
                    costs = proposer.planner.drafters[drafter].prefill_costs
                    costs.observe(tokens, self._clock() - start)
        for sequence in batch.decoding:
            planner = sequence.proposer.planner
            planner.batch_size, planner.beside_prefill = len(batch.decoding), bool(batch.prefilling)
        return self._trees(batch.decoding)

    def _trees(self, sequences: list[Sequence]) -> dict[Sequence, Tree]:
        trees = {sequence: _new_tree(sequence) for sequence in sequences}
        proposals = {
            sequence: sequence.proposer.propose(tree, sequence.caches, sequence.generated)
            for sequence, tree in trees.items()
        }
        while proposals:
            calls: dict[int, Call] = {}
            for sequence, proposal in list(proposals.items()):
                sequence.proposer.planner.still_drafting = len(proposals)
                try:
                    expansion = next(proposal)
                except StopIteration as finished:
                    trees[sequence].nodes = finished.value
                    del proposals[sequence]
                else:
                    drafter = sequence.proposer.drafters[expansion.drafter]
                    calls.setdefault(id(drafter), {})[sequence] = expansion
            for call in calls.values():
                try:
                    self._call(call, trees)
                except Exception as error:
                    for sequence in call:
                        del proposals[sequence], trees[sequence]
                    trees |= self._recover(call, error)
        return trees

    def _call(self, call: Call, trees: dict[Sequence, Tree]) -> None:
        start = self._clock()
        places = [(sequence, node) for sequence in call for node in call[sequence].nodes]
        first, index = places[0][0].proposer, call[places[0][0]].drafter
        queries = [s.proposer.query(trees[s], s.caches, call[s], node) for s, node in places]
        drafts = first.drafters[index].propose(queries)
        for (sequence, node), draft in zip(places, drafts, strict=True):
            sequence.proposer.add(trees[sequence], call[sequence], node, draft)
        records = [sequence.proposer.planner.drafters[index] for sequence in call]
        if all(record.warm for record in records):
            records[0].costs.observe(len(places), self._clock() - start)
        elif prefilled := sum(record.missing for record in records):
            records[0].prefill_costs.observe(prefilled, self._clock() - start)
        for sequence, expansion in call.items():
            sequence.proposer.planner.record_queries(index, len(expansion.nodes))

    def _recover(self, call: Call, error: Exception) -> dict[Sequence, Tree]:
        """A failed call does not say whose query was at fault, so each starts again by itself."""
        trees: dict[Sequence, Tree] = {}
        for sequence, expansion in call.items():
            sequence.caches.drafter_states.pop(expansion.drafter, None)
            if len(call) == 1:
                sequence.error = error
            else:
                trees |= self._trees([sequence])
        return trees


def _new_tree(sequence: Sequence) -> Tree:
    noise = Noise(sequence.seed, sequence.generated, sequence.choice)
    roots = sequence.verifier.roots()
    return Tree(sequence.tokens, noise, sequence.sampler.rules.end, roots, roots)
