"""llama-cpp-python: plain, with its prompt lookup, and with a small model as the draft.

Its drafters have no planner, so they are tuned in hindsight: each takes the settings that would
have written the plain answers so far soonest, at the measured cost of a pass.
"""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llama_cpp.llama_speculative import LlamaDraftModel, LlamaPromptLookupDecoding
from numpy.typing import NDArray

from benchmarks.peers.llama_cpp_model import LlamaCppModel
from benchmarks.peers.race import Answer, Writer
from leadout.kernels import Floats

Tokens = NDArray[np.intc]

DRAFT_LENGTHS = (1, 2, 3, 4, 5, 7, 11, 15)
NGRAM_SIZES = (2, 3, 4)
CONFIDENCE_FLOORS = (0.0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.75)


def best_guess(logits: Floats) -> tuple[int, float]:
    token = int(logits.argmax())
    return token, float(1 / np.exp(logits - logits[token]).sum())


class SmallModelDraft(LlamaDraftModel):
    """Keeps its cache between calls, and stops at a guess less likely than `floor`."""

    def __init__(self, model: LlamaCppModel, length: int, floor: float) -> None:
        self._model, self._length, self._floor = model, length, floor

    def __call__(self, input_ids: Tokens, /, **kwargs: Any) -> Tokens:
        tokens = input_ids.tolist()
        for _ in range(self._length):
            token, confidence = best_guess(self._model.score(tokens)[0])
            if confidence < self._floor:
                break
            tokens.append(token)
        return np.array(tokens[len(input_ids) :], np.intc)


def write(
    model: LlamaCppModel, prompt: Sequence[int], max_tokens: int, drafter: LlamaDraftModel | None
) -> Answer:
    """The greedy loop of `Llama.generate`, without its Python sampler."""
    model.score(prompt[:-1])  # so that every mode starts from the same cache and first token
    tokens = [*prompt, int(model.score(prompt)[0].argmax())]
    start = time.perf_counter()
    while (room := len(prompt) + max_tokens - len(tokens)) and tokens[-1] != model.end_token:
        drafts = drafter(np.array(tokens, np.intc))[: room - 1].tolist() if drafter else []
        logits = model.score(tokens + drafts, len(drafts) + 1)
        for row, draft in itertools.zip_longest(logits, drafts):
            tokens.append(int(row.argmax()))
            if tokens[-1] != draft or draft == model.end_token:
                break
    return Answer(tokens[len(prompt) :], time.perf_counter() - start)


@dataclass(frozen=True)
class Trace:
    """A plain answer, and the draft model's guess at each of its tokens."""

    prompt: Sequence[int]
    answer: list[int]
    guesses: list[tuple[int, float]]


# The drafts for a trace with this many tokens written, and the seconds that they take.
Replay = Callable[[Trace, int], tuple[list[int], float]]


class LlamaCppPeer:
    def __init__(
        self,
        target: LlamaCppModel,
        draft: LlamaCppModel,
        pass_seconds: Mapping[int, float],
        draft_seconds: float,
    ) -> None:
        self._target, self._draft = target, draft
        self._pass_seconds, self._draft_seconds = pass_seconds, draft_seconds
        self._traces: list[Trace] = []
        self.settings: dict[str, str] = {}

    def writers(self) -> dict[str, Writer]:
        return {"plain": self._plain, "prompt lookup": self._lookup, "draft model": self._drafted}

    def _plain(self, prompt: Sequence[int], max_tokens: int) -> Answer:
        answer = write(self._target, prompt, max_tokens, None)
        logits = self._draft.score([*prompt, *answer.token_ids[:-1]], len(answer.token_ids))
        self._traces.append(Trace(prompt, answer.token_ids, [*map(best_guess, logits)]))
        return answer

    def _lookup(self, prompt: Sequence[int], max_tokens: int) -> Answer:
        def seconds(settings: tuple[int, int]) -> float:
            lookup = LlamaPromptLookupDecoding(*settings)

            def replay(trace: Trace, written: int) -> tuple[list[int], float]:
                return lookup(np.array([*trace.prompt, *trace.answer[:written]])).tolist(), 0

            return self._replayed_seconds(replay)

        ngram, length = min(itertools.product(NGRAM_SIZES, DRAFT_LENGTHS), key=seconds)
        self.settings["prompt lookup"] = f"n-grams up to {ngram} and draft length {length}"
        return write(self._target, prompt, max_tokens, LlamaPromptLookupDecoding(ngram, length))

    def _drafted(self, prompt: Sequence[int], max_tokens: int) -> Answer:
        def seconds(settings: tuple[int, float]) -> float:
            length, floor = settings

            def replay(trace: Trace, written: int) -> tuple[list[int], float]:
                guesses = trace.guesses[written : written + length]
                sure = [token for token, _ in itertools.takewhile(lambda g: g[1] >= floor, guesses)]
                return sure, min(length, len(sure) + 1) * self._draft_seconds

            return self._replayed_seconds(replay)

        length, floor = min(itertools.product(DRAFT_LENGTHS, CONFIDENCE_FLOORS), key=seconds)
        self.settings["draft model"] = f"draft length {length} and confidence floor {floor}"
        self._draft.clear()
        return write(self._target, prompt, max_tokens, SmallModelDraft(self._draft, length, floor))

    def _replayed_seconds(self, replay: Replay) -> float:
        rows, costs = [*self._pass_seconds], [*self._pass_seconds.values()]
        total = 0.0
        for trace in self._traces:
            written = 1
            while written < len(trace.answer):
                drafts, seconds = replay(trace, written)
                total += seconds + float(np.interp(len(drafts) + 1, rows, costs))
                for draft, token in zip(drafts, trace.answer[written:], strict=False):
                    if draft != token:
                        break
                    written += 1
                written += 1
        return total
