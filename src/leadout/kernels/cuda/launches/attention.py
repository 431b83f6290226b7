"""Launches of attention, and of what happens to heads before it."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from leadout.kernels import operations as ops
from leadout.kernels._native import Sees
from leadout.kernels.cuda.frame import BLOCK, AttentionKind, Frame, blocks_in, ceil_div
from leadout.kernels.cuda.fusion import Ending, Heads
from leadout.kernels.cuda.launches import attention_q8
from leadout.kernels.cuda.sources import Kernel, Launch, struct
from leadout.kernels.layer_state import CacheLayout

WARPS, CHUNK_PAGES = 4, 4
CHUNK = CHUNK_PAGES * BLOCK  # slots
# A long prefill attends a few groups of rows at a time, so that their scores take only this much.
SCORE_BYTES = 256 << 20
MOST_GRID_ROWS = 65535
# Queries and blocks of a head for each warp, from the least work for each to the most parallel.
MIX_SHAPES = (8, 4), (8, 2), (4, 1), (2, 1), (1, 1)
FIND_TURNS = Kernel("heads.cu", "find_turns", "TurnArguments", 64)
PREPARE_HEADS = Kernel("heads.cu", "prepare_heads", "HeadArguments", 32 * WARPS)


def attention_kind(layout: CacheLayout, operation: ops.Attend) -> AttentionKind:
    kind, place = layout.attention(operation.layer)
    return operation.inputs[0].scored, place.group, operation.sees, kind.window


def find_turns(frame: Frame) -> Iterator[Launch]:
    """The cosines and sines of each row's position, once for all the layers that share them."""
    jobs = (job for step in frame.steps.steps if isinstance(step, Heads) for job in step.jobs)
    for frequencies in {
        (*job.frequencies,): job.frequencies for job in jobs if job.frequencies
    }.values():
        arguments = struct(
            "TurnArguments",
            rows=frame.row_set(False),
            frequencies=frame.memory.constant(frequencies),
            pairs=len(frequencies),
            turns=_turns(frame, frequencies),
        )
        yield Launch(FIND_TURNS, arguments, (frame.shape.rows[0],))


def _turns(frame: Frame, frequencies: Sequence[float]) -> int:
    return frame.memory.buffer(("turns", *frequencies), 8 * len(frequencies) * frame.shape.rows[0])


def prepare_heads(frame: Frame, step: Heads) -> Iterator[Launch]:
    jobs, warps = [], 0
    for job in step.jobs:
        if not (rows := frame.rows(job.input)):
            continue
        heads = job.input.width // job.head_size
        place = (
            {"out": frame.floats(job.output)}
            if job.output
            else {"cache": frame.cache_place(job.layer)}
        )
        described = struct(
            "HeadJob",
            rows=frame.row_set(job.input.scored),
            input=frame.floats(job.input),
            weight=frame.memory.constant(job.norm.weight) if job.norm else 0,
            epsilon=job.norm.epsilon if job.norm else 0,
            turns=_turns(frame, job.frequencies) if job.frequencies else 0,
            pairs=len(job.frequencies),
            heads=heads,
            head_size=job.head_size,
            is_values=job.is_values,
            first_warp=warps,
            **place,
        )
        jobs.append(described)
        warps += rows * heads
    if jobs:
        arguments = struct("HeadArguments", count=len(jobs), jobs=tuple(jobs))
        largest = max(job.head_size for job in step.jobs)
        shared = WARPS * attention_q8.head_bytes(largest) if frame.layout.is_q8 else 0
        yield Launch(PREPARE_HEADS, arguments, (ceil_div(warps, WARPS),), shared)


