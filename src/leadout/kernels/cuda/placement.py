"""Decides which of a model's matrices stay in the host's memory, when the GPU cannot hold all.

The cache and attention itself are always on the GPU. Weights leave it in the order of what they
cost a token for each byte that they free: embeddings, routed experts, whole feed-forward blocks,
and at last attention's and the output layer's.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import IntEnum

from leadout.kernels import operations as ops
from leadout.kernels.cuda.host_weights import FEWEST_STREAMED_ROWS, can_stream, staging_bytes
from leadout.kernels.cuda.speeds import Speeds
from leadout.kernels.cuda.weights import gpu_bytes
from leadout.kernels.operations import DeviceMatrix, Operation, Value
from leadout.machine import format_bytes

STREAMED_ROWS = 2048  # in a chunk of a prefill; more would need too much memory for activations
# Those of such a chunk take 450 MB in Llama 3 8B's shape, and 750 MB in Qwen3.6-35B-A3B's.
STREAMED_BYTES, STREAMED_SHARE = 800 << 20, 4


class Kind(IntEnum):
    EMBEDDINGS, EXPERTS, FEED_FORWARD, OTHER = range(4)


@dataclass(eq=False)
class Part:
    """Operations whose weights stay together."""

    kind: Kind
    operations: list[Operation]

    @property
    def matrices(self) -> set[DeviceMatrix]:
        return {matrix for each in self.operations for matrix in each.matrices}


@dataclass(frozen=True)
class Placement:
    parts: Sequence[Part]  # in the order in which they leave the GPU
    left: int  # how many of them have
    staging_bytes: int  # of each of the two buffers for streaming, or 0 for none

    @property
    def on_host(self) -> set[DeviceMatrix]:
        return {matrix for part in self.parts[: self.left] for matrix in part.matrices}

    @property
    def host_bytes(self) -> int:
        return sum(map(gpu_bytes, self.on_host))

    def beats_cpu(self, speeds: Speeds) -> bool:
        """Whether it decodes faster than the CPU alone."""
        moved = sum(
            each.weight_bytes for part in self.parts[self.left :] for each in part.operations
        )
        return (
            moved / speeds.gpu_bytes + (self.left + 1) * speeds.round_trip
            < moved / speeds.cpu_bytes
        )

    def streamed_rows(self, speeds: Speeds) -> int:
        """The fewest rows that take the CPU longer than their weights take to cross the bus."""
        operations = _streamable(self.parts[: self.left])
        crossing = sum(map(staging_bytes, operations)) / speeds.bus_bytes
        products = sum(map(_products, operations))
        return max(
            math.ceil(crossing * speeds.cpu_products / max(products, 1)), FEWEST_STREAMED_ROWS
        )

    def __str__(self) -> str:
        names = []
        for kind in Kind:
            left, all_ = (
                sum(part.kind == kind for part in each)
                for each in (self.parts[: self.left], self.parts)
            )
            if left:
                names.append(_NAMES[kind].format(f"{left} of {all_}"))
        on_gpu = sum(
            gpu_bytes(matrix) for part in self.parts[self.left :] for matrix in part.matrices
        )
        return (
            f"the GPU has the cache and {format_bytes(on_gpu)} of weights, and the CPU has "
            f"{format_bytes(self.host_bytes)}: {', '.join(names) or 'nothing'}"
        )


_NAMES = "the embeddings", "{} layers' experts", "{} feed-forward blocks", "{} other products"


def place(operations: Sequence[Operation], room: int) -> Placement:
    """The GPU gets as much as fits in `room` bytes, beside the buffers that stream the rest."""
    parts = parts_of(operations)
    sizes = [sum(map(gpu_bytes, part.matrices)) for part in parts]
    staging, activations = 0, min(STREAMED_BYTES, room // STREAMED_SHARE)
    for left in range(len(parts) + 1):
        if left:
            staging = max([staging, *map(staging_bytes, _streamable([parts[left - 1]]))])
        if sum(sizes[left:]) + (staging and 2 * staging + activations) <= room:
            return Placement(parts, left, staging)
    left = next(left for left in range(len(parts) + 1) if sum(sizes[left:]) <= max(room, 0))
    return Placement(parts, left, 0)


def parts_of(operations: Sequence[Operation]) -> list[Part]:
    """In the order in which they leave the GPU. Later layers leave first, since a prefill skips
    most of the last one."""
    made_by: dict[Value, Operation] = {value: each for each in operations for value in each.outputs}
    part_of: dict[Operation | DeviceMatrix, Part] = {}
    for operation in (each for each in operations if each.matrices):
        shared = next((part_of[matrix] for matrix in operation.matrices if matrix in part_of), None)
        if part := shared:  # tied embeddings are the output layer too
            part.kind = max(part.kind, _kind(operation))
        elif (first := _first_half(operation, made_by)) in part_of and first:
            part = part_of[first]
            part.kind = Kind.FEED_FORWARD
        else:
            part = Part(_kind(operation), [])
        part.operations.append(operation)
        part_of |= dict.fromkeys((operation, *operation.matrices), part)
    last_first = [*dict.fromkeys(part_of.values())][::-1]
    return sorted(last_first, key=lambda part: (part.kind, _scores(part)))


def _kind(operation: Operation) -> Kind:
    if isinstance(operation, ops.Embed):
        return Kind.EMBEDDINGS
    return Kind.EXPERTS if isinstance(operation, ops.MixExperts) else Kind.OTHER


def _scores(part: Part) -> bool:
    """The output layer leaves last, since its results are the largest to move."""
    return part.kind == Kind.OTHER and part.operations[-1].outputs[0].scored


def _first_half(operation: Operation, made_by: dict[Value, Operation]) -> Operation | None:
    """The product whose activated results are all that this product reads."""
    activation = made_by.get(operation.inputs[0]) if isinstance(operation, ops.Multiply) else None
    if not isinstance(activation, ops.Activate):
        return None
    first, *others = {made_by.get(value) for value in activation.inputs}
    return None if others else first


def _streamable(parts: Collection[Part]) -> list[Operation]:
    return [each for part in parts for each in part.operations if can_stream(each)]


def _products(operation: Operation) -> float:
    """The multiply-adds of one row."""
    weights = sum(matrix.outputs * matrix.inputs for matrix in operation.matrices)
    return weights * operation.weight_bytes / sum(matrix.nbytes for matrix in operation.matrices)
