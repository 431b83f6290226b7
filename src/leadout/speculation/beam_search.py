"""Beam search, as another way to verify a tree. The beams are branches in one cache.

Each level of the search needs the target's logits for every beam. So drafts save a pass whenever
they hold all the next beams, and the result cannot depend on them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from leadout.kernels import top
from leadout.sampling.logprobs import TokenLogprob, token_logprob
from leadout.sampling.sampler import NoTokenError, Sampler, log_probabilities
from leadout.speculation.planner.planner import Planner
from leadout.speculation.strategies import Expansion, Proposal
from leadout.speculation.tree import Node, Tree
from leadout.speculation.verifiers import Verdict, Verifier

MAX_PLANNED_LEVELS = 8


@dataclass(frozen=True)
class Beam:
    node: Node
    score: float
    logprobs: tuple[TokenLogprob, ...] = ()


class BeamSearch(Verifier):
    """Scores, ties and the stopping rule are those of transformers' default beam search."""

    def __init__(self, sampler: Sampler, planner: Planner) -> None:
        super().__init__(sampler)
        self._planner = planner
        self.beams = [Beam(Node(), 0.0)]
        self._finished: list[Beam] = []  # best first, with the length penalty in their scores

    def roots(self) -> list[Node]:
        self.beams = [Beam(Node(beam.node.path), beam.score, beam.logprobs) for beam in self.beams]
        return [beam.node for beam in self.beams]

    def verify(self, tree: Tree) -> Verdict:
        """Commits nothing until the search is over."""
        levels = 0
        while True:
            queried = {drafter for beam in self.beams for drafter in beam.node.votes}
            self._extend(tree)
            if self._is_over():
                return self._best(levels)
            all_scored = all(beam.node.scored for beam in self.beams)
            for drafter in queried:
                self._planner.drafters[drafter].record_outcome(all_scored)
            if not all_scored:
                return Verdict([], None, accepted_levels=levels)
            levels += 1

    def _extend(self, tree: Tree) -> None:
        """Move every beam on by one token."""
        settings, length = self._sampler.settings, self.uncommitted + 1
        width = settings.num_beams
        kept = max(2, 1 + len(tree.end)) * width  # enough to fill the beams whichever of them end
        candidates = []
        for beam in self.beams:
            assert beam.node.logits is not None
            logprobs = log_probabilities(beam.node.logits)
            scores = self._sampler.adjusted(tree.text_at(beam.node), logprobs)
            for token, score in zip(*top(scores + np.float32(beam.score), kept), strict=True):
                candidates.append((score, token, beam, logprobs))
        candidates.sort(key=lambda candidate: -candidate[0])

        beams: list[Beam] = []
        finished = list(self._finished)
        for rank, (score, token, beam, logprobs) in enumerate(candidates[:kept]):
            ends = token in tree.end or length == self._sampler.max_tokens
            if (rank if ends else len(beams)) >= width:
                continue
            entries = beam.logprobs
            if settings.logprobs is not None:
                entries += (token_logprob(token, logprobs, settings.logprobs),)
            score = self._penalized(score, length) if ends else score
            (finished if ends else beams).append(Beam(beam.node.child(token), score, entries))
        self.beams, self.uncommitted = beams, length
        self._finished = sorted(finished, key=lambda beam: -beam.score)[:width]

    def _penalized(self, score: float, length: int) -> float:
        return float(np.float32(score / length**self._sampler.settings.length_penalty))

    def _is_over(self) -> bool:
        if not self.beams:
            return True
        best = self._penalized(self.beams[0].score, self.uncommitted)
        is_full = len(self._finished) == self._sampler.settings.num_beams
        return is_full and best <= self._finished[-1].score

    def _best(self, levels: int) -> Verdict:
        if not self._finished:
            raise NoTokenError
        best, self.uncommitted = self._finished[0], 0
        logprobs = None if self._sampler.settings.logprobs is None else [*best.logprobs]
        return Verdict([*best.node.path], logprobs, accepted_levels=levels)


@dataclass(frozen=True)
class DraftBeams:
    """The draft's own, wider beam search from the target's beams (Leviathan et al., A.4)."""

    search: BeamSearch
    drafters: Sequence[int]  # only the first is queried
    fixed: bool  # whether the depth is the caller's, and not the planner's

    def propose(self, tree: Tree, planner: Planner, depth: int) -> Proposal:
        scores, drafter = {beam.node: beam.score for beam in self.search.beams}, self.drafters[0]
        nodes, record = list(scores), planner.drafters[drafter]
        width = len(nodes) + (len(nodes) + 1) // 2
        for level in range(1, 1 + (depth if self.fixed else min(depth, MAX_PLANNED_LEVELS))):
            if not (self.fixed or record.probe_due):
                price = planner.row_price(len(nodes) - len(tree.roots), width)
                price += planner.rate * record.costs(len(scores))
                if not record.prefilled or record.hit_rate**level < price:
                    break
            yield Expansion(drafter, list(scores), 1, width)
            found = {
                node.children[token]: score + math.log(max(confidence, 1e-30))
                for node, score in scores.items()
                for token, confidence in node.votes[drafter].items()
                if token not in tree.end
            }
            best = sorted(found, key=found.__getitem__, reverse=True)[:width]
            scores = {node: found[node] for node in best}
            nodes += best
            if not best:
                break
        return nodes
