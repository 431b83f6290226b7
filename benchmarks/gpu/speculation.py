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
from leadout import LLM, Draft, Query
from leadout.cache.tokens import Tokens
from leadout.speculation.drafters.protocol import DeclaredDrafter

ACCEPTANCE, TOKENS = 0.8, 256
# For each position of an answer. They are spread evenly, so that just the stated share is right.
CHANCES = ((np.random.default_rng(0).permutation(1 + TOKENS) + 0.5) / (1 + TOKENS)).tolist()
SAMPLING = {"greedy": {}, "sampled": {"temperature": 0.8, "top_p": 0.95, "seed": 1}}


class SimulatedDrafter(DeclaredDrafter):
    """Drafts the token of `answer` at a share of its positions, and a wrong one at the others.
    A `head` first does all its work for the query."""

    def __init__(self, acceptance: float, head: DeclaredDrafter | None = None) -> None:
        self._acceptance, self._head = acceptance, head
        self.answer: Sequence[int] = ()
        self.reads = head.reads if head else self.reads

    def cache_bytes(self, tokens: int) -> int:
        return self._head.cache_bytes(tokens) if self._head else 0

    def missing(self, text: Tokens, state: dict[str, Any]) -> int:
        return self._head.missing(text, state) if self._head else 0

    def prefill(self, query: Query) -> None:
        if self._head:
            self._head.prefill(query)

    def propose(self, queries: Sequence[Query]) -> list[Draft]:
        if self._head:
            self._head.propose(queries)
        return [self._draft(len(query.tokens) - query.prompt_length) for query in queries]

    def _draft(self, position: int) -> Draft:
        if position >= len(self.answer):
            return Draft()
        is_right = CHANCES[position] < self._acceptance
        return Draft([self.answer[position] ^ (not is_right)], [self._acceptance])


def steps(options: Options, name: str) -> Iterator[Finding]:
    """The planner chooses how far to draft, as it does for a user. The drafts form chains."""
    subject = Subject(options, name)
    head = subject.loader.load(head_folder(name, options.small, Path(options.work)))
    drafter = SimulatedDrafter(ACCEPTANCE, head.drafters[-1])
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