def attend(frame: Frame, operation: ops.Attend, ending: Ending) -> Iterator[Launch]:
    (queries,), shape, memory = operation.inputs, frame.shape, frame.memory
    kind = frame.layout.attention(operation.layer)[0]
    heads, blocks, scored = (
        queries.width // kind.head_size,
        blocks_in(kind.head_size),
        queries.scored,
    )
    slots, group_rows = (
        shape.slots[attention_kind(frame.layout, operation)],
        shape.group_rows[scored],
    )
    bias = np.array(operation.bias, np.float32).tobytes
    arguments = partial(
        struct,
        "AttentionArguments",
        rows=frame.row_set(scored),
        scored=scored,
        group_rows=group_rows,
        cache=frame.cache_place(operation.layer),
        sees_source=operation.sees == Sees.SOURCE,
        window=kind.window,
        heads=heads,
        queries=frame.floats(queries),
        scale=operation.scale,
        bias=memory.table(id(operation.bias), bias) if operation.bias else 0,
        reach=len(operation.bias) // heads // 2,
        sinks=memory.constant(operation.sinks),
        slots=slots,
        ending=frame.ending(ending, quantizes=kind.head_size % BLOCK == 0),
    )
    if frame.layout.is_q8:
        yield from attention_q8.attend(frame, arguments())
        return

    together = group_rows * heads // kind.heads  # the queries of a group that share a key
    group_bytes = 4 * slots * group_rows * heads
    most = max(min(SCORE_BYTES // group_bytes, MOST_GRID_ROWS // ceil_div(together, WARPS)), 1)
    groups = ceil_div(shape.groups[scored], ceil_div(shape.groups[scored], most))  # at a time

    cache = AttentionKernels(
        frame.layout.groups[kind].element_bytes, blocks, frame.card.shared_bytes
    )
    score, score_queries, score_bytes = cache.score(together)
    mix, mix_queries, mix_blocks, mix_bytes = cache.mix(
        together, groups * kind.heads, frame.card.processors
    )
    arguments = partial(
        arguments,
        scores=memory.buffer("scores", groups * group_bytes),
        peaks=memory.buffer("peaks", groups * group_bytes // CHUNK),
    )
    for first in range(0, shape.groups[scored], groups):
        own, count = arguments(first_group=first), min(groups, shape.groups[scored] - first)
        parts = ceil_div(together, WARPS * score_queries)
        yield Launch(score, own, (slots // CHUNK, count * parts, kind.heads), score_bytes)
        parts = ceil_div(together, WARPS * mix_queries)
        yield Launch(mix, own, (ceil_div(blocks, mix_blocks), count * parts, kind.heads), mix_bytes)


class AttentionKernels:
    """Chooses the two kernels for a cache's format and head size. Each comes with its sizes for one
    warp, and its shared memory."""

    def __init__(self, element_bytes: int, blocks: int, shared_limit: int) -> None:
        self._format, self._blocks, self._limit = (
            f"Format::F{8 * element_bytes}",
            blocks,
            shared_limit,
        )
        self._chunk_bytes = CHUNK * BLOCK * element_bytes  # of one block of a head

    def score(self, together: int) -> tuple[Kernel, int, int]:
        queries = next(count for count in (1, 2, 4, 8) if WARPS * count >= together or count == 8)
        stages = (32 << 10) // self._chunk_bytes
        shared = stages * self._chunk_bytes + WARPS * queries * self._blocks * BLOCK * 4
        return self._kernel(f"score<{self._format}, {queries}, {stages}>"), queries, shared

    def mix(self, together: int, groups: int, processors: int) -> tuple[Kernel, int, int, int]:
        """`groups` counts each group of rows once for each head of the cache."""
        for queries, blocks in MIX_SHAPES:
            stage = blocks * self._chunk_bytes + WARPS * queries * CHUNK * 4
            stages = max((64 << 10) // stage, 2)
            grid = groups * ceil_div(together, WARPS * queries) * ceil_div(self._blocks, blocks)
            is_full = WARPS * queries <= together and blocks <= self._blocks
            if is_full and 4 * grid >= 3 * processors and stages * stage <= self._limit:
                break
        kernel = self._kernel(f"mix<{self._format}, {queries}, {blocks}, {stages}>")
        return kernel, queries, blocks, stages * stage

    @staticmethod
    def _kernel(name: str) -> Kernel:
        return Kernel("attention.cu", name, "AttentionArguments", 32 * WARPS)
