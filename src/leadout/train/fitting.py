"""The training loop. Its schedule runs on the clock, so that it ends when the minutes do."""

import ctypes
import platform
import random
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from leadout.errors import LeadoutError
from leadout.train.examples import Example, Examples
from leadout.train.student import Student
from leadout.train.workshop import Workshop, read_tensors, write_tensors

CPU_BATCH, GPU_BATCH = 512, 2048  # tokens
WARM_UP_STEPS = 20  # after a resume too: Adam's moments are not saved
EVALUATIONS = 8
SAVE_SECONDS = 90
LATER_GUESS = 0.8  # the weight of a guess, over that of the one before it
LATEST, BEST = "latest.safetensors", "best.safetensors"


class Fitting:
    def __init__(
        self, student: Student, examples: Examples, workshop: Workshop, temperature: float
    ) -> None:
        self._student, self._examples, self._workshop = student, examples, workshop
        self._temperature, self._journal = temperature, workshop.journal
        device = next(student.module.parameters()).device
        self._batch_tokens = CPU_BATCH if device.type == "cpu" else GPU_BATCH
        self._precision = partial(
            torch.autocast, device.type, torch.bfloat16, enabled=_bfloat16_is_faster(device)
        )

    def run(self, until: float) -> Iterator[float | None]:
        """Train until this share of the time is spent. Yields after each step, with α if it was
        measured. The weights that did best on the held-out examples are then in BEST."""
        journal, module = self._journal, self._student.module
        if journal.curve:
            latest = read_tensors(self._workshop.work / LATEST)
            if latest.keys() != dict(module.named_parameters()).keys():
                raise LeadoutError(f"{self._workshop.out} holds other weights; choose a new --out")
            module.load_state_dict(latest, strict=False)  # tied weights are there once
        else:
            yield self._evaluate()
        optimizer = self._optimizer()
        most = self._student.most_epochs * len(self._examples.for_training)
        saved = time.monotonic()
        for step, batch in enumerate(self._epochs(), 1):
            if journal.progress >= 1:
                return
            began, before = time.monotonic(), journal.progress
            rate = self._student.learning_rate * min(step / WARM_UP_STEPS, 1 - before)
            self._step(optimizer, batch, rate)
            took = time.monotonic() - began
            by_clock = (1 - before) * took / (took + max(self._workshop.left(until), 0))
            journal.progress = min(before + max(by_clock, len(batch) / most) + 1e-9, 1)
            journal.tokens += sum(len(example.top_ids) for example in batch)
            alpha = None
            if int(journal.progress * EVALUATIONS) > int(before * EVALUATIONS):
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
            guesses = self._student.guess(batch, training=True)
        losses = [LATER_GUESS**n * g.loss(self._temperature).sum() for n, g in enumerate(guesses)]
        (torch.stack(losses).sum() / max(len(guesses[0].logits), 1)).backward()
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
            for batch in self._batches(self._examples.held_out):
                first = self._student.guess(batch, training=False)[0]
                overlaps.append(first.overlap(self._temperature))
        alpha, curve = float(torch.cat(overlaps).mean().nan_to_num()), self._journal.curve
        if all(alpha > earlier for _, _, earlier in curve):
            write_tensors(self._workshop.work / BEST, self._student.tensors())
        curve.append([round(self._workshop.seconds), self._journal.tokens, round(alpha, 4)])
        self._save()
        return alpha

    def _save(self) -> None:
        write_tensors(self._workshop.work / LATEST, dict(self._student.module.named_parameters()))
        self._workshop.save_journal()

    def _epochs(self) -> Iterator[list[Example]]:
        numbers, order = self._examples.for_training, random.Random(self._journal.tokens)
        while True:
            order.shuffle(numbers)
            yield from self._batches(numbers)

    def _batches(self, numbers: Sequence[int]) -> Iterator[list[Example]]:
        batch: list[Example] = []
        for example in map(self._examples.__getitem__, numbers):
            batch.append(example)
            if sum(len(each.tokens) for each in batch) >= self._batch_tokens:
                yield batch
                batch = []
        if batch:
            yield batch


def reuse_freed_memory() -> None:
    """glibc hands each large tensor back to the system, and faulting the next one in can take as
    long as a step's arithmetic. This holds for the rest of the process."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)


def _bfloat16_is_faster(device: torch.device) -> bool:
    """Without hardware for it, it is many times slower."""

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
