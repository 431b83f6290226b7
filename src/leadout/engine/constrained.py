"""Requests with a constraint, which spend no rows on drafts that it forbids."""

from leadout.constraints.constraint import Constraint
from leadout.engine.request import Request
from leadout.speculation.beam_search import BeamRequest
from leadout.speculation.strategies import Growth
from leadout.speculation.tree import Node


class ConstrainedRequest(Request):
    """A draft model's logits are masked. Lookup and its like have none, so their drafts are cut."""

    def grow(self) -> Growth:
        growth = super().grow()
        while True:
            try:
                ask = next(growth)
            except StopIteration as finished:
                return list(finished.value)
            yield ask
            self._cut(list(ask.nodes), ask.drafter)

    def _cut(self, nodes: list[Node], drafter: int) -> None:
        constraint = self.sampler.constraint
        assert isinstance(constraint, Constraint)
        while nodes:
            node = nodes.pop()
            for token in list(node.votes.get(drafter, ())):
                child = node.children[token]
                # A draft that was drawn must be judged, or the text would be biased.
                if child.draft_probs is not None or constraint.allows([*self.tokens, *child.path]):
                    nodes.append(child)
                else:
                    del node.children[token]
                    for named in node.votes.values():
                        named.pop(token, None)


class ConstrainedBeamRequest(ConstrainedRequest, BeamRequest):
    pass
