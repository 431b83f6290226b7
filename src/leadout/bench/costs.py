"""What a pass of the target and a draft token cost on this machine."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median

from leadout.bench.passages import Drafting, Passage
from leadout.bench.runs import Clock, alternate
from leadout.cache.cached_tokens import PREFILL_ROWS
from leadout.cache.protocol import BoundedCache
from leadout.model import Model, Span
from leadout.speculation.drafters.protocol import DeclaredDrafter

ROUNDS, MOST_ROUNDS = 3, 25
PATIENCE = 4.0  # seconds, during which more rounds are timed
DRAFT_BURST = 4  # tokens in a row, as in a step


@dataclass(frozen=True)
class Costs:
    context: int
    pass_seconds: dict[int, float]  # by rows
    draft_seconds: Sequence[float]  # per token, for each drafter

    def c(self, drafter: int = 0) -> float:
        """The papers' c: the time of a draft token divided by that of a one-row pass."""
        return self.draft_seconds[drafter] / self.pass_seconds[1]


def pass_costs(
    model: Model,
    rows: Iterable[int],
    context: int,
    *,
    source: Sequence[int] = (),
    rounds: int = ROUNDS,
    clock: Clock = time.perf_counter,
) -> dict[int, float]:
    """Seconds for a pass of each number of rows, and of 1, after `context` tokens."""
    passes = _passes(model, rows, [i % model.vocab_size for i in range(context)], source)
    return dict(zip(passes, _medians([*passes.values()], rounds, clock), strict=True))


def measure_costs(
    model: Model,
    drafters: Sequence[DeclaredDrafter],
    passages: Sequence[Passage],
    rows: Iterable[int],
    *,
    rounds: int = ROUNDS,
    clock: Clock = time.perf_counter,
) -> Costs:
    """Times target passes and draft tokens alternately, in the middle of the median passage."""
    ranked = sorted(passages, key=lambda text: len(text.source) + len(text.prompt))
    text = ranked[(len(ranked) - 1) // 2]
    middle = len(text.answer) // 2
    passes = _passes(model, rows, [*text.before(middle)], text.source)
    bursts = [_burst(drafter, text, middle) for drafter in drafters]
    seconds = _medians([*passes.values(), *bursts], rounds, clock)
    return Costs(
        len(text.before(middle)),
        dict(zip(passes, seconds, strict=False)),
        [burst / DRAFT_BURST for burst in seconds[len(passes) :]],
    )


def _passes(
    model: Model, rows: Iterable[int], context: list[int], source: Sequence[int]
) -> dict[int, Callable[[], None]]:
    counts = sorted(count for count in {1, *rows} if count <= model.context_length)
    context, cache = context[: model.context_length - counts[-1]], model.new_cache(source)

    def read(start: int, tokens: Sequence[int], scored: int) -> None:
        model.forward([Span(cache, tokens, range(start - 1, start + len(tokens) - 1), scored)])

    def one_pass(count: int) -> None:
        read(len(context), [row % model.vocab_size for row in range(count)], count)
        cache.keep(len(context))

    for start in range(0, len(context), PREFILL_ROWS):
        chunk = context[start : start + PREFILL_ROWS]
        if isinstance(cache, BoundedCache):
            # A recurrent layer replays every uncommitted token in each pass.
            cache.commit(start + len(chunk))
        read(start, chunk, 0)
    # A warm-up, since the first pass maps the cache's pages.
    one_pass(counts[-1])
    return {count: partial(one_pass, count) for count in counts}


def _burst(drafter: DeclaredDrafter, text: Passage, start: int) -> Callable[[], None]:
    drafting = Drafting(drafter, text)

    def burst() -> None:
        for position in range(start, start + DRAFT_BURST):
            drafter.propose(drafting.queries(min(position, len(text.answer) - 1)))

    burst()  # a warm-up, which prefills the prompt
    return burst


def _medians(jobs: Sequence[Callable[[], None]], rounds: int, clock: Clock) -> list[float]:
    """Each job's median time. The jobs alternate, so that noise affects all alike."""

    def timed(job: Callable[[], None]) -> float:
        start = clock()
        job()
        return clock() - start

    timings, end = list[list[float]](), clock() + PATIENCE
    while len(timings) < rounds or (len(timings) < MOST_ROUNDS and clock() < end):
        timings.append(alternate([partial(timed, job) for job in jobs], len(timings)))
    return [median(seconds) for seconds in zip(*timings, strict=True)]
