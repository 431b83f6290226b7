"""Launches of matrix products, and of mixtures of experts."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from leadout.kernels import operations as ops
from leadout.kernels._native import Activation, Format
from leadout.kernels.cuda.frame import (
    NO_ACTIVATION,
    Frame,
    blocks_in,
    ceil_div,
    float_bytes,
    quantized_bytes,
)
from leadout.kernels.cuda.fusion import Ending
from leadout.kernels.cuda.launches.rows import Elementwise, elementwise_launch
from leadout.kernels.cuda.sources import Kernel, Launch, format_name, struct
from leadout.kernels.cuda.tiles import Tile, choose_tile, is_integer, tiles_for
from leadout.kernels.cuda.weights import GpuMatrix
from leadout.kernels.operations import Linear

PRODUCTS_PER_LAUNCH = 4
CLAMPED = len(Activation)  # kClamped
ROUTE = Kernel("routing.cu", "route", "RouteArguments", 1024)


@dataclass(frozen=True)
class _Product:
    layers: Sequence[Linear]  # one, or a gate and its up
    ending: Ending

    @property
    def format(self) -> Format:
        return self.layers[0].matrix.format

    def tiles(self, tile: Tile) -> int:
        return ceil_div(len(self.layers) * blocks_in(self.ending.value.width), tile.panels)


def multiply(frame: Frame, operation: ops.Multiply, endings: Sequence[Ending]) -> Iterator[Launch]:
    """Products share a launch if they read the same form of the input, in at most two formats."""
    layers = [operation.layers] if len(endings) == 1 else [[each] for each in operation.layers]
    launches: list[list[_Product]] = []
    for product in map(_Product, layers, endings):
        for others in launches:
            formats = {product.format, *(other.format for other in others)}
            if (
                len(others) < PRODUCTS_PER_LAUNCH
                and len(formats) <= 2
                and len({*map(is_integer, formats)}) == 1
            ):
                others.append(product)
                break
        else:
            launches.append([product])
    for products in launches:
        yield _multiply(frame, operation.inputs[0], products)


def _multiply(frame: Frame, x: ops.Value, products: Sequence[_Product]) -> Launch:
    formats, rows = (
        sorted({each.format for each in products}, key=lambda held: held.value),
        frame.rows(x),
    )

    def blocks(tile: Tile) -> int:
        return ceil_div(rows, tile.rows) * sum(each.tiles(tile) for each in products)

    tile = _tile(frame, tiles_for(formats[0], rows), formats, len(products[0].layers), blocks)
    described, first = [], 0
    for product in products:
        factors, ending = _factors(frame, product.layers), frame.ending(product.ending)
        described.append((factors, ending, first, product.format != formats[0]))
        first += product.tiles(tile)
    arguments = struct(
        "MultiplyArguments",
        input=frame.quantized(x) if is_integer(formats[0]) else frame.floats(x),
        blocks=blocks_in(x.width),
        rows=rows,
        count=len(products),
        products=tuple(described),
    )
    return Launch(
        multiply_kernel(formats, tile), arguments, (blocks(tile),), tile.shared_bytes(formats)
    )


def multiply_kernel(formats: Sequence[Format], tile: Tile) -> Kernel:
    names = format_name(formats[0]), format_name(formats[-1]), tile.name(formats)
    return Kernel("products.cu", f"multiply<{', '.join(names)}>", "MultiplyArguments", tile.threads)


def expert_kernel(held: Format, tile: Tile) -> Kernel:
    name = f"multiply_experts<{format_name(held)}, {tile.name([held])}>"
    return Kernel("products.cu", name, "ExpertArguments", tile.threads)


def _tile(
    frame: Frame,
    tiles: Sequence[Tile],
    formats: Sequence[Format],
    panels: int,
    blocks: Callable[[Tile], int],
) -> Tile:
    """One that fits the GPU, and has at least `panels`."""
    limit = frame.card.shared_bytes
    fitting = [
        tile for tile in tiles if tile.panels >= panels and tile.shared_bytes(formats) <= limit
    ]
    return choose_tile(fitting, blocks, frame.card.processors)


def _factors(frame: Frame, layers: Sequence[Linear]) -> tuple[int, ...]:
    """The members of Factors."""
    pairs = (
        (cast(GpuMatrix, each.matrix).region.address, frame.memory.constant(each.bias))
        for each in layers
    )
    return (*(address for pair in pairs for address in pair), 0, 0)[:4]


def mix_experts(frame: Frame, operation: ops.MixExperts, ending: Ending) -> Iterator[Launch]:
    (x, logits), experts, memory = operation.inputs, operation.experts, frame.memory
    routes = _Routes(frame, experts, frame.rows(x))
    yield routes.launch(frame.floats(logits))

    inner, (limit, sharpness) = experts.layers[0][0].matrix.outputs, experts.clamp
    gate = {
        "activation": CLAMPED if limit > 0 else experts.activation.value,
        "limit": limit,
        "sharpness": sharpness,
    }

    def floats(name: str, width: int) -> int:
        return memory.buffer(name, float_bytes(routes.count, width))

    def ending_of(width: int, **members: float) -> ctypes.Structure:
        return struct(
            "Ending",
            **{"activation": NO_ACTIVATION, "factor": 1, **members},
            blocks=blocks_in(width),
        )

    def x_as(integer: bool) -> int:
        return frame.quantized(x) if integer else frame.floats(x)

    def inner_as(integer: bool) -> int:
        if integer:
            return memory.buffer("quantized inner", quantized_bytes(routes.count, inner))
        return floats("inner", inner)

    forms = {*map(is_integer, routes.formats(2))}
    activated = {"quantized" if integer else "floats": inner_as(integer) for integer in forms}
    if all(layers[0].matrix.format == layers[1].matrix.format for layers in experts.layers):
        yield from routes.multiply(slice(0, 2), x_as, ending_of(inner, **gate, **activated))
    else:
        gates = floats("gates", inner)
        yield from routes.multiply(slice(0, 1), x_as, ending_of(inner, floats=gates))
        yield from routes.multiply(
            slice(1, 2), x_as, ending_of(inner, gate=gates, **gate, **activated)
        )
    outputs = floats("experts' outputs", x.width)
    yield from routes.multiply(slice(2, 3), inner_as, ending_of(x.width, floats=outputs))
    members = {
        "a": outputs,
        "a_blocks": blocks_in(x.width),
        "b": routes.weights,
        "number": experts.per_row,
    }
    yield elementwise_launch(frame, Elementwise.ADD_ROUTES, ending, **members)


class _Routes:
    """The rows' choices of experts, which the GPU sorts into tiles of one expert each."""

    def __init__(self, frame: Frame, experts: ops.Experts, rows: int) -> None:
        self._frame, self._experts, self._rows = frame, experts, rows
        self.count, count = rows * experts.per_row, len(experts.layers)
        # Most experts' rows should fit one tile, and some get twice their share.
        self._expected = min(ceil_div(2 * self.count, count), rows, 32)
        formats = {held for role in range(3) for held in self.formats(role)}
        self._tile_rows = min(tiles_for(held, self._expected)[0].rows for held in formats)
        self._tile_count = min(self.count, count + self.count // self._tile_rows)
        self._tiles = frame.memory.buffer("experts' tiles", 12 * self._tile_count)
        self.weights, self._sorted = self._for_each("weights"), self._for_each("by expert")

    def formats(self, role: int) -> list[Format]:
        """Of the experts' gates, ups or downs."""
        return [*dict.fromkeys(layers[role].matrix.format for layers in self._experts.layers)]

    def launch(self, logits: int) -> Launch:
        experts, count = self._experts, len(self._experts.layers)
        scales = self._frame.memory.table(("ones", count), np.ones(count, np.float32).tobytes)
        arguments = struct(
            "RouteArguments",
            logits=logits,
            scales=self._frame.memory.constant(experts.scales) or scales,
            rows=self._rows,
            experts=count,
            per_row=experts.per_row,
            normalized=experts.normalized,
            chosen=self._for_each("chosen"),
            weights=self.weights,
            places=self._for_each("places"),
            routes=self._sorted,
            tiles=self._tiles,
            tile_rows=self._tile_rows,
            tile_count=self._tile_count,
        )
        return Launch(ROUTE, arguments, (1,), 4 * count, min(32 * self._rows, ROUTE.threads))

    def multiply(
        self, roles: slice, input_as: Callable[[bool], int], ending: ctypes.Structure
    ) -> Iterator[Launch]:
        """A launch for each format that these layers of the experts have."""
        frame, each_expert = self._frame, self._experts.layers
        first = each_expert[0][roles]
        panels = len(first) * blocks_in(first[0].matrix.outputs)

        def blocks(tile: Tile) -> int:
            return self._tile_count * ceil_div(panels, tile.panels)

        for held in self.formats(roles.start):

            def table(held: Format = held) -> bytes:
                own = (
                    layers[roles] if layers[roles.start].matrix.format == held else ()
                    for layers in each_expert
                )
                return np.array(
                    [_factors(frame, each) if each else (0,) * 4 for each in own], np.uint64
                ).tobytes()

            tile = _tile(frame, tiles_for(held, self._tile_rows), [held], len(first), blocks)
            arguments = struct(
                "ExpertArguments",
                input=input_as(is_integer(held)),
                blocks=blocks_in(first[0].matrix.inputs),
                routes_per_input=1 if roles.start == 2 else self._experts.per_row,
                experts=frame.memory.table((id(each_expert), roles.start, held), table),
                tiles=self._tiles,
                tile_count=self._tile_count,
                routes=self._sorted,
                ending=ending,
            )
            kernel = expert_kernel(held, tile)
            yield Launch(kernel, arguments, (blocks(tile),), tile.shared_bytes([held]))

    def _for_each(self, name: str) -> int:
        return self._frame.memory.buffer(f"routes' {name}", 4 * self.count)
