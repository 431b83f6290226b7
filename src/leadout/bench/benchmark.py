"""Runs the benchmark one prompt at a time, and collects the measurements."""

import logging
import re
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from leadout.bench.acceptance import Trace, trace_passage
from leadout.bench.costs import Costs, measure_costs
from leadout.bench.passages import Passage, passage, prompt_tokens
from leadout.bench.prompts import WARM_UP, label
from leadout.bench.runs import Clock, Pair, Run, alternate, plain_settings, timed_run
from leadout.bench.summary import looped
from leadout.engine.inputs import Target
from leadout.errors import LeadoutError, PromptTooLongError
from leadout.files import Prompt
from leadout.kernels import open_cpu
from leadout.kernels.bandwidth import read_bandwidth
from leadout.llm import LLM
from leadout.model import abilities, describe
from leadout.settings import Settings, from_keywords
from leadout.speculation.drafters.protocol import DeclaredDrafter, Drafts

log = logging.getLogger("leadout")

ROWS = (1, 2, 4, 8, 16)
WARM_UP_TOKENS = 16  # enough steps for the planner to have timed a few passes


@dataclass(frozen=True)
class Result:
    prompt: Prompt
    pairs: Mapping[int | None, Pair]  # by draft length; None is the planner
    passage: Passage
    trace: Trace | None

    @property
    def looped(self) -> bool:
        return any(map(looped, self.pairs.values()))


class Benchmark:
    """`sweep` lists more fixed draft lengths to time. With `traced`, acceptance is recorded at
    every position, so that speed-ups can be predicted."""

    def __init__(
        self,
        target: Target,
        drafts: Drafts,
        keywords: Mapping[str, Any],
        *,
        sweep: Iterable[int] = (),
        raw: bool = False,
        traced: bool = False,
        clock: Clock = time.perf_counter,
    ) -> None:
        self.target, self.drafts, self.raw = target, drafts, raw
        self.settings = from_keywords(Settings, keywords)
        self.lengths = list(dict.fromkeys([self.settings.draft_length, *sorted(sweep)]))
        self.results: list[Result] = []
        self.peak_bytes = 0
        self.costs: Costs | None = None
        self.bandwidth: float | None = None
        self._traced = traced and predictable(self.settings)
        self._keywords, self._clock = keywords, clock
        # An engine for each side, so that no planner learns from another side's answer.
        self._plain = LLM(target, drafts, clock)
        self._speculative = {length: LLM(target, drafts, clock) for length in self.lengths}

    def warm_up(self) -> None:
        short = {**self._keywords, "min_tokens": 0, "max_tokens": WARM_UP_TOKENS, "seed": 0}
        with suppress(PromptTooLongError):
            self._run(self._speculative[self.lengths[0]], WARM_UP, short)

    def measure(self, prompt: Prompt) -> Result:
        turn, seed = len(self.results), self.settings.seed
        keywords = {**self._keywords, "seed": turn if seed is None else seed}
        sides = [partial(self._run, self._plain, prompt, plain_settings(keywords))]
        for length, llm in self._speculative.items():
            sides.append(partial(self._run, llm, prompt, {**keywords, "draft_length": length}))
        plain, *others = alternate(sides, turn)
        pairs = {length: Pair(plain, run) for length, run in zip(self.lengths, others, strict=True)}
        self.peak_bytes = peak_memory()
        text, trace = passage(self.target, prompt, plain, raw=self.raw, **keywords), None
        if self._traced:
            (trace,) = trace_passage(
                self.target.model, self._chain_drafter, text, self._clock, overlaps=False
            )
        self.results.append(Result(prompt, pairs, text, trace))
        return self.results[-1]

    def measure_machine(self, threads: int) -> None:
        """Call this last, so that the bandwidth probe's buffer does not count as peak memory."""
        rows = [*ROWS, *(length + 1 for length in self.lengths if length)]
        passages = [result.passage for result in self.results]
        self.costs = measure_costs(
            self.target.model, self._chain_drafter, passages, rows, clock=self._clock
        )
        if describe(self.target.model).device == "cpu":
            self.bandwidth = read_bandwidth(open_cpu(threads))

    @property
    def _chain_drafter(self) -> Sequence[DeclaredDrafter]:
        return self.drafts.drafters[-1:]

    def _run(self, llm: LLM, prompt: Prompt, keywords: Mapping[str, Any]) -> Run:
        return timed_run(llm, prompt, raw=self.raw, clock=self._clock, **keywords)


def require_measurable(settings: Settings, drafts: Sequence[str]) -> None:
    if not settings.speculate or "none" in drafts:
        raise LeadoutError(
            "there is nothing to compare without drafts; leave out --no-speculate or --draft none"
        )
    if settings.num_beams > 1:
        raise LeadoutError("beam search writes no stream to time; leave out --num-beams")
    if settings.max_tokens in (0, 1):
        raise LeadoutError("the prefill alone writes one token; raise --max-tokens")
    if settings.receipt:
        raise LeadoutError("a timing has no receipt; leave out --receipt, or use leadout batch")
    if (settings.logprobs, settings.prompt_logprobs) != (None, None):
        log.warning("log-probabilities are computed and timed, but not reported")


def predictable(settings: Settings) -> bool:
    """A prediction or a constraint adds drafts of its own, so one drafter's trace would mislead."""
    constraints = settings.json_schema, settings.regex, settings.grammar
    return not settings.prediction and all(item is None for item in constraints)


def require_rollback(target: Target) -> None:
    if not abilities(target.model).rolls_back:
        raise LeadoutError(
            f"{target.name} cannot take back a rejected draft, so it always decodes plainly and "
            "there is nothing to compare; leadout run shows its speed"
        )


def fitting(target: Target, prompts: Sequence[Prompt], raw: bool) -> list[Prompt]:
    """The prompts that leave room for an answer. Other faults raise now, before any timing."""
    kept, context = [], target.model.context_length
    for prompt in prompts:
        try:
            fits = len(prompt_tokens(target, prompt, raw)) < context
        except PromptTooLongError:
            fits = False
        except LeadoutError as error:
            raise LeadoutError(f"{label(prompt)}: {error}") from None
        if fits:
            kept.append(prompt)
        else:
            log.warning("leaving out %s, which fills the context of %d", label(prompt), context)
    if not kept:
        raise LeadoutError(f"no prompt fits the context of {context} tokens; use shorter ones")
    return kept


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    # On Linux, getrusage() may report the peak of the process that started this one.
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
