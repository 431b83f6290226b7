"""Ways to build a step's draft tree.

A strategy does not call a drafter. It yields the nodes that it wants expanded, so that the engine
can serve every sequence of a batch with one call. It ends by choosing the drafts to be scored.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from leadout.kernels._drafting import Planner, TreeDrafter
from leadout.sampling.sampler import Grammar
from leadout.speculation.tree import ROOT, Tree

BRANCHES = 3  # children that one query gives a node; a fourth seldom pays for its row
WIDE_BRANCHES = 6  # the same, where rows are cheap
LONGEST_CHAIN = 40  # that the planner requests in one query


@dataclass(slots=True)
class Expansion:
    """Nodes after which one drafter is to propose tokens."""

    drafter: int
    nodes: Sequence[int]
    limit: int  # the longest chain after each
    branches: int = 1  # 1 requests a chain
    is_fixed: bool = False  # whether all `limit` tokens are wanted, however unsure the drafter is


Proposal = Iterator[Expansion]
# Drafters that the planner itself asks about every node of a tree, each with its index.
TreeDrafters = Sequence[tuple[int, TreeDrafter]]


class Strategy(Protocol):
    def propose(self, tree: Tree, planner: Planner, depth: int, cheap: TreeDrafters) -> Proposal:
        """`depth` is the longest chain of drafts, and at least 1."""


@dataclass(frozen=True)
class FixedChain:
    """γ drafts, as in the papers. Each drafter in turn continues the chain as far as it can."""

    drafters: Sequence[int]

    def propose(self, tree: Tree, planner: Planner, depth: int, cheap: TreeDrafters) -> Proposal:
        tip = ROOT
        for drafter in self.drafters:
            while depth and not tree.ends_at(tip):
                yield Expansion(drafter, (tip,), depth, is_fixed=True)
                if not (proposed := tree.chain(tip)):
                    break
                tree.add_scored(proposed)
                tip, depth = proposed[-1], depth - len(proposed)


@dataclass(frozen=True)
class PlannedChain:
    """A chain for the rules that take no trees. Whether a draft will be verified is settled before
    it is drawn, because dropping a drawn draft for its low probability would bias the text."""

    drafters: Sequence[int]

    def propose(self, tree: Tree, planner: Planner, depth: int, cheap: TreeDrafters) -> Proposal:
        if planner.explore(depth, depth) == 0:
            return
        tip = ROOT
        for drafter in self.drafters:
            while tree.drafted < depth and not tree.ends_at(tip):
                if not planner.extends_chain(tree, drafter, tip):
                    break
                yield Expansion(drafter, (tip,), min(depth - tree.drafted, LONGEST_CHAIN))
                proposed, paying = tree.chain(tip), planner.chain_length(tree)
                if tree.draft_probs.keys().isdisjoint(proposed):
                    del proposed[max(paying - tree.drafted, 0) :]
                tree.add_scored(proposed)
                tip = proposed[-1] if proposed else tip
                if not proposed or tree.chain(tip):
                    tree.cut_children(tip)
                    break


@dataclass(frozen=True)
class PlannedTree:
    """Grows the tree likeliest node first: it branches where the drafters are unsure, and deepens
    where they are sure. Lookup and recycling are queried at every node, so they can extend any
    drafter's tokens."""

    drafters: Sequence[int]  # those that take queries
    constraint: Grammar | None

    def propose(self, tree: Tree, planner: Planner, depth: int, cheap: TreeDrafters) -> Proposal:
        grammar = self.constraint
        allows = (lambda node: grammar.allows(tree.text_at(node))) if grammar and cheap else None
        branches = WIDE_BRANCHES if planner.rows_are_cheap else BRANCHES
        planner.grow(tree, cheap, depth, allows)
        expanded = True
        while expanded:
            expanded = False
            for drafter in self.drafters:
                if nodes := planner.nodes_to_expand(tree, drafter, depth):
                    limit = min(depth - tree.depth(nodes[-1]), LONGEST_CHAIN)
                    yield Expansion(drafter, nodes, limit, branches)
                    planner.grow(tree, cheap, depth, allows)
                    expanded = True
        planner.select(tree)
