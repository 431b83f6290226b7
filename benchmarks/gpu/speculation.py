"""Whole steps with a head as the drafter. Random weights predict nothing, so the acceptance is
simulated: every pass and every choice of a token is real, and only the drafts are replaced."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu.findings import FAILED, PASSED, Finding
from benchmarks.gpu.models import head_folder
from benchmarks.gpu.probes import watching
from benchmarks.gpu.speed import CONTEXT, Rounds, Subject, judged, rate_of
from benchmarks.gpu.stages import Options
from leadout import LLM
from leadout.speculation.drafters.protocol import DeclaredDrafter
from tests.support.steered import Steered

ACCEPTANCE, TOKENS = 0.8, 256
# For each position of an answer. They are spread evenly, so that just the stated share is right.
CHANCES = ((np.random.default_rng(0).permutation(1 + TOKENS) + 0.5) / (1 + TOKENS)).tolist()
SAMPLING = {"greedy": {}, "sampled": {"temperature": 0.8, "top_p": 0.95, "seed": 1}}


def simulated_drafter(acceptance: float, head: DeclaredDrafter | None = None) -> Steered:
    return Steered(head, lambda at: 0 if CHANCES[at] < acceptance else None, acceptance)


def steps(options: Options, name: str) -> Iterator[Finding]:
    """The planner chooses how far to draft, as it does for a user."""
    subject = Subject(options, name)
    head = subject.loader.load(head_folder(name, options.small, Path(options.work)))
    drafter = simulated_drafter(ACCEPTANCE, head.drafters[-1])
    llm = LLM(subject.target, replace(head, drafters=[drafter]))
    for kind, settings in SAMPLING.items():
        drafter.answer = subject.answer(subject.plain, CONTEXT, TOKENS, **settings).token_ids
        yield from _steps(subject, llm, drafter.answer, f"{name}, {kind}", settings)


def _steps(
    subject: Subject, llm: LLM, expected: Sequence[int], title: str, settings: dict[str, Any]
) -> Iterator[Finding]:
    outs = []

    def speculative() -> float:
        outs.append(subject.answer(llm, CONTEXT, TOKENS, **settings))
        return rate_of(outs[-1])

    def watched_step() -> tuple[float, float]:
        """The waits and the kernels' seconds for a step, from the first token on."""
        stream = subject.answer(llm, CONTEXT, TOKENS, stream=True, **settings)
        next(stream)
        with watching(subject.model.kernels.driver) as activity:
            count = len([*stream])
        return activity.waits / count, activity.kernel_seconds / count

    sides = {
        "speculative": speculative,
        "plain": lambda: rate_of(subject.answer(subject.plain, CONTEXT, TOKENS, **settings)),
    }
    if not settings:  # llama-bench does not sample
        sides["llama.cpp"] = subject.llama_cpp(depth=CONTEXT, decode=TOKENS)
    rounds = Rounds(sides, subject.options.rounds)
    same = all(out.token_ids == expected for out in outs)
    yield Finding(
        f"{title}: the text of plain decoding",
        "same" if same else "differs",
        PASSED if same else FAILED,
    )
    yield rounds.figure(
        f"{title}: decoding at a simulated acceptance of {ACCEPTANCE}", "speculative"
    )
    for other, least in (("plain", 2.5), ("llama.cpp", 3)):
        if other in sides:
            yield rounds.ratio(
                f"{title}: that over {other} decoding", "speculative", other, least=least
            )
    lengths = [(len(expected) - 1) / out.stats.target_calls for out in outs[1:]]
    yield judged(f"{title}: tokens a pass", lengths, form="{:.2f}")

    waits, outside = [], []
    for _ in range(subject.options.rounds):
        speculative()
        count, seconds = watched_step()
        waits.append(count)
        outside.append(1 - seconds * outs[-1].stats.target_calls / outs[-1].stats.decode_seconds)
    yield judged(f"{title}: a step's time outside its kernels", outside, most=0.1, form="{:.0%}")
    yield judged(f"{title}: the host's waits in a step", waits, most=1, form="{:.1f}")
