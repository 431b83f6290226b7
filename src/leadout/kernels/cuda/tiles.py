"""Chooses how a product is cut into thread blocks. No choice changes a bit.

These sizes come from counting instructions and bytes, not from timings.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from leadout.kernels._native import Format, run_bytes

FLOAT_FORMATS = frozenset((Format.F32, Format.BF16, Format.F16))
BLOCKS_PER_RUN, MOST_STAGES = 8, 8


@dataclass(frozen=True)
class Tile:
    """One thread block's share: panels of 32 outputs by rows, split among a grid of warps."""

    panels: int
    rows: int
    across: int  # warps along the outputs
    down: int  # warps along the rows
    shared_kilobytes: int  # for the stages, unless two need more
    blocks: int = BLOCKS_PER_RUN  # of the input, in each stage

    @property
    def threads(self) -> int:
        return 32 * self.across * self.down

    def stage_bytes(self, formats: Sequence[Format]) -> int:
        weights = max(map(run_bytes, formats)) * self.blocks // BLOCKS_PER_RUN
        row = (
            400 if Format.Q2_K in formats else 336 if is_integer(formats[0]) else 128 * self.blocks
        )
        return self.panels * weights + self.rows * row

    def stages(self, formats: Sequence[Format]) -> int:
        return min(max((self.shared_kilobytes << 10) // self.stage_bytes(formats), 2), MOST_STAGES)

    def shared_bytes(self, formats: Sequence[Format]) -> int:
        sums = 4 * self.rows * (32 * self.panels + 8)
        return max(self.stages(formats) * self.stage_bytes(formats), sums)

    def name(self, formats: Sequence[Format]) -> str:
        sizes = self.panels, self.rows, self.across, self.down, self.blocks, self.stages(formats)
        return f"Tile<{', '.join(map(str, sizes))}>"


# By the most rows: tiles from the one with the fewest instructions for each output, to the one that
# spreads a narrow matrix over the most warps. A narrow matrix has one block on each processor, so
# that block gets more stages.
_INTEGER_32 = Tile(2, 32, 2, 2, 64), Tile(1, 32, 2, 2, 80)
INTEGER_TILES = {
    8: (Tile(2, 8, 4, 1, 48), Tile(1, 8, 2, 2, 64)),
    16: (Tile(2, 16, 4, 1, 48), Tile(1, 16, 2, 2, 80)),
    32: _INTEGER_32,
    0: (Tile(4, 64, 4, 2, 96), *_INTEGER_32),
}
_FLOAT_16 = Tile(2, 16, 2, 2, 48, blocks=2), Tile(1, 16, 1, 4, 80, blocks=4)
FLOAT_TILES = {
    4: (Tile(2, 4, 2, 2, 48, blocks=2), Tile(1, 4, 1, 4, 96)),
    8: (Tile(2, 8, 2, 2, 48, blocks=2), Tile(1, 8, 1, 4, 96, blocks=4)),
    32: _FLOAT_16,
    0: (Tile(4, 64, 1, 8, 48, blocks=1), *_FLOAT_16),
}


def is_integer(held: Format) -> bool:
    return held not in FLOAT_FORMATS


def tiles_for(held: Format, rows: int) -> Sequence[Tile]:
    tiles = INTEGER_TILES if is_integer(held) else FLOAT_TILES
    return next(each for most, each in tiles.items() if rows <= most or not most)


def choose_tile(candidates: Sequence[Tile], blocks: Callable[[Tile], int], processors: int) -> Tile:
    """The first that gives every processor a block, and otherwise the last."""
    return next((tile for tile in candidates if blocks(tile) >= processors), candidates[-1])
