"""Runs the target's pass for a step."""

from collections import abc
from collections.abc import Callable, Mapping
from dataclasses import replace

from leadout.cache.cached_tokens import Job, score_together
from leadout.engine.scheduler import Batch
from leadout.engine.sequence import Sequence, isolated
from leadout.kernels import Floats
from leadout.model import Model
from leadout.speculation.planner.costs import RowCosts
from leadout.speculation.tree import Tree


class Runner:
    """Runs any `Model`, through its `forward`. It adds the times of its passes to `costs`."""

    def __init__(self, model: Model, costs: RowCosts, clock: Callable[[], float]) -> None:
        self._model, self._costs, self._clock = model, costs, clock

    def score(self, batch: Batch, trees: Mapping[Sequence, Tree]) -> None:
        start = self._clock()
        if not (jobs := target_jobs(batch, trees)):
            return
        for sequence, rows in zip(jobs, score_together(self._model, [*jobs.values()]), strict=True):
            if sequence not in trees:
                score_prompt(sequence, rows)
                continue
            for node, logits in zip(trees[sequence].nodes, rows, strict=True):
                node.logits = logits
        if batch.only_decodes:
            count = sum(len(span.tokens) for span, _ in jobs.values())
            self._costs.observe(count, self._clock() - start)


def target_jobs(batch: Batch, trees: Mapping[Sequence, Tree]) -> dict[Sequence, Job]:
    """What each sequence puts into the pass. A tree's span includes the end of its prefill."""
    jobs: dict[Sequence, Job] = {}
    for sequence in batch.sequences:
        if sequence.error or (cache := sequence.caches.target) is None:
            continue
        rows = batch.prefilling.get(sequence, 0)
        sequence.unprefilled -= rows
        if sequence in trees:
            paths = [node.path for node in trees[sequence].nodes]
            jobs[sequence] = cache.score(sequence.tokens, paths)
        elif rows:
            span = cache.prefill(sequence.tokens, rows)
            scored = len(span.tokens) if sequence.output.scores_prompt else 0
            jobs[sequence] = replace(span, scored=scored), range(scored)
    return jobs


def score_prompt(sequence: Sequence, rows: abc.Sequence[Floats]) -> None:
    """Hand over the logits of a prefill chunk, of which there are some only if they are wanted."""
    if len(rows):
        with isolated(sequence):
            end = len(sequence.tokens) - 1 - sequence.unprefilled
            sequence.output.add_prompt_logits(sequence.tokens, end, rows)
