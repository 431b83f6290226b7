"""A step's drafts. A chain is a tree with one branch, and plain decoding is a bare root."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from leadout.backends.torch.orders import Chosen
from leadout.cache.cached_tokens import Path
from leadout.kernels import Floats


@dataclass(eq=False, slots=True)
class Node:
    path: Path = ()  # the tokens from the end of the committed text to here
    children: dict[int, "Node"] = field(default_factory=dict)
    # By drafter, for each that was asked here: its confidence in each next token that it named.
    votes: dict[int, dict[int, float]] = field(default_factory=dict)
    chance: float = 1.0  # of being accepted if its parent is
    reach: float = 1.0  # of being accepted
    draft_probs: Floats | None = None  # q, if the token was drawn from one
    logits: Floats | None = None  # the target's, for the token after this one
    chosen: Chosen | None = None  # in their place, the token that a GPU chose from them
    queued: int = 0  # at a root: the length of the chain that a GPU is to draw from here

    @property
    def verified(self) -> bool:
        return self.logits is not None or self.chosen is not None

    def child(self, token: int) -> "Node":
        if token not in self.children:
            self.children[token] = Node((*self.path, token))
        return self.children[token]

    def verified_child(self, token: int) -> "Node | None":
        child = self.children.get(token)
        return child if child and child.verified else None

    def likeliest_chain(self) -> list["Node"]:
        """The likeliest verified child, its likeliest, and so on."""
        chain, node = [], self
        while verified := [child for child in node.children.values() if child.verified]:
            node = max(verified, key=lambda child: child.chance)
            chain.append(node)
        return chain

    def walk(self) -> Iterator["Node"]:
        """Depth first and likeliest first, so that accepted tokens seldom move in the cache."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack += sorted(node.children.values(), key=lambda child: child.chance)
