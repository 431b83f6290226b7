"""Ways to build a step's draft tree.

A strategy does not call a drafter. It yields the nodes that it wants expanded, so that the engine
can serve every sequence of a batch with one call. It returns the nodes that the target is to score.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Protocol

from leadout.speculation.planner.costs import MAX_ROWS
from leadout.speculation.planner.planner import Planner
from leadout.speculation.tree import Node, Tree

BRANCHES = 3  # children of one node; a fourth is hardly ever accepted often enough to pay
LONGEST_CHAIN = 40  # that the planner requests in one query
LEAST_ACCEPTANCE = 0.01  # no row of a pass is cheap enough for a draft less likely than this


@dataclass(frozen=True)
class Expansion:
    """Nodes after which one drafter is to propose tokens."""

    drafter: int
    nodes: Sequence[Node]
    limit: int  # the longest chain after each
    branches: int = 1  # 1 requests a chain


Proposal = Generator[Expansion, None, list[Node]]


class Strategy(Protocol):
    def propose(self, tree: Tree, planner: Planner, depth: int) -> Proposal:
        """`depth` is the most drafts in a row, and at least 1."""


@dataclass(frozen=True)
class FixedChain:
    """γ drafts, as in the papers. Each drafter in turn continues the chain as far as it can."""

    drafters: Sequence[int]

    def propose(self, tree: Tree, planner: Planner, depth: int) -> Proposal:
        chain = [tree.root]
        for drafter in self.drafters:
            while len(chain) <= depth and not tree.ends_at(chain[-1]):
                yield Expansion(drafter, chain[-1:], depth + 1 - len(chain))
                if not chain[-1].children:
                    break
                chain = list(tree.root.walk())
        return chain


@dataclass(frozen=True)
class PlannedChain:
    """A chain for the rules that take no trees. Whether a draft will be verified is settled before
    it is drawn, because dropping a drawn draft for its low probability would bias the text."""

    drafters: Sequence[int]

    def propose(self, tree: Tree, planner: Planner, depth: int) -> Proposal:
        chain = [tree.root]
        if planner.explore(depth, depth) == 0:
            return chain
        for drafter in self.drafters:
            while len(chain) <= depth and not tree.ends_at(tip := chain[-1]):
                price = planner.row_price(len(chain) - 1)
                pays = planner.nodes_to_expand(drafter, [tip.path_acceptance], price)
                if not (pays or planner.drafters[drafter].probe_due):
                    break
                yield Expansion(drafter, [tip], min(depth + 1 - len(chain), LONGEST_CHAIN))
                _rank(tree.root, planner)
                proposed = list(tip.walk())[1:]
                if not any(node.draft_probs is not None for node in proposed):
                    count = _drafts_to_verify(planner, chain + proposed)
                    del proposed[max(0, count + 1 - len(chain)) :]
                chain += proposed
                if not proposed or chain[-1].children:
                    chain[-1].children.clear()
                    break
        return chain


@dataclass(frozen=True)
class PlannedTree:
    """Spends the pass's cheap rows where acceptance is likeliest: on alternatives where the
    drafters are unsure, and on depth where they are sure."""

    drafters: Sequence[int]

    def propose(self, tree: Tree, planner: Planner, depth: int) -> Proposal:
        ranked, expanded = [tree.root], True
        while expanded:
            expanded = False
            for drafter in self.drafters:
                if nodes := self._nodes_to_expand(tree, planner, depth, drafter, ranked):
                    limit = min(depth - len(nodes[-1].path), LONGEST_CHAIN)
                    yield Expansion(drafter, nodes, limit, BRANCHES)
                    ranked, expanded = _rank(tree.root, planner), True
        count = planner.explore(_drafts_to_verify(planner, ranked), len(ranked) - 1)
        chosen = set(ranked[: count + 1])
        return [node for node in tree.root.walk() if node in chosen]

    def _nodes_to_expand(
        self, tree: Tree, planner: Planner, depth: int, drafter: int, ranked: Sequence[Node]
    ) -> list[Node]:
        """Shallowest first."""
        record, count = planner.drafters[drafter], _drafts_to_verify(planner, ranked)
        # A new draft takes one more row, or the row of the least likely draft.
        price = min(planner.row_price(count), ranked[count].path_acceptance)
        # The probability that the target gets to a node, and then chooses none of its children.
        misses = {
            node: node.path_acceptance * (1 - sum(c.acceptance for c in node.children.values()))
            for node in (ranked[:1] if record.block > 1 else ranked[: count + 1])
            if drafter not in node.votes and len(node.path) < depth and not tree.ends_at(node)
        }
        nodes = sorted(misses, key=misses.__getitem__, reverse=True)
        del nodes[planner.nodes_to_expand(drafter, [misses[node] for node in nodes], price) :]
        if not nodes and record.probe_due:
            return [tree.root]
        return sorted(nodes, key=lambda node: len(node.path))


def _drafts_to_verify(planner: Planner, nodes: Sequence[Node]) -> int:
    return planner.drafts_to_verify([node.path_acceptance for node in nodes[1:]])


def _rank(root: Node, planner: Planner) -> list[Node]:
    """Estimate each node's acceptance. Returns those that might pay for a row, likeliest first."""
    nodes = [root]
    for node in nodes:
        rates = {t: planner.calibration.acceptance_rate(node.votes, t) for t in node.children}
        scale = 1 / max(1, sum(rates.values()) / 0.998)  # at most one child is accepted
        for token, child in node.children.items():
            child.acceptance = rates[token] * scale
            child.path_acceptance = node.path_acceptance * child.acceptance
            if child.path_acceptance > LEAST_ACCEPTANCE:
                nodes.append(child)
    return sorted(nodes, key=lambda node: -node.path_acceptance)[:MAX_ROWS]
