"""Collects training examples from the target, which answers prompts or scores a text."""

from collections import abc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch

from leadout.cache.cached_tokens import CachedTokens, hidden_states_of, score_together
from leadout.engine.inputs import Target
from leadout.engine.llm_engine import LLMEngine
from leadout.engine.sequence import Sequence
from leadout.engine.streams import UpdateQueue, chunk_or_raise
from leadout.kernels import log_softmax, top
from leadout.settings import BatchLimits
from leadout.speculation.drafters.protocol import Drafts
from leadout.train.dataset import Example

TOP = 16  # probabilities kept for each position
LIMITS = BatchLimits(max_batch=32, prefix_memory=256)
SCORED_TOGETHER = 64

Ranking = abc.Sequence[tuple[int, float]]


@dataclass
class _Answer:
    number: int
    cache: CachedTokens | None = None
    rankings: list[Ranking] = field(default_factory=list)


class Teacher:
    def __init__(self, target: Target, columns: abc.Sequence[int]) -> None:
        """`columns` are the tapped layers to keep, if any."""
        self._target, self._columns = target, columns
        # Large batches gain nothing from drafts.
        self._engine = LLMEngine(target, Drafts((), "none"), LIMITS)
        self.inputs = self._engine.inputs

    def answer(
        self, sequences: Iterator[tuple[int, Sequence]], out_of_time: Callable[[], bool]
    ) -> Iterator[tuple[int, Example]]:
        """An answer that is unfinished when the time runs out is kept as it is."""
        running: dict[Sequence, _Answer] = {}
        with UpdateQueue(self._engine) as queue:
            while not out_of_time():
                while len(running) < LIMITS.max_batch and (item := next(sequences, None)):
                    running[item[1]] = _Answer(item[0])
                    queue.add(item[1])
                if not running:
                    break
                if update := queue.take():
                    sequence, answer = update.sequence, running[update.sequence]
                    answer.rankings += (e.top for e in chunk_or_raise(update).logprobs or ())
                    answer.cache = sequence.caches.target or answer.cache
                    if update.last:
                        yield self._answered(sequence, running.pop(sequence))
            yield from (self._answered(*item) for item in running.items() if item[1].rankings)
        self._engine.caches.prefixes.clear()

    def score(self, tokens: abc.Sequence[int]) -> Example:
        model, rankings = self._target.model, list[Ranking]()
        cache = CachedTokens(model, ())
        for start in range(1, len(tokens), SCORED_TOGETHER):
            ends = range(start, min(start + SCORED_TOGETHER, len(tokens)))
            job = cache.score(tokens[:start], [tuple(tokens[start:end]) for end in ends])
            for logits in score_together(model, [job])[0]:
                rankings.append([*zip(*top(log_softmax(logits), TOP), strict=True)])
        return self._example((), tokens, rankings, cache)

    def _answered(self, sequence: Sequence, answer: _Answer) -> tuple[int, Example]:
        tokens = sequence.tokens[: sequence.sampler.prompt_length + len(answer.rankings)]
        example = self._example(sequence.caches.source, tokens, answer.rankings, answer.cache)
        return answer.number, example

    def _example(
        self,
        source: abc.Sequence[int],
        tokens: abc.Sequence[int],
        rankings: abc.Sequence[Ranking],
        cache: CachedTokens | None,
    ) -> Example:
        hidden = torch.empty(0)
        if self._columns:
            states = hidden_states_of(self._target.model, tokens, cache)
            hidden = torch.from_numpy(np.take(states, self._columns, 1)).flatten(1)
        ranked = np.array([[*row, *[(0, -np.inf)] * (TOP - len(row))] for row in rankings])
        return Example(
            torch.tensor(source, dtype=torch.int64),
            torch.tensor(tokens, dtype=torch.int64),
            torch.from_numpy(ranked[..., 0]).long(),
            torch.from_numpy(ranked[..., 1]).float(),
            hidden.bfloat16(),
        )
