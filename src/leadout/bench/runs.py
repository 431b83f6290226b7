"""Timed runs of one prompt, each from an empty cache."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

from leadout.engine.results import Chunk
from leadout.errors import LeadoutError
from leadout.files import Prompt
from leadout.llm import LLM
from leadout.settings import Settings

Clock = Callable[[], float]
T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    """The first chunk comes from the prefill, and each later one from a pass of the target."""

    text: str
    finish_reason: str
    seed: int
    prompt_tokens: int
    chunks: Sequence[Chunk]
    waits: Sequence[float]  # seconds before each chunk

    @property
    def token_ids(self) -> list[int]:
        return [token for chunk in self.chunks for token in chunk.token_ids]

    @property
    def first_token_seconds(self) -> float:
        return self.waits[0]

    @property
    def decode_seconds(self) -> float:
        """With all drafting, the draft's prefill included."""
        return sum(self.waits[1:])

    @property
    def decode_tokens(self) -> int:
        return sum(len(chunk.token_ids) for chunk in self.chunks[1:])


@dataclass(frozen=True)
class Pair:
    plain: Run
    speculative: Run

    @property
    def first_difference(self) -> int | None:
        """The index of the first token that differs, or None if the outputs are identical."""
        ours, theirs = [*self.plain.token_ids, None], [*self.speculative.token_ids, None]
        return next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)


def timed_run(
    llm: LLM,
    prompt: Prompt,
    *,
    raw: bool = False,
    clock: Clock = time.perf_counter,
    **settings: Any,
) -> Run:
    llm.clear_cache()
    times, chunks = [clock()], []
    if raw:
        stream = llm.generate(raw_text(prompt), stream=True, **settings)
    else:
        stream = llm.chat(messages(prompt), stream=True, **settings)
    for chunk in stream:
        times.append(clock())
        chunks.append(chunk)
    out = stream.result()
    llm.clear_cache()  # an idle side must not hold memory
    waits = [end - start for start, end in pairwise(times)]
    return Run(out.text, out.finish_reason, out.seed, out.stats.prompt_tokens, chunks, waits)


def timed_pair(
    llm: LLM,
    prompt: Prompt,
    turn: int,
    *,
    raw: bool = False,
    clock: Clock = time.perf_counter,
    **settings: Any,
) -> Pair:
    """Plain and speculative, with one seed (by default `turn`). Plain goes first on even turns."""
    if settings.get("seed") is None:
        settings["seed"] = turn
    run = partial(timed_run, llm, prompt, raw=raw, clock=clock)
    sides = [partial(run, **plain_settings(settings)), partial(run, **settings)]
    return Pair(*alternate(sides, turn))


def alternate(sides: Sequence[Callable[[], T]], turn: int) -> list[T]:
    """Run each side once. Odd turns reverse the order, so that drift favours no side."""
    step = -1 if turn % 2 else 1
    return [side() for side in sides[::step]][::step]


def plain_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {**exact_settings(settings), "speculate": False}


def exact_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings under which any drafts give the same text as plain decoding."""
    left_out = ("rule", "lenience", "draft_length", "prediction")
    return {name: value for name, value in settings.items() if name not in left_out}


def same_text_expected(settings: Settings) -> bool:
    """Only the coupled rule keeps the text. The others do so only if sampling is greedy."""
    return settings.acceptance_rule.keeps_text or settings.temperature == 0


def messages(prompt: Prompt) -> Sequence[Mapping[str, Any]]:
    return prompt.messages or [{"role": "user", "content": prompt.text}]


def raw_text(prompt: Prompt) -> str:
    if prompt.text is None:
        raise LeadoutError("a list of messages cannot be read as raw text; leave out --raw")
    return prompt.text
