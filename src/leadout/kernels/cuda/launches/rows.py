"""Launches of the kernels that work along rows."""

from enum import IntEnum
from typing import Any, cast

from leadout.kernels import operations as ops
from leadout.kernels._native import Format
from leadout.kernels.cuda.frame import BLOCK, Frame, blocks_in, ceil_div
from leadout.kernels.cuda.fusion import Ending
from leadout.kernels.cuda.sources import Kernel, Launch, format_name, struct
from leadout.kernels.cuda.weights import GpuMatrix

WARPS, NORM_WARPS, NORM_CHUNK = 4, 8, 8192
ELEMENTWISE = Kernel("rows.cu", "elementwise", "ElementwiseArguments", 32 * WARPS)
NORMALIZE = Kernel("rows.cu", "normalize", "NormalizeArguments", 32 * NORM_WARPS)


class Elementwise(IntEnum):
    """See ElementwiseKind in source/rows.cu."""

    COPY, SELECT, ACTIVATE, SCALE_ROWS, SCALE_BY_POSITION, ADD_ROUTES, CONVOLVE_ROWS = range(7)


def embed(frame: Frame, operation: ops.Embed, ending: Ending) -> Launch:
    table = cast(GpuMatrix, operation.table)
    arguments = struct(
        "EmbedArguments",
        rows=frame.row_set(ending.value.scored),
        table=table.region.address,
        by_position=operation.by_position,
        ending=frame.ending(ending),
    )
    return Launch(embed_kernel(table.format), arguments, _warp_for_each_block(frame, ending))


def embed_kernel(held: Format) -> Kernel:
    return Kernel("tables.cu", f"embed<{format_name(held)}>", "EmbedArguments", 32 * WARPS)


def normalize(frame: Frame, operation: ops.Normalize, ending: Ending) -> Launch:
    (x,), norm = operation.inputs, operation.norm
    arguments = struct(
        "NormalizeArguments",
        input=frame.floats(x),
        weight=frame.memory.constant(norm.weight),
        bias=frame.memory.constant(norm.bias),
        width=x.width,
        centered=norm.centered,
        epsilon=norm.epsilon,
        ending=frame.ending(ending),
    )
    rows, blocks = frame.rows(x), blocks_in(x.width)
    parts = min(ceil_div(blocks, NORM_WARPS), ceil_div(2 * frame.card.processors, rows))
    return Launch(NORMALIZE, arguments, (rows, parts), 16 + 4 * min(blocks * BLOCK, NORM_CHUNK))


def elementwise(frame: Frame, operation: ops.Operation, ending: Ending) -> Launch:
    a, b = operation.inputs[0], operation.inputs[-1]
    members: dict[str, Any] = {"a": frame.floats(a), "a_blocks": blocks_in(a.width)}
    members |= {"b": frame.floats(b), "b_blocks": blocks_in(b.width)}
    match operation:
        case ops.Columns():
            # A value that is copied onto itself only gets an ending, which the CPU also applies to
            # the padding.
            (out,) = operation.outputs
            kind, width = Elementwise.COPY, blocks_in(a.width) * BLOCK if out is a else out.width
            members |= {"number": operation.first, "a_width": width}
        case ops.Join():
            kind = Elementwise.COPY
            members |= {"a_width": a.width, "b_width": b.width}
        case ops.Activate():
            kind, members["number"] = Elementwise.ACTIVATE, operation.kind.value
        case ops.ScaleRows():
            kind = Elementwise.SCALE_ROWS
        case ops.ScaleByPosition():
            kind = Elementwise.SCALE_BY_POSITION
            members |= {"number": operation.period, "growth": operation.growth}
        case ops.ConvolveRows():
            kind = Elementwise.CONVOLVE_ROWS
            members |= {"number": len(operation.base), "a_width": a.width, "b_width": b.width}
            members["constants"] = frame.memory.constant(operation.base)
        case _:
            assert isinstance(operation, ops.Select)
            kind = Elementwise.SELECT
    return elementwise_launch(frame, kind, ending, **members)


def elementwise_launch(frame: Frame, kind: Elementwise, ending: Ending, **members: Any) -> Launch:
    rows, end = frame.row_set(ending.value.scored), frame.ending(ending)
    arguments = struct("ElementwiseArguments", rows=rows, kind=kind, ending=end, **members)
    return Launch(ELEMENTWISE, arguments, _warp_for_each_block(frame, ending))


def _warp_for_each_block(frame: Frame, ending: Ending) -> tuple[int]:
    return (ceil_div(frame.rows(ending.value) * blocks_in(ending.value.width), WARPS),)
