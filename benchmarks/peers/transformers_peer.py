"""transformers: plain, assisted by a small model, and with its prompt lookup."""

import time
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from benchmarks.peers.conversion import model_folder
from benchmarks.peers.race import Answer, Writer

TRIAL_ROWS = (1, 4)  # a plain step and a speculative one


class FirstTokenClock:
    """A streamer. `generate` hands it the prompt, and then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        self.times.append(time.perf_counter())


def load(name: str, dtype: torch.dtype) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(model_folder(name), dtype=dtype)


@torch.inference_mode()
def trial_seconds(model: Any) -> float:
    def seconds(rows: int) -> float:
        start = time.perf_counter()
        model(torch.full((1, rows), 100))
        return time.perf_counter() - start

    return sum(min(seconds(rows) for _ in range(3)) for rows in TRIAL_ROWS)


class TransformersPeer:
    def __init__(self, target: str, draft: str, threads: int, lookup_length: int) -> None:
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        torch.set_num_threads(threads)
        self._target, self._draft = (
            min((load(name, dtype) for dtype in (torch.bfloat16, torch.float32)), key=trial_seconds)
            for name in (target, draft)
        )
        self._lookup_length = lookup_length
        self._prefill_seconds = 0.0
        self.settings = (
            f"transformers {transformers.__version__}, torch {torch.__version__}; the faster of "
            f"bfloat16 and float32 in a trial: {self._target.dtype} for the target and "
            f"{self._draft.dtype} for the draft; lookup of {lookup_length} tokens."
        )

    def writers(self) -> dict[str, Writer]:
        lookup = self._lookup_length
        return {
            "plain": self._write,
            "assisted": lambda ids, most: self._write(ids, most, assistant_model=self._draft),
            "prompt lookup": lambda ids, most: self._write(
                ids, most, prompt_lookup_num_tokens=lookup
            ),
        }

    @torch.inference_mode()
    def _write(self, prompt: Sequence[int], max_tokens: int, **speculation: Any) -> Answer:
        ids, clock = torch.tensor([prompt]), FirstTokenClock()
        output = self._target.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_tokens,
            do_sample=False,
            streamer=clock,
            **speculation,
        )
        # Assisted generation verifies its first drafts in the prefill pass. So the prefill time
        # that is subtracted comes from the plain run.
        if not speculation:
            self._prefill_seconds = clock.times[1] - clock.times[0]
        seconds = clock.times[-1] - clock.times[0] - self._prefill_seconds
        return Answer(output[0, len(prompt) :].tolist(), seconds)
