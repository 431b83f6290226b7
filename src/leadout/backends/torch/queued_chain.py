"""Drafting with a model on the target's GPU.

Querying it token by token would mean waiting for each answer. So the length of its chain is settled
first, and the runner queues the chain with the target's pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from leadout.speculation.planner.planner import Planner
from leadout.speculation.strategies import FixedChain, PlannedTree, Proposal
from leadout.speculation.tree import Tree

LONGEST = 15  # with the root, 16 rows; each further shape would be one more graph to record


@dataclass
class QueuedChain:
    """Serves one sequence. A step takes either the other drafters' drafts or the queued chain."""

    drafter: int
    context_length: int  # the draft model's
    fixed_order: Sequence[int] | None  # with a fixed draft length, the drafters to try in turn
    _length: int = 0

    def take_length(self) -> int:
        length, self._length = self._length, 0
        return length

    def propose(self, tree: Tree, planner: Planner, depth: int) -> Proposal:
        most = min(depth, max(self.context_length + 1 - len(tree.tokens), 0))
        drafters = self.fixed_order or range(len(planner.drafters))
        others = [drafter for drafter in drafters if drafter != self.drafter]
        if self.fixed_order:
            nodes = yield from FixedChain(others).propose(tree, planner, depth)
            self._length = most if len(nodes) == 1 else 0
        else:
            nodes = yield from PlannedTree(others).propose(tree, planner, depth)
            rivals = [node.path_acceptance for node in nodes[1:]]
            self._length = self._best_length(planner, min(most, LONGEST), rivals)
        return [tree.root] if self._length else nodes

    def _best_length(self, planner: Planner, most: int, rivals: Sequence[float]) -> int:
        """0 if drafts with the acceptance rates of `rivals` are the better use of the step."""
        record = planner.drafters[self.drafter]
        if not record.prefilled:
            return 0
        best, best_profit = 0, sum(rivals) - planner.row_price(0, len(rivals))
        if record.probe_due and best_profit < 1:
            best = min(1, most)
        tokens, link_price = 0.0, planner.rate * planner.query_seconds(self.drafter, 1)
        for length in range(1, (most if record.costs.known else min(most, 2)) + 1):
            tokens += record.hit_rate**length
            profit = tokens - planner.row_price(0, length) - length * link_price
            if profit > best_profit:
                best, best_profit = length, profit
        return best
