"""Each candidate drafter's measured speed-up, and its predicted one at each fixed draft length."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from leadout.bench.acceptance import acceptance, alpha, trace_passage
from leadout.bench.costs import Costs, measure_costs
from leadout.bench.passages import passage
from leadout.bench.replay import Prediction, predict
from leadout.bench.runs import Clock, Run, alternate, plain_settings, timed_run
from leadout.bench.summary import loops
from leadout.engine.inputs import Target
from leadout.errors import LeadoutError
from leadout.files import Prompt
from leadout.llm import LLM
from leadout.speculation.drafters.protocol import Drafts

LENGTHS = (1, 2, 3, 4, 5, 6, 7, 9, 11, 15)
PAYS = 1.05  # a smaller gain is within the noise of the timings


@dataclass(frozen=True)
class Outlook:
    """The results for one candidate."""

    alpha: float
    acceptance: float
    c: float
    predictions: Sequence[Prediction]
    measured: float  # the decoding speed-up with the settings as given

    @property
    def best(self) -> Prediction:
        return max(self.predictions, key=lambda prediction: prediction.speedup)


@dataclass(frozen=True)
class Choice:
    """The fastest of the runs that were timed."""

    candidate: int
    length: int | None  # None leaves it to the planner
    speedup: float

    @property
    def pays(self) -> bool:
        return self.speedup >= PAYS


@dataclass(frozen=True)
class Forecast:
    outlooks: Sequence[Outlook]
    choice: Choice
    costs: Costs
    tokens: int  # how many the outlooks are based on
    # Answers that repeat themselves. They are left out, unless all do.
    looping: int


def forecast(
    target: Target,
    candidates: Sequence[Drafts],
    prompts: Sequence[Prompt],
    keywords: Mapping[str, Any],
    *,
    raw: bool = False,
    progress: Callable[[int], None] | None = None,
    clock: Clock = time.perf_counter,
) -> Forecast:
    """Each prompt is answered plainly and with each candidate, with the seeds of `bench`."""
    plain, llms = LLM(target, candidates[0], clock), [LLM(target, d, clock) for d in candidates]
    drafters = [drafts.drafters[-1] for drafts in candidates]
    given = {name: value for name, value in keywords.items() if value is not None}

    def by_turns(turn: int, sides: Sequence[tuple[LLM, Mapping[str, Any]]]) -> list[Run]:
        run = partial(timed_run, prompt=prompts[turn], raw=raw, clock=clock)
        return alternate([partial(run, llm, **{"seed": turn, **own}) for llm, own in sides], turn)

    answers = []
    for turn, prompt in enumerate(prompts):
        if progress:
            progress(turn)
        runs = by_turns(turn, [(plain, plain_settings(given)), *((llm, given) for llm in llms)])
        text = passage(target, prompt, runs[0], raw=raw, **{"seed": turn, **given})
        answers.append((turn, runs, text))
    sound = [answer for answer in answers if not loops(answer[-1].answer)]
    looping, answers = len(answers) - len(sound), sound or answers
    passages = [text for *_, text in answers]
    if all(len(text.answer) < 2 for text in passages):
        raise LeadoutError(
            "every answer ends at its first token, so there is nothing to draft; use other prompts"
        )

    by_passage = [trace_passage(target.model, drafters, text, clock) for text in passages]
    lengths = [keywords["draft_length"]] if keywords.get("draft_length") else LENGTHS
    costs = measure_costs(
        target.model, drafters, passages, [2, *(n + 1 for n in lengths)], clock=clock
    )
    outlooks = [
        Outlook(
            alpha(traces),
            acceptance(traces),
            costs.c(index),
            [predict(traces, n, costs.pass_seconds, costs.draft_seconds[index]) for n in lengths],
            _over_plain([(runs[0], runs[1 + index]) for _, runs, _ in answers]),
        )
        for index, traces in enumerate(zip(*by_passage, strict=True))
    ]
    length = keywords.get("draft_length")
    choices = [Choice(index, length, outlook.measured) for index, outlook in enumerate(outlooks)]
    best = max(choices, key=lambda choice: choice.speedup)
    # A prediction ignores the host's overhead, so a fixed length is advised only if it also wins a
    # timed run.
    index, fixed = max(enumerate(o.best for o in outlooks), key=lambda item: item[1].speedup)
    if not length and fixed.speedup > PAYS * max(1, best.speedup):
        rival = llms[index], given | {"draft_length": fixed.length}
        sides = [(llms[best.candidate], given), rival]
        if (gain := _speedup([by_turns(turn, sides) for turn, _, _ in answers])) > PAYS:
            best = Choice(index, fixed.length, best.speedup * gain)
    return Forecast(outlooks, best, costs, sum(len(text.answer) for text in passages), looping)


def _speedup(pairs: Sequence[Sequence[Run]]) -> float:
    """The second runs' speed over the first runs'. It is per token, since the texts may differ."""
    first, second = (
        sum(run.decode_seconds for run in runs) / max(sum(run.decode_tokens for run in runs), 1)
        for runs in zip(*pairs, strict=True)
    )
    return first / second if first and second else 1.0


def _over_plain(pairs: Sequence[Sequence[Run]]) -> float:
    """The speed-up, capped at the tokens per pass. Any more would be timing noise."""
    tokens = sum(run.decode_tokens for _, run in pairs)
    passes = sum(len(run.chunks) - 1 for _, run in pairs)
    return min(_speedup(pairs), tokens / passes if passes else 1)
