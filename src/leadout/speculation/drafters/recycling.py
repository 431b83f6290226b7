"""Token recycling (Luo et al. 2024): drafts from the target's own earlier predictions.

Every scored row, rejected ones too, says what the target expects after the row's last tokens. When
those tokens come again, its candidates are drafted. The table belongs to one sequence.
"""

import heapq
import math
from collections.abc import Sequence
from typing import Any

from leadout.kernels import top
from leadout.speculation.drafters.protocol import DeclaredDrafter, Draft, Query, Reads
from leadout.speculation.tree import Tree

Key = tuple[int, ...]
Table = dict[Key, dict[int, float]]  # after these tokens, the probability of each candidate

CANDIDATES = 6
# By the length of the key, how much of the target's earlier probability carries over.
TRUST = {2: 0.6, 1: 0.35}
NEWEST_WEIGHT = 0.5  # of a row's candidates, against those that its key already had
LEAST_ACCEPTANCE = 0.03
MAX_NODES = 12
MAX_KEYS = 1 << 15  # the least recently written go first


class RecyclingDrafter(DeclaredDrafter):
    reads = Reads(logits=True)

    def observe(self, tree: Tree, state: dict[str, Any]) -> None:
        table: Table = state.setdefault("table", {})
        last = tuple(tree.tokens[-max(TRUST) :])
        for node in tree.nodes:
            if node.logits is None:
                continue
            ids, scores = top(node.logits, CANDIDATES)
            weights = [math.exp(score - scores[0]) for score in scores]
            if not (ids and math.isfinite(total := sum(weights))):
                continue
            for length in TRUST:
                key = (*last, *node.path)[-length:]
                earlier = table.pop(key, {})
                share = NEWEST_WEIGHT if earlier else 1
                merged = {token: (1 - share) * p for token, p in earlier.items()}
                for token, weight in zip(ids, weights, strict=True):
                    merged[token] = merged.get(token, 0) + share * weight / total
                table[key] = dict(sorted(merged.items(), key=lambda item: -item[1])[:CANDIDATES])
        while len(table) > MAX_KEYS:
            del table[next(iter(table))]

    def propose(self, queries: Sequence[Query]) -> list[Draft]:
        return [_likeliest_tree(query.state.get("table", {}), query) for query in queries]


def _likeliest_tree(table: Table, query: Query) -> Draft:
    tokens, confidence, parents = list[int](), list[float](), list[int]()
    frontier: list[tuple[float, int, float, Key]] = []  # (-acceptance, parent, confidence, text)

    def expand(parent: int, acceptance: float, text: Key) -> None:
        for token, chance in _candidates(table, text).items():
            if acceptance * chance > LEAST_ACCEPTANCE:
                heapq.heappush(frontier, (-acceptance * chance, parent, chance, (*text, token)))

    expand(-1, 1.0, start := tuple(query.tokens[-max(TRUST) :]))
    while frontier and len(tokens) < MAX_NODES:
        negated, parent, chance, text = heapq.heappop(frontier)
        tokens.append(text[-1])
        confidence.append(chance)
        parents.append(parent)
        if len(text) - len(start) < query.limit:
            expand(len(tokens) - 1, -negated, text)
    return Draft(tokens, confidence, parents)


def _candidates(table: Table, text: Key) -> dict[int, float]:
    """A shorter key gets the probability that the longer ones leave."""
    chances: dict[int, float] = {}
    left = 1.0
    for length, trust in TRUST.items():
        if found := table.get(text[-length:]):
            for token, probability in found.items():
                chances[token] = chances.get(token, 0) + left * trust * probability
            left *= 1 - trust
    return chances
