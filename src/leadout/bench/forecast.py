"""What each candidate draft would give, without timing it against plain decoding."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from leadout.bench.acceptance import acceptance, alpha, trace_passage
from leadout.bench.costs import Costs, measure_costs
from leadout.bench.passages import passage
from leadout.bench.replay import Prediction, predict
from leadout.bench.runs import Clock, exact_settings, timed_run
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
    """For one candidate."""

    alpha: float
    acceptance: float
    c: float
    predictions: Sequence[Prediction]

    @property
    def best(self) -> Prediction:
        return max(self.predictions, key=lambda prediction: prediction.speedup)

    @property
    def pays(self) -> bool:
        return self.best.speedup >= PAYS


@dataclass(frozen=True)
class Forecast:
    outlooks: Sequence[Outlook]
    costs: Costs
    tokens: int  # that the outlooks rest on
    looping: int  # answers that loop; they are left out, unless all do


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
    """Each answer is written once, with the first candidate's help and the seeds of `bench`."""
    llm, passages = LLM(target, candidates[0], clock), []
    drafters = [drafts.drafters[-1] for drafts in candidates]
    for turn, prompt in enumerate(prompts):
        if progress:
            progress(turn)
        seeded = {"seed": turn} | {k: v for k, v in keywords.items() if v is not None}
        run = timed_run(llm, prompt, raw=raw, clock=clock, **exact_settings(seeded))
        passages.append(passage(target, prompt, run, raw=raw, **seeded))
    sound = [text for text in passages if not loops(text.answer)]
    looping, passages = len(passages) - len(sound), sound or passages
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
        )
        for index, traces in enumerate(zip(*by_passage, strict=True))
    ]
    return Forecast(outlooks, costs, sum(len(text.answer) for text in passages), looping)
