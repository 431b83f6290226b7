"""Beam search, as another way of choosing among scored nodes. The beams are branches in one cache.

A step of the search needs the target's logits for every beam. So drafts save a pass whenever they
hold all the next beams, and the result cannot depend on them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from leadout.engine.request import Request
from leadout.engine.results import Chunk, TokenLogprob
from leadout.kernels import top
from leadout.sampling.sampler import NoTokenError, log_probabilities
from leadout.speculation import strategies as growth
from leadout.speculation.tree import Node

MAX_LEVELS = 8


@dataclass(frozen=True)
class Beam:
    node: Node
    score: float
    logprobs: tuple[TokenLogprob, ...] = ()


class BeamRequest(Request):
    """Scores, ties and the stopping rule are those of transformers' default beam search."""

    _beams: Sequence[Beam] = ()
    _finished: Sequence[Beam] = ()  # best first, with the length penalty in their scores

    @property
    def written(self) -> int:
        return len(self._beams[0].node.path) if self._beams else super().written

    def grow(self) -> growth.Growth:
        beams = self._beams or [Beam(Node(), 0.0)]
        self._beams = [Beam(Node(beam.node.path), beam.score, beam.logprobs) for beam in beams]
        scores = {beam.node: beam.score for beam in self._beams}
        self.team.planner.begin(len(scores))
        if (depth := self._draft_depth()) == 0:
            return growth.no_drafts(list(scores))
        fixed = self.settings.draft_length is not None
        depth = depth if fixed else min(depth, MAX_LEVELS)
        planner, drafter = self.team.planner, self.team.for_chains[0]
        return growth.draft_beams(scores, planner, drafter, depth, fixed, self.sampler.rules.end)

    def advance(self, nodes: Sequence[Node]) -> Chunk:
        drafted, accepted = len(nodes) - len(self._beams), 0
        while True:
            asked = {drafter for beam in self._beams for drafter in beam.node.votes}
            self._extend()
            if self._is_settled():
                break
            guessed = all(beam.node.logits is not None for beam in self._beams)
            for drafter in asked:
                self.team.planner.drafters[drafter].judged(guessed)
            if not guessed:
                break
            accepted += 1
        self.team.planner.end(drafted, accepted + 1)
        self.stats.drafted += drafted
        self.stats.accepted += accepted
        return self._conclude() if self._is_settled() else Chunk("", [], drafted=drafted)

    def _extend(self) -> None:
        """Move every beam on by one token."""
        width, end = self.settings.num_beams, self.sampler.rules.end
        length = self.written + 1
        kept = max(2, 1 + len(end)) * width  # enough to fill the beams whichever of them end
        candidates = []
        for beam in self._beams:
            assert beam.node.logits is not None
            logprobs = log_probabilities(beam.node.logits)
            scores = self.sampler.adjusted([*self.tokens, *beam.node.path], logprobs)
            for token, score in zip(*top(scores + np.float32(beam.score), kept), strict=True):
                candidates.append((score, token, beam, logprobs))
        candidates.sort(key=lambda candidate: -candidate[0])

        beams: list[Beam] = []
        finished = list(self._finished)
        for rank, (score, token, beam, logprobs) in enumerate(candidates[:kept]):
            ends = token in end or length == self.sampler.max_tokens
            if (rank if ends else len(beams)) >= width:
                continue
            entries = () if self.settings.logprobs is None else (self._logprob(token, logprobs),)
            score = self._penalized(score, length) if ends else score
            longer = Beam(beam.node.child(token), score, beam.logprobs + entries)
            (finished if ends else beams).append(longer)
        self._beams = beams
        self._finished = sorted(finished, key=lambda beam: -beam.score)[:width]

    def _penalized(self, score: float, length: int) -> float:
        return float(np.float32(score / length**self.settings.length_penalty))

    def _is_settled(self) -> bool:
        if not self._beams:
            return True
        best = self._penalized(self._beams[0].score, self.written)
        return len(self._finished) == self.settings.num_beams and best <= self._finished[-1].score

    def _conclude(self) -> Chunk:
        if not self._finished:
            raise NoTokenError
        best, self._beams = self._finished[0], ()
        self._logprobs += best.logprobs
        text = "".join(map(self._commit, best.node.path))
        logprobs = None if self.settings.logprobs is None else self._logprobs
        return Chunk(text, list(best.node.path), logprobs)
