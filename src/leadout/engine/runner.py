"""Runs the target's pass for a step."""

from collections import abc
from collections.abc import Callable, Mapping
from dataclasses import replace

from leadout.engine.scheduler import Batch
from leadout.engine.sequence import Sequence
from leadout.kernels import Floats
from leadout.kernels._drafting import RowCosts
from leadout.logits import DeviceLogits, Logits, Ranking
from leadout.model import Model, Span, run_pass
from leadout.speculation.draft_queue import DraftQueue
from leadout.speculation.tree import Scores, Tree

Rows = dict[Sequence, abc.Sequence[int]]  # the rows of a pass's logits that belong to each sequence


class Runner:
    """Records the time of each pass in `costs`."""

    def __init__(self, model: Model, costs: RowCosts, clock: Callable[[], float]) -> None:
        self._model, self._costs, self._clock = model, costs, clock

    def score(
        self, batch: Batch, trees: Mapping[Sequence, Tree], queue: DraftQueue | None
    ) -> tuple[dict[Sequence, Scores], dict[Sequence, list[Floats]]]:
        """Run the batch's prefills and trees in one pass. Returns each tree's scores, and the
        logits of each prefill chunk whose log-probabilities are wanted."""
        start = self._clock()
        spans, rows = _spans(batch, trees)
        if not spans:
            return {}, {}
        if queue is None:
            logits = run_pass(self._model, spans)
            scored = _scores(logits, trees, rows)
        else:
            queue.caches.update(cache for each in trees if (cache := each.caches.target))
            logits, resolve = run_pass(self._model, spans, queue.pending), queue.fetch()
            scored, ids = _scores(logits, trees, rows), resolve()
            scored = {each: own.resolved(queue.pending.first, ids) for each, own in scored.items()}
            # The GPU was still running the drafters' passes when the target's was queued.
            start = max(start, queue.finished_at or start)
        if batch.prefilling:
            chunks = rows.keys() - trees.keys()
            return scored, {sequence: [*map(logits.row, rows[sequence])] for sequence in chunks}
        if batch.only_decodes and (seconds := self._clock() - start) >= 0:
            count = 0
            for span in spans:
                count += len(span.tokens)
            self._costs.observe(count, seconds)
        return scored, {}


def _spans(batch: Batch, trees: Mapping[Sequence, Tree]) -> tuple[list[Span], Rows]:
    """What each sequence puts into the pass. A tree's span includes the end of its prefill."""
    spans, start = [], 0
    rows: Rows = {}
    for sequence in batch.sequences:
        if sequence.error or (cache := sequence.caches.target) is None:
            continue
        if (tree := trees.get(sequence)) is not None:
            span, own = cache.score(sequence.tokens, tree.paths())
            rows[sequence] = [start + row for row in own] if start else own
        elif tokens := batch.prefilling.get(sequence):
            span = cache.prefill(sequence.tokens, tokens)
            if sequence.output.scores_prompt:
                span = replace(span, scored=len(span.tokens))
                rows[sequence] = range(start, start + span.scored)
        else:
            continue
        spans.append(span)
        start += span.scored
    return spans, rows


def _scores(logits: Logits, trees: Mapping[Sequence, Tree], rows: Rows) -> dict[Sequence, Scores]:
    """All rankings are requested in one call, so that the host waits for the device once."""
    rankings, asked, on_device = [], [], isinstance(logits, DeviceLogits)
    for sequence, tree in trees.items():
        if choices := sequence.verifier.ranking(tree, rows[sequence], on_device):
            rankings.append(choices)
        if count := sequence.proposer.candidates if sequence.proposer else 0:
            rankings.append(Ranking(rows[sequence], count))
        asked.append((sequence, tree, choices, count))
    answers, scored = iter(logits.rank(rankings) if rankings else ()), {}
    for sequence, tree, choices, count in asked:
        chosen, likeliest = next(answers) if choices else None, next(answers) if count else None
        scored[sequence] = Scores(tree, logits, rows[sequence], chosen, likeliest)
    return scored
