"""A step's draft tree. A chain is a tree with one branch, and plain decoding is a bare root."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from leadout.cache.tokens import Path, Tokens
from leadout.kernels import Floats
from leadout.sampling.noise import Noise


@dataclass(eq=False, slots=True)
class Node:
    path: Path = ()
    children: dict[int, "Node"] = field(default_factory=dict)
    # For each drafter that was queried here, its confidence in each next token that it proposed.
    votes: dict[int, dict[int, float]] = field(default_factory=dict)
    acceptance: float = 1.0  # the estimated probability of being accepted if its parent is
    path_acceptance: float = 1.0  # the same for the whole path from the root
    draft_probs: Floats | None = None  # q, if the token was drawn from a distribution
    logits: Floats | None = None  # the target's, for the token after this one

    @property
    def scored(self) -> bool:
        return self.logits is not None

    def child(self, token: int) -> "Node":
        if token not in self.children:
            self.children[token] = Node((*self.path, token))
        return self.children[token]

    def scored_child(self, token: int) -> "Node | None":
        child = self.children.get(token)
        return child if child and child.scored else None

    def likeliest_chain(self) -> Path:
        """The tokens of the likeliest scored child, of its likeliest, and so on."""
        node = self
        while scored := [child for child in node.children.values() if child.scored]:
            node = max(scored, key=lambda child: child.acceptance)
        return node.path[len(self.path) :]

    def walk(self) -> Iterator["Node"]:
        """Depth first and likeliest first, so that accepted tokens seldom move in the cache."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack += sorted(node.children.values(), key=lambda child: child.acceptance)


@dataclass(eq=False)
class Tree:
    tokens: Tokens  # the committed text, which the tree continues
    noise: Noise  # of this step, shared by the drafters and the target
    end: frozenset[int]  # the tokens that end an answer
    roots: list[Node]  # one, or one for each beam
    nodes: list[Node]  # those that the target scores: the roots, then drafts, parents first

    @property
    def root(self) -> Node:
        return self.roots[0]

    @property
    def drafted(self) -> int:
        return len(self.nodes) - len(self.roots)

    def outcomes(self, drafter: int, accepted: Sequence[int]) -> tuple[int, int]:
        """How many of the scored drafts that this drafter proposed were accepted, and rejected."""
        drafts = (n.scored_child(token) for n in self.nodes for token in n.votes.get(drafter, ()))
        kept = [draft.path == tuple(accepted[: len(draft.path)]) for draft in drafts if draft]
        return sum(kept), len(kept) - sum(kept)

    def text_at(self, node: Node) -> Tokens:
        return self.tokens.with_drafts(node.path)

    def ends_at(self, node: Node) -> bool:
        return bool(node.path) and node.path[-1] in self.end
