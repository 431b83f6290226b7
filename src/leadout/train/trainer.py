"""The training loop. The learning rate decays by the clock, so training ends on time."""

import ctypes
import platform
import random
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from leadout.errors import LeadoutError
from leadout.train.dataset import Dataset, Example
from leadout.train.run_folder import RunFolder, read_tensors, write_tensors
from leadout.train.student import Student

CPU_BATCH, GPU_BATCH = 512, 2048  # tokens
WARM_UP_STEPS = 20  # repeated after a resume, because Adam's moments are not saved
EVALUATIONS = 8
SAVE_SECONDS = 90
STEP_DECAY = 0.8  # the loss of each further draft step is weighted by this factor again
LATEST, BEST = "latest.safetensors", "best.safetensors"


class Trainer:
    def __init__(
        self, student: Student, dataset: Dataset, folder: RunFolder, temperature: float
    ) -> None:
        self._student, self._dataset, self._folder = student, dataset, folder
        self._temperature, self._state = temperature, folder.state
        device = next(student.module.parameters()).device
        self._batch_tokens = CPU_BATCH if device.type == "cpu" else GPU_BATCH
        self._precision = partial(
            torch.autocast, device.type, torch.bfloat16, enabled=_bfloat16_is_faster(device)
        )

    def run(self, until: float) -> Iterator[float | None]:
        """Train until this share of the time is spent. Yields after each step, with α if it was
        measured. The weights that did best on the held-out examples are then in BEST."""
        state, module = self._state, self._student.module
        if state.curve:
            latest = read_tensors(self._folder.work / LATEST)
            if latest.keys() != dict(module.named_parameters()).keys():
                raise LeadoutError(f"{self._folder.out} holds other weights; choose a new --out")
            module.load_state_dict(latest, strict=False)  # a tied weight is stored only once
        else:
            yield self._evaluate()
        optimizer = self._optimizer()
        max_examples = self._student.max_epochs * len(self._dataset.for_training)
        saved = time.monotonic()
        for step, batch in enumerate(self._epochs(), 1):
            if state.progress >= 1:
                return
            began, before = time.monotonic(), state.progress
            rate = self._student.learning_rate * min(step / WARM_UP_STEPS, 1 - before)
            self._step(optimizer, batch, rate)
            took = time.monotonic() - began
            by_clock = (1 - before) * took / (took + max(self._folder.seconds_left(until), 0))
            state.progress = min(before + max(by_clock, len(batch) / max_examples) + 1e-9, 1)
            state.tokens += sum(len(example.top_ids) for example in batch)
            alpha = None
            if int(state.progress * EVALUATIONS) > int(before * EVALUATIONS):
                alpha, saved = self._evaluate(), time.monotonic()
            elif time.monotonic() - saved > SAVE_SECONDS:
                self._save()
                saved = time.monotonic()
            yield alpha

    def _optimizer(self) -> torch.optim.Optimizer:
        weights = list(self._student.module.parameters())
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in weights if weight.ndim > 1]},
            {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        decay = self._student.weight_decay
        return torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=decay, fused=True)

    def _step(self, optimizer: torch.optim.Optimizer, batch: list[Example], rate: float) -> None:
        with self._precision():
            predictions = self._student.predict(batch, training=True)
        losses = [
            STEP_DECAY**n * g.loss(self._temperature).sum() for n, g in enumerate(predictions)
        ]
        (torch.stack(losses).sum() / max(len(predictions[0].logits), 1)).backward()
        size = torch.nn.utils.clip_grad_norm_(self._student.module.parameters(), 1.0)
        if size.isfinite():
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
        optimizer.zero_grad()

    @torch.no_grad()
    def _evaluate(self) -> float:
        overlaps = []
        with self._precision():
            for batch in self._batches(self._dataset.held_out):
                first = self._student.predict(batch, training=False)[0]
                overlaps.append(first.overlap(self._temperature))
        alpha, curve = float(torch.cat(overlaps).mean().nan_to_num()), self._state.curve
        if all(alpha > earlier for _, _, earlier in curve):
            write_tensors(self._folder.work / BEST, self._student.tensors())
        curve.append([round(self._folder.seconds), self._state.tokens, round(alpha, 4)])
        self._save()
        return alpha

    def _save(self) -> None:
        write_tensors(self._folder.work / LATEST, dict(self._student.module.named_parameters()))
        self._folder.save_state()

    def _epochs(self) -> Iterator[list[Example]]:
        numbers, order = self._dataset.for_training, random.Random(self._state.tokens)
        while True:
            order.shuffle(numbers)
            yield from self._batches(numbers)

    def _batches(self, numbers: Sequence[int]) -> Iterator[list[Example]]:
        batch: list[Example] = []
        for example in map(self._dataset.__getitem__, numbers):
            batch.append(example)
            if sum(len(each.tokens) for each in batch) >= self._batch_tokens:
                yield batch
                batch = []
        if batch:
            yield batch


def reuse_freed_memory() -> None:
    """Stops glibc from returning large freed tensors to the system, for the rest of the process.
    Faulting them back in can take as long as a step's arithmetic."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)


def _bfloat16_is_faster(device: torch.device) -> bool:
    """Measured on a CPU, because bfloat16 is many times slower without hardware support."""

    def seconds(multiply: Callable[[], object]) -> float:
        start = time.perf_counter()
        multiply()
        return time.perf_counter() - start

    def fastest(dtype: torch.dtype) -> float:
        square = torch.ones(512, 512, dtype=dtype)
        return min(seconds(partial(torch.mm, square, square)) for _ in range(5))

    if device.type != "cpu":
        return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return fastest(torch.bfloat16) < 0.8 * fastest(torch.float32)
