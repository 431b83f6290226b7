"""Token recycling (Luo et al. 2024): drafts from the target's own earlier predictions.

The table, which is in csrc/drafting/recycling.h, belongs to one sequence.
"""

from collections.abc import Sequence
from typing import Any

from leadout.cache.tokens import Tokens
from leadout.kernels._drafting import RECYCLED_CANDIDATES, Nodes, RecyclingTable
from leadout.logits import Ranked
from leadout.speculation.drafters.protocol import DeclaredDrafter, Draft, Query, Reads
from leadout.speculation.tree import ROOT, Tree

MAX_KEYS = 1 << 16  # at most about 7 MB


class RecyclingDrafter(DeclaredDrafter):
    reads = Reads(candidates=RECYCLED_CANDIDATES)

    def __init__(self, needs_cheap_rows: bool = False) -> None:
        self.needs_cheap_rows = needs_cheap_rows

    def in_tree(self, state: dict[str, Any], source: Sequence[int]) -> RecyclingTable:
        if "table" not in state:
            state["table"] = RecyclingTable(MAX_KEYS)
        table: RecyclingTable = state["table"]
        return table

    def observe(self, tree: Tree, rows: Sequence[Ranked], state: dict[str, Any]) -> None:
        self.in_tree(state, ()).learn(tree, rows)

    def propose(self, queries: Sequence[Query]) -> list[Draft]:
        """Where no tree is grown, a query gets the likeliest candidate."""
        drafts = []
        for query in queries:
            tree = Nodes(Tokens.of(query.tokens), (), 0)
            found = dict(self.in_tree(query.state, ()).candidates(tree, ROOT))
            best = sorted(found, key=found.__getitem__, reverse=True)[:1]
            drafts.append(Draft(best, [found[token] for token in best]))
        return drafts
