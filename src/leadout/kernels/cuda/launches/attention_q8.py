"""Launches of attention over the 8-bit cache."""

import ctypes
from collections.abc import Iterator

from leadout.kernels.cuda.frame import BLOCK, Frame, blocks_in, ceil_div
from leadout.kernels.cuda.sources import Kernel, Launch, struct

WARPS, WARP_QUERIES = 4, 8
QUERY_BYTES = 24  # of a Q8Query
# A context is split until each processor has this many warps, or each warp has LEAST_PAGES.
WARPS_PER_PROCESSOR, LEAST_PAGES = 16, 2
MOST_SLOTS = 1 << 16  # for one warp, whose sums of byte products have 32 bits
MOST_BLOCKS = 4  # of a head, whose sums fit in a warp's registers


def _kernel(name: str) -> Kernel:
    return Kernel("attention_q8.cu", name, "Q8AttentionArguments", 32 * WARPS)


QUANTIZE_QUERIES, FIND_PEAKS = _kernel("quantize_queries"), _kernel("find_peaks")
FINISH_HEADS = _kernel("finish_heads")


def sum_kernel(blocks: int) -> Kernel:
    return _kernel(f"sum_values<{blocks}>")


def head_bytes(head_size: int) -> int:
    """The shared memory in which one warp transforms a head."""
    return blocks_in(head_size) * BLOCK * 4


def attend(frame: Frame, attention: ctypes.Structure) -> Iterator[Launch]:
    """`attention` is an AttentionArguments, without the scores and peaks of the float caches."""
    cache, memory = attention.cache, frame.memory
    count, blocks = attention.rows.count * attention.heads, blocks_in(cache.head_size)
    groups, parts = frame.shape.groups[attention.scored], ceil_div(blocks, MOST_BLOCKS)
    tiles = ceil_div(attention.group_rows * attention.heads // cache.heads, WARP_QUERIES)
    wanted = ceil_div(WARPS_PER_PROCESSOR * frame.card.processors, groups * cache.heads * tiles)
    shares = max(
        min(wanted, attention.slots // (LEAST_PAGES * BLOCK)), ceil_div(attention.slots, MOST_SLOTS)
    )
    arguments = struct(
        "Q8AttentionArguments",
        attention=attention,
        shares=shares,
        least_pages=LEAST_PAGES,
        queries=memory.buffer("q8 queries", count * QUERY_BYTES),
        codes=memory.buffer("q8 codes", count * blocks * BLOCK * 2),
        sums=memory.buffer("q8 sums", count * blocks * BLOCK * 8),
    )
    by_query = (ceil_div(count, WARPS),), WARPS * head_bytes(cache.head_size)
    yield Launch(QUANTIZE_QUERIES, arguments, *by_query)
    yield Launch(FIND_PEAKS, arguments, (ceil_div(tiles * shares, WARPS), groups, cache.heads))
    grid = ceil_div(tiles * parts * shares, WARPS), groups, cache.heads
    yield Launch(sum_kernel(ceil_div(blocks, parts)), arguments, grid)
    yield Launch(FINISH_HEADS, arguments, *by_query)
