"""Beam search, as another way to verify a tree. The beams are branches in one cache.

Each level of the search needs the target's logits for every beam. So drafts save a pass whenever
they hold all the next beams, and the result cannot depend on them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from leadout.cache.tokens import Path
from leadout.kernels import top
from leadout.kernels._drafting import Planner
from leadout.logits import TokenLogprob, token_logprob
from leadout.sampling.sampler import NoTokenError, Sampler, log_probabilities
from leadout.speculation.strategies import Expansion, Proposal, TreeDrafters
from leadout.speculation.tree import NO_NODE, Scores, Tree
from leadout.speculation.verifiers import Verdict, Verifier

MAX_PLANNED_LEVELS = 8


@dataclass(frozen=True)
class Beam:
    path: Path
    score: float
    logprobs: tuple[TokenLogprob, ...] = ()


class BeamSearch(Verifier):
    """Scores, ties and the stopping rule are those of transformers' default beam search."""

    def __init__(self, sampler: Sampler) -> None:
        super().__init__(sampler)
        self.beams = [Beam((), 0.0)]
        self._finished: list[Beam] = []  # best first, with the length penalty in their scores
        # For each level of the last step that had drafts, whether they held all of its beams.
        self.hits: list[bool] = []

    def verify(self, scores: Scores) -> Verdict:
        """Advance the beams. No token is committed until the search is over."""
        tree, levels, self.hits = scores.tree, 0, []
        while True:
            had_drafts = any(tree.was_queried(tree.find(beam.path)) for beam in self.beams)
            self._extend(scores)
            if self._is_over():
                return self._best(scores, levels)
            nodes = (tree.find(beam.path) for beam in self.beams)
            all_scored = all(node != NO_NODE and tree.place(node) >= 0 for node in nodes)
            if had_drafts:
                self.hits.append(all_scored)
            if not all_scored:
                self.roots = [beam.path for beam in self.beams]
                return Verdict([], None, scores, accepted_levels=levels)
            levels += 1

    def _extend(self, scored: Scores) -> None:
        """Move every beam on by one token."""
        settings, length = self._sampler.settings, self.uncommitted + 1
        tree, width, end = scored.tree, settings.num_beams, self._sampler.rules.end
        # Enough candidates to fill every beam, even if the best ones are end tokens.
        kept = max(2, 1 + len(end)) * width
        candidates = []
        for beam in self.beams:
            node = tree.find(beam.path)
            logprobs = log_probabilities(scored.logits_at(node))
            scores = self._sampler.adjusted(tree.text_at(node), logprobs)
            for token, score in zip(*top(scores + np.float32(beam.score), kept), strict=True):
                candidates.append((score, token, beam, logprobs))
        candidates.sort(key=lambda candidate: -candidate[0])

        beams: list[Beam] = []
        finished = list(self._finished)
        for rank, (score, token, beam, logprobs) in enumerate(candidates[:kept]):
            ends = token in end or length == self._sampler.max_tokens
            if (rank if ends else len(beams)) >= width:
                continue
            entries = beam.logprobs
            if settings.logprobs is not None:
                entries += (token_logprob(token, logprobs, settings.logprobs),)
            score = self._penalized(score, length) if ends else score
            (finished if ends else beams).append(Beam((*beam.path, token), score, entries))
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

    def _best(self, scores: Scores, levels: int) -> Verdict:
        if not self._finished:
            raise NoTokenError
        best, self.uncommitted = self._finished[0], 0
        logprobs = None if self._sampler.settings.logprobs is None else [*best.logprobs]
        return Verdict([*best.path], logprobs, scores, accepted_levels=levels)


@dataclass(frozen=True)
class DraftBeams:
    """The draft's own, wider beam search from the target's beams (Leviathan et al., A.4)."""

    search: BeamSearch
    drafters: Sequence[int]  # only the first is queried
    fixed: bool  # whether the depth is the caller's, and not the planner's

    def propose(self, tree: Tree, planner: Planner, depth: int, cheap: TreeDrafters) -> Proposal:
        scores = {tree.find(beam.path): beam.score for beam in self.search.beams}
        drafter, width = self.drafters[0], len(scores) + (len(scores) + 1) // 2
        record = planner.drafter(drafter)
        for hit in self.search.hits:
            record.record_outcome(hit)
        for level in range(1, 1 + (depth if self.fixed else min(depth, MAX_PLANNED_LEVELS))):
            if not (self.fixed or record.probe_due):
                price = planner.row_price(tree.drafted, width)
                price += planner.rate * record.query_seconds(len(scores))
                if not record.prefilled or record.hit_rate**level < price:
                    break
            yield Expansion(drafter, list(scores), 1, width)
            found = {
                child: score + math.log(max(confidence, 1e-30))
                for node, score in scores.items()
                for child, confidence in tree.proposals(node, drafter)
                if not tree.ends_at(child)
            }
            best = sorted(found, key=found.__getitem__, reverse=True)[:width]
            scores = {node: found[node] for node in best}
            tree.add_scored(best)
            if not best:
                break
