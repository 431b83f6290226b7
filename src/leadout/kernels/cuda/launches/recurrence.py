"""Launches of a recurrent layer."""

from collections.abc import Iterator
from dataclasses import asdict

from leadout.kernels import operations as ops
from leadout.kernels.cuda.frame import BLOCK, Frame, blocks_in, ceil_div
from leadout.kernels.cuda.sources import Kernel, Launch, struct

WARPS, STAGED_STEPS = 4, 8
PREPARE_STEPS = Kernel("recurrence.cu", "prepare_steps", "RecurrentArguments", 32 * WARPS)


def recur(frame: Frame, operation: ops.Recur) -> Iterator[Launch]:
    (kind, layer), shape, memory = (
        frame.layout.recurrent(operation.layer),
        frame.shape,
        frame.memory,
    )
    channels, decays, step_sizes = map(frame.floats, operation.inputs)
    input_blocks = sum(blocks_in(value.width) for value in operation.inputs)
    tiles = kind.value_heads * blocks_in(kind.value_size)
    tree_bytes = max(shape.scratch_tiles, 1) * tiles * kind.key_size * BLOCK * 4
    arguments = struct(
        "RecurrentArguments",
        tables=frame.tables,
        layer=layer,
        **asdict(kind),
        tiled=operation.tiled,
        channels=channels,
        decays=decays,
        step_sizes=step_sizes,
        convolution=memory.constant(operation.convolution),
        log_rates=memory.constant(operation.log_rates),
        rate_biases=memory.constant(operation.rate_biases),
        prepared=memory.buffer("prepared steps", shape.steps * input_blocks * BLOCK * 4),
        trees=memory.buffer("tree states", tree_bytes),
        out=frame.floats(operation.outputs[0]),
    )
    yield Launch(
        PREPARE_STEPS, arguments, (shape.steps, ceil_div(2 * kind.key_heads + input_blocks, WARPS))
    )
    staged_bytes = 32 * (8 * blocks_in(kind.key_size) + 4) + 4 * BLOCK + 32  # a StagedStep
    grid = tiles + ceil_div(input_blocks, WARPS), shape.sequences
    yield Launch(recur_kernel(kind.key_size), arguments, grid, STAGED_STEPS * staged_bytes)


def recur_kernel(key_size: int) -> Kernel:
    return Kernel("recurrence.cu", f"recur<{key_size}>", "RecurrentArguments", 32 * WARPS)
