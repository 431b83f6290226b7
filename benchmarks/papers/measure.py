"""Runs an experiment, saving its results after every prompt."""

import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from benchmarks.papers import data, results
from benchmarks.papers.experiments import NGRAM_ORDERS, SWEPT_LENGTHS, Case, Experiment
from benchmarks.papers.prompt_keeper import PromptKeeper
from benchmarks.papers.quality import score_answer
from benchmarks.papers.results import DEFAULTS, PLAIN, CaseResult, Result, Sample, variant
from leadout import LLM, theory
from leadout.backends.native.model import NativeModel
from leadout.bench.acceptance import trace_passage
from leadout.bench.costs import measure_costs
from leadout.bench.passages import Passage, passage, prompt_tokens
from leadout.bench.runs import alternate, timed_run
from leadout.files import Prompt
from leadout.llm import Target
from leadout.loading.load import load_target
from leadout.machine import cpu_name, default_threads
from leadout.settings import LoadSettings
from leadout.speculation.drafters.protocol import Drafts
from leadout.train.ngram import train_ngram

log = logging.getLogger(__name__)

LONGEST = SWEPT_LENGTHS[-1]
TIMED_ROWS = (1, 2, 3, 4, 5, 8, LONGEST + 1)
COST_ROUNDS = 5

Variants = Mapping[str, tuple[LLM, Mapping[str, Any]]]


def run_experiment(
    experiment: Experiment, folder: Path, work: Path, threads: int | None, run_code: bool
) -> None:
    start = time.perf_counter()
    log.info("%s: loading %s", experiment.name, experiment.target)
    target, loader = load_target(experiment.target, LoadSettings(threads=threads))
    keeper = PromptKeeper(cast(NativeModel, target.model))
    target = replace(target, model=keeper)
    defaults = LLM(target, loader.load("auto"))
    drafts = {k: loader.load(v) for k, v in experiment.drafts.items() if v not in NGRAM_ORDERS}
    machine = f"{cpu_name()}, threads: {threads or default_threads()}"
    result = Result(target=experiment.target, machine=machine, cases={})

    for case in experiment.cases:
        rows = data.split(folder, case.task, case.prompts)
        for name in filter(experiment.drafts.__contains__, NGRAM_ORDERS):
            text, table = work / "table-text.txt", work / f"{name}.ngram"
            text.write_text(" ".join(rows.table_texts), "utf-8")
            train_ngram(experiment.target, text, table, NGRAM_ORDERS[name])
            drafts[name] = loader.load(table)
        trial = _Trial(case, target, keeper, defaults, drafts)
        found = CaseResult(
            max_tokens=case.task.max_tokens, row_costs=[], c={}, gamma={}, samples=[]
        )
        if experiment.timed:
            found = trial.pilot(rows.pilot, experiment.draft_length)
        result["cases"][case.title] = found

        for turn, row in enumerate(rows.evaluated):
            sample, _ = trial.sample(row, turn, trial.variants(found["gamma"], turn < case.swept))
            if experiment.draft_length is not None:
                for name in (PLAIN, *(variant(*item) for item in found["gamma"].items())):
                    score = score_answer(row, sample["runs"][name]["text"], run_code)
                    if score is not None:
                        sample["scores"][name] = score
            found["samples"].append(sample)
            results.save(result, work / f"{experiment.name}.json")
            seconds = time.perf_counter() - start
            log.info("%4.0f s  %s: %d of %d", seconds, case.title, turn + 1, case.prompts)


class _Trial:
    """One case's models and settings."""

    def __init__(
        self,
        case: Case,
        target: Target,
        keeper: PromptKeeper,
        defaults: LLM,
        drafts: Mapping[str, Drafts],
    ) -> None:
        self._task, self._target, self._keeper, self._defaults = case.task, target, keeper, defaults
        # The draft model alone, without the lookup that leadout normally adds.
        alone = {name: replace(item, drafters=item.drafters[-1:]) for name, item in drafts.items()}
        self._llms = {name: LLM(target, item) for name, item in alone.items()}
        self._drafters = [item.drafters[0] for item in alone.values()]
        self._settings: dict[str, Any] = {
            "raw": not case.task.chat,
            "max_tokens": case.task.max_tokens,
            "stop": case.task.stop,
            "temperature": case.temperature,
            "top_p": case.top_p,
        }

    def pilot(self, rows: list[data.Row], draft_length: int | None) -> CaseResult:
        """Warm up, measure the costs, and choose each draft's length."""
        rows = rows if draft_length is None else rows[:1]
        samples, texts = zip(*(self.sample(row, 0, {}) for row in rows), strict=True)
        # The keeper holds the last prompt only.
        costs = measure_costs(
            self._keeper, self._drafters, texts[-1:], TIMED_ROWS, rounds=COST_ROUNDS
        )
        timed = [costs.pass_seconds[count] for count in TIMED_ROWS]
        row_costs = np.interp(range(1, LONGEST + 2), TIMED_ROWS, timed).tolist()
        c = {name: costs.c(index) for index, name in enumerate(self._llms)}

        def best(name: str) -> int:
            alpha = min(1, results.alpha(samples, name).value)
            return theory.best_draft_length(alpha, c[name], row_costs=row_costs, max_length=LONGEST)

        gamma = {name: draft_length or max(1, best(name)) for name in c}
        cap = self._task.max_tokens
        return CaseResult(max_tokens=cap, row_costs=row_costs, c=c, gamma=gamma, samples=[])

    def variants(self, gamma: Mapping[str, int], sweep: bool) -> Variants:
        """The runs to time. With no lengths there are none."""
        fixed = {
            variant(name, length): (self._llms[name], {"rule": "rejection", "draft_length": length})
            for name, chosen in gamma.items()
            for length in (SWEPT_LENGTHS if sweep else [chosen])
        }
        return fixed and {PLAIN: (self._defaults, {"speculate": False}), **fixed}

    def sample(self, row: data.Row, turn: int, variants: Variants) -> tuple[Sample, Passage]:
        """Run the variants and the defaults on a prompt, and measure α on the defaults' answer."""
        target, settings = self._target, {**self._settings, "seed": turn}
        # Code ends in a newline, which the model expects to be one token with the next indent.
        prompt = Prompt(1, text=row["prompt"].rstrip())
        tokens, start = prompt_tokens(target, prompt, settings["raw"]), target.rules.decoder_start
        self._keeper.read(*(((), tokens) if start is None else (tokens, [start])))

        variants = {**variants, DEFAULTS: (self._defaults, {})}
        sides = [
            partial(timed_run, llm, prompt, **settings, **own) for llm, own in variants.values()
        ]
        runs = dict(zip(variants, alternate(sides, turn), strict=True))
        text = passage(target, prompt, runs[DEFAULTS], **settings)
        traces = trace_passage(self._keeper, self._drafters, text)
        sample = Sample(
            overlaps={name: [*t.overlaps] for name, t in zip(self._llms, traces, strict=True)},
            runs={
                name: {"tokens": run.decode_tokens, "seconds": run.decode_seconds, "text": run.text}
                for name, run in runs.items()
            },
            scores={},
        )
        return sample, text
