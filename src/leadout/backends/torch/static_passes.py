"""A transformers model's pass in a few fixed shapes, which are queued and not waited for."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadout.backends.torch.graphs import Capture, Graphs, bucket, upload
from leadout.backends.torch.passes import Caller
from leadout.backends.torch.static_cache import BLANK, SCRAP, Pool, PoolView, StaticCache
from leadout.model import Span

LEAST_WIDTH = 256
LONG = 32  # a span of more rows goes alone, or its neighbours would be padded to its length
LONG_STEP = 48  # its rows are rounded up to a multiple of this, as the chunks of a prompt are


def stand_in(index: int) -> int:
    """A token that only the device knows as yet: entry `index` of a pass's `drawn`."""
    return ~index


class StaticPasses:
    def __init__(
        self, caller: Caller, windows: Mapping[str, int | None], capture: Capture | None
    ) -> None:
        self._module, self._cache_name, self._windows = caller.module, caller.cache_name, windows
        self.device: torch.device = caller.device
        self._dtype: torch.dtype = caller.dtype
        self.graphs = Graphs(self.device, capture)
        self.pool = Pool(moved=self.graphs.forget)

    def queue(self, spans: Sequence[Span], drawn: Tensor | None = None) -> list[Tensor]:
        """Add the spans to their caches. For each, [scored, vocabulary]."""
        for span in spans:
            cast(StaticCache, span.cache).add(span.parents)
        long = [[index] for index, span in enumerate(spans) if len(span.tokens) > LONG]
        short = [index for index, span in enumerate(spans) if len(span.tokens) <= LONG]
        scored = {}
        for group in filter(None, [*long, short]):
            logits = self._together([spans[index] for index in group], drawn)
            for sequence, index in enumerate(group):
                scored[index] = logits[sequence, logits.shape[1] - spans[index].scored :]
        return [scored[index] for index in range(len(spans))]

    def _together(self, spans: Sequence[Span], drawn: Tensor | None) -> Tensor:
        rows, columns, seen = _padded(spans)
        on_device = upload(rows, self.device)
        if drawn is not None:
            tokens = on_device[0]
            tokens.copy_(torch.where(tokens < 0, drawn[(~tokens).clamp(min=0)], tokens))
        kept = min(bucket(max(span.scored for span in spans)), rows.shape[2])
        return self.graphs.run(self._pass, on_device, columns, seen, kept=kept)

    def _pass(self, rows: Tensor, columns: Tensor, seen: Tensor, *, kept: int) -> Tensor:
        """This is what a graph records. It must neither read a value nor remember one."""
        (tokens, positions, written), (read, key_positions) = rows.unbind(), columns.unbind()
        masks = {}
        for kind, window in self._windows.items():
            hidden = ~seen
            if window is not None:
                hidden |= key_positions[:, None, :] <= positions[:, :, None] - window
            mask = torch.zeros_like(hidden, dtype=self._dtype)
            masks[kind] = mask.masked_fill(hidden, torch.finfo(self._dtype).min)[:, None]
        output = self._module(
            input_ids=tokens,
            position_ids=positions,
            attention_mask=masks if len(masks) > 1 else next(iter(masks.values())),
            use_cache=True,
            logits_to_keep=kept,
            return_dict=True,
            **{str(self._cache_name): PoolView(self.pool, written, read)},
        )
        return cast(Tensor, output.logits)


def _padded(spans: Sequence[Span]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """By sequence: its rows' tokens, positions and cells; its columns' cells and positions; and
    which columns each row sees. Padding comes before the rows, so that the scored ones are last."""
    caches = [cast(StaticCache, span.cache) for span in spans]
    count, longest = bucket(len(spans)), max(len(span.tokens) for span in spans)
    height = bucket(longest) if longest <= LONG else longest + -longest % LONG_STEP
    width = bucket(max(map(len, caches)), LEAST_WIDTH)
    rows, columns = np.zeros((3, count, height), np.int64), np.zeros((2, count, width), np.int64)
    seen = np.zeros((count, height, width), bool)
    rows[2], columns[0] = SCRAP, BLANK
    seen[:, :, 0] = True  # a row of padding that saw nothing could come out as NaN
    for index, (span, cache) in enumerate(zip(spans, caches, strict=True)):
        start, first_row = len(cache) - len(span.tokens), height - len(span.tokens)
        rows[:, index, first_row:] = span.tokens, cache.positions[start:], cache.cells[start:]
        columns[:, index, : len(cache)] = cache.cells, cache.positions
        seen[index, first_row:, 0] = False
        for row, slot in enumerate(range(start, len(cache)), first_row):
            cache.mark_ancestors(slot, seen[index, row])
    return rows, columns, seen
