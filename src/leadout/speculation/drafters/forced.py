"""Drafts the tokens that a constraint leaves no choice about."""

from collections.abc import Sequence

from leadout.constraints.constraint import Constraint
from leadout.speculation.drafters.protocol import DeclaredDrafter, Draft, Query


class ForcedDrafter(DeclaredDrafter):
    """Serves one sequence. The target verifies these drafts like any others: it needs them in its
    cache anyway, and its log-probabilities may be wanted."""

    def __init__(self, constraint: Constraint) -> None:
        self._constraint = constraint

    def propose(self, queries: Sequence[Query]) -> list[Draft]:
        runs = (self._constraint.forced(query.tokens)[: query.limit] for query in queries)
        return [Draft(tokens, [1.0] * len(tokens)) for tokens in runs]
