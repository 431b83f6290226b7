"""Compares a GPU's bits with the CPU's, before the GPU is trusted with a model.

It replays the model's own operations, but each kind of layer only once, to be quick.
"""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from typing import Any

import numpy as np

from leadout.backends.native.choice_check import chooses_as_the_cpu
from leadout.cache.paged import PagedCache, run_spans
from leadout.errors import GpuError
from leadout.kernels import CpuDevice, Device, DeviceMatrix, Floats, Matrix, Pass, Sees, Value
from leadout.kernels import operations as ops
from leadout.kernels.operations import Computation, Operation
from leadout.machine import cache_folder
from leadout.model import Span

SAMPLES_PER_KIND = 3  # so that a row which is routed to the wrong expert gets other weights
# The first tree crosses a page and a chunk of attention. Each size takes other kernels, and the
# last pass is replayed from a graph.
PROMPT, TREES, DEPTH = 100, (30, 13, 6, 1, 1, 1), 4

log = logging.getLogger("leadout")


class Samples:
    """A few of a model's matrices of each format and shape, on both devices."""

    def __init__(self) -> None:
        self._pairs: defaultdict[Hashable, list[tuple[Matrix, DeviceMatrix]]] = defaultdict(list)

    def add(self, on_host: Matrix, held: DeviceMatrix) -> None:
        if len(pairs := self._pairs[_kind(held)]) < SAMPLES_PER_KIND:
            pairs.append((on_host, held))

    def put_into(self, operations: Sequence[Operation], on_host: bool) -> list[Operation]:
        uses: Counter[Hashable] = Counter()

        def sample(matrix: DeviceMatrix) -> DeviceMatrix:
            uses[kind := _kind(matrix)] += 1
            host, held = self._pairs[kind][uses[kind] % len(self._pairs[kind])]
            return host if on_host else held

        return [operation.with_matrices(sample) for operation in operations]


def check(recorded: Pass, samples: Samples) -> None:
    """Raises GpuError if a bit differs. A success is remembered until the GPU, its driver or the
    kernels change."""
    gpu, (short, signatures) = recorded.device, _shortened(recorded.computation)
    name = hashlib.sha256(ascii((gpu.identity, signatures)).encode()).hexdigest()[:32]
    folder = cache_folder("checked-gpus")
    with suppress(OSError):
        if folder and (folder / name).exists():
            return
    log.info("comparing the GPU's bits with the CPU's; this happens once")
    cpu = CpuDevice(gpu.cpu.instruction_set, gpu.cpu.threads)
    runs = [
        _replay(
            device, replace(short, operations=samples.put_into(short.operations, device is cpu))
        )
        for device in (cpu, gpu)
    ]
    for expected, actual in zip(*runs, strict=True):
        same = (expected.view(np.uint32) == actual.view(np.uint32)) | (
            np.isnan(expected) & np.isnan(actual)
        )
        if not same.all():
            raise GpuError(
                f"the GPU's results differ from the CPU's, in {np.count_nonzero(~same)} of "
                f"{same.size} values; report this with the output of scripts/test-gpu"
            )
    logits = recorded.computation.results
    if logits and not chooses_as_the_cpu(gpu, logits[0].width):
        raise GpuError(
            "the GPU's tokens differ from the CPU's; report this with the output of "
            "scripts/test-gpu"
        )
    if folder:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()


def _shortened(computation: Computation) -> tuple[Computation, list[Hashable]]:
    """Leaves out an operation if an earlier one is like it, and has inputs from like operations.
    The earlier one's results then stand for its own."""
    layout, kept = computation.layout, dict[Hashable, Operation]()
    stand_in: dict[Value, Value] = {}
    made_by: dict[Value, Hashable] = {}
    first_layers: dict[Hashable, int] = {}
    for operation in computation.operations:
        own = _described(operation)
        if isinstance(operation, ops.Store | ops.Attend):
            kind = layout.attention(operation.layer)[0]
            own, operation = (
                (own, kind),
                replace(operation, layer=first_layers.setdefault(kind, operation.layer)),
            )
        signature = own, layout.element_bytes, *(made_by.get(value) for value in operation.inputs)
        inputs = tuple(stand_in.get(value, value) for value in operation.inputs)
        first = kept.setdefault(signature, replace(operation, inputs=inputs))
        stand_in |= zip(operation.outputs, first.outputs, strict=True)
        made_by |= dict.fromkeys(operation.outputs, own)
    read = {value for operation in kept.values() for value in operation.inputs}
    results = [
        value for operation in kept.values() for value in operation.outputs if value not in read
    ]
    return replace(computation, operations=[*kept.values()], results=results), [*kept]


def _described(part: Any) -> Hashable:
    """The shapes, formats and switches of an operation, without its numbers."""
    if isinstance(part, ops.Linear):
        return _kind(part.matrix), bool(part.bias)
    if isinstance(part, ops.Embed):
        return _kind(part.table), part.by_position, part.outputs[0].scored
    if isinstance(part, Value):
        return part.width, part.scored
    if is_dataclass(part):
        return type(part).__name__, *(_described(getattr(part, each.name)) for each in fields(part))
    if isinstance(part, Sequence):
        is_numbers = part and isinstance(part[0], float)
        return len(part), *(() if is_numbers else dict.fromkeys(map(_described, part)))
    return part if isinstance(part, Enum | bool) else None


def _kind(matrix: DeviceMatrix) -> Hashable:
    return matrix.format.name, matrix.outputs, matrix.inputs, type(matrix).__name__


def _replay(device: Device, computation: Computation) -> Iterator[Floats]:
    recorded, cache = device.compile(computation), PagedCache(device, computation.layout)
    random, operations = np.random.default_rng(0), computation.operations
    reads_source = any(
        isinstance(each, ops.Attend) and each.sees == Sees.SOURCE for each in operations
    )
    tokens, positions = computation.table_rows(False), computation.table_rows(True)

    def run(parents: Sequence[int], scored: int) -> list[Floats]:
        cache.source = cache if reads_source else None
        try:
            return run_spans(
                recorded,
                [Span(cache, random.integers(tokens, size=len(parents)).tolist(), parents, scored)],
            )
        finally:
            cache.source = None

    length = max(min(PROMPT, positions - DEPTH * len(TREES)), 1)
    cache.commit(length)
    yield from run(range(-1, length - 1), 1)
    for rows in TREES:
        if length + DEPTH > positions:
            return
        # Chains of drafts lie one after another, and the last is accepted.
        yield from run([length + n - 1 if n % DEPTH else length - 1 for n in range(rows)], rows)
        accepted = range(length + (rows - 1) // DEPTH * DEPTH, length + rows)
        cache.keep(length, accepted)
        cache.commit(length := length + len(accepted))
