"""Has the target make examples: by answering prompts, or by scoring a text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from leadout.cache.cached_tokens import CachedTokens, hidden_states_of, score_together
from leadout.engine.inputs import Target
from leadout.engine.llm_engine import Writer
from leadout.engine.request import Request
from leadout.engine.results import Chunk
from leadout.kernels import log_softmax, top
from leadout.settings import BatchLimits
from leadout.speculation.drafters.protocol import Drafts
from leadout.train.dataset import Example

TOP = 16  # probabilities kept for each position
LIMITS = BatchLimits(max_batch=32, prefix_memory=256)
SCORED_TOGETHER = 64

Ranking = Sequence[tuple[int, float]]


@dataclass
class _Answer:
    number: int
    cache: CachedTokens | None = None
    rankings: list[Ranking] = field(default_factory=list)


class Teacher:
    def __init__(self, target: Target, columns: Sequence[int]) -> None:
        """`columns` are the tapped layers to keep, if any. A full batch has no use for drafts."""
        self._target, self._columns = target, columns
        writer = Writer(target, Drafts((), "none"), LIMITS)
        self.requests, self._scheduler = writer.requests, writer.scheduler

    def answer(
        self, requests: Iterator[tuple[int, Request]], out_of_time: Callable[[], bool]
    ) -> Iterator[tuple[int, Example]]:
        """Answers that the time cuts short count as far as they got."""
        running: dict[Request, _Answer] = {}
        while not out_of_time():
            while len(running) < LIMITS.max_batch and (item := next(requests, None)):
                running[item[1]] = _Answer(item[0])
                self._scheduler.add(item[1])
            if not running:
                break
            for request, chunk in self._scheduler.step():
                if not isinstance(chunk, Chunk):
                    raise chunk
                answer = running[request]
                answer.rankings += (entry.top for entry in chunk.logprobs or ())
                answer.cache = request.session.target or answer.cache
                if request.finish_reason:
                    yield self._answered(request, running.pop(request))
        for request, answer in running.items():
            if answer.rankings:
                yield self._answered(request, answer)
            self._scheduler.cancel(request)
        self._scheduler.clear_prefixes()

    def score(self, tokens: Sequence[int]) -> Example:
        model, rankings = self._target.model, list[Ranking]()
        cache = CachedTokens(model, ())
        for start in range(1, len(tokens), SCORED_TOGETHER):
            ends = range(start, min(start + SCORED_TOGETHER, len(tokens)))
            job = cache.score(tokens[:start], [tuple(tokens[start:end]) for end in ends])
            for logits in score_together(model, [job])[0]:
                rankings.append([*zip(*top(log_softmax(logits), TOP), strict=True)])
        return self._example((), tokens, rankings, cache)

    def _answered(self, request: Request, answer: _Answer) -> tuple[int, Example]:
        source = request.session.source
        return answer.number, self._example(source, request.tokens, answer.rankings, answer.cache)

    def _example(
        self,
        source: Sequence[int],
        tokens: Sequence[int],
        rankings: Sequence[Ranking],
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
