"""A step's draft tree, and what the target's pass says about its nodes."""

from collections.abc import Sequence
from dataclasses import dataclass

from leadout.cache.tokens import Tokens
from leadout.kernels import Floats
from leadout.kernels._drafting import Nodes
from leadout.logits import Logits, Ranked, RankedRows
from leadout.noise import Noise
from leadout.sampling.sampler import Sampler

ROOT, NO_NODE = 0, -1


class Tree(Nodes):
    """A node is an index into flat arrays. A chain is a tree with one branch, and plain decoding
    is a bare root."""

    __slots__ = ("draft_probs", "noise")

    def __init__(self, tokens: Tokens, noise: Noise, sampler: Sampler) -> None:
        Nodes.__init__(self, tokens, sampler.end_tokens, sampler.vocab_size)
        self.noise = noise  # of this step, shared by the drafters and the target
        self.draft_probs: dict[int, Floats] = {}  # q, for the nodes that were drawn from one


@dataclass(slots=True)
class Scores:
    """`rows`, `choices` and `candidates` have an item for each of `tree.scored`."""

    tree: Tree
    logits: Logits  # of the whole pass
    rows: Sequence[int]
    choices: RankedRows | None  # the target's token, if the verifier asked for it
    candidates: RankedRows | None  # its likeliest tokens, if a drafter asked for them

    def logits_at(self, node: int) -> Floats:
        return self.logits.row(self.rows[self.tree.place(node)])

    def resolved(self, first: int, ids: Sequence[int]) -> "Scores":
        """The scores once the tree has the ids of its pending tokens, which may merge nodes."""
        places = self.tree.resolve(first, ids)
        choices, candidates = (
            each and _Moved(each, places) for each in (self.choices, self.candidates)
        )
        return Scores(self.tree, self.logits, [self.rows[n] for n in places], choices, candidates)


@dataclass(slots=True)
class _Moved:
    ranked: RankedRows
    places: Sequence[int]

    def __getitem__(self, index: int) -> Ranked:
        return self.ranked[self.places[index]]
