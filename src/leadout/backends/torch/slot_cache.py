"""Keys and values that can roll back, and the passes that fill them."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import DynamicCache, EncoderDecoderCache

from leadout.backends.torch.passes import Caller
from leadout.cache.hidden_states import HiddenStates, keep_states
from leadout.model import Span

Windows = Mapping[str, int | None]  # the window of each type of layer
Pair = tuple[torch.Tensor, torch.Tensor]  # keys and values: [1, heads, slots, head size]

SPARE_SLOTS = 128


class SlotCache:
    """Layers with a sliding window keep every slot too: a rejection may bring old ones back."""

    def __init__(self, encoded: Any) -> None:
        self.encoded = encoded
        self.cross = DynamicCache()  # the keys and values of `encoded`
        self.layers: dict[int, Pair] = {}
        self.hidden = HiddenStates()
        self.trunk = 0  # how many leading slots form a plain chain
        self.parents: list[int] = []  # of the slots after them

    def __len__(self) -> int:
        return self.trunk + len(self.parents)

    @torch.inference_mode()
    def keep(self, length: int, slots: Sequence[int] = ()) -> None:
        renumbered = {slot: length + index for index, slot in enumerate(slots)}
        parents = [renumbered.get(parent, parent) for parent in map(self._parent, slots)]
        if any(old != new for old, new in renumbered.items()):
            index = torch.tensor(list(slots))
            for pair in self.layers.values():
                for tensor in pair:
                    index = index.to(tensor.device)
                    tensor[..., length : length + len(slots), :] = tensor.index_select(-2, index)
        self.hidden.keep(length, slots)
        self.trunk = min(self.trunk, length)
        del self.parents[length - self.trunk :]
        self.link(parents)

    @torch.inference_mode()
    def fork(self) -> Self:
        twin, length = copy.copy(self), len(self)
        twin.parents, twin.hidden = [*self.parents], self.hidden.fork()
        twin.layers = {layer: _grown(pair, length, length) for layer, pair in self.layers.items()}
        return twin

    def link(self, parents: Sequence[int]) -> None:
        for parent in parents:
            if not self.parents and parent == self.trunk - 1:
                self.trunk += 1
            else:
                self.parents.append(parent)

    def write(self, layer: int, start: int, new: Pair) -> Pair:
        """Store `new`, and return the layer's keys and values up to and including it."""
        end, held = start + new[0].shape[-2], self.layers.get(layer, new)
        if held is new or held[0].shape[-2] < end:
            held = self.layers[layer] = _grown(held, start, end + end // 8 + SPARE_SLOTS)
        keys, values = held
        keys[..., start:end, :], values[..., start:end, :] = new
        return keys[..., :end, :], values[..., :end, :]

    def ancestry(self, count: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Every slot's position, and the tree attention mask of the last `count` slots."""
        positions = np.arange(len(self))
        for slot, parent in enumerate(self.parents, self.trunk):
            positions[slot] = positions[parent] + 1 if parent >= 0 else 0
        sees = np.zeros((count, len(self)), np.bool_)
        for row, slot in enumerate(range(len(self) - count, len(self))):
            while slot >= self.trunk:
                sees[row, slot], slot = True, self._parent(slot)
            sees[row, : slot + 1] = True
        return positions, sees

    def _parent(self, slot: int) -> int:
        return slot - 1 if slot < self.trunk else self.parents[slot - self.trunk]


def _grown(pair: Pair, used: int, slots: int) -> Pair:
    keys, values = (old.new_empty((*old.shape[:-2], slots, old.shape[-1])) for old in pair)
    keys[..., :used, :], values[..., :used, :] = (old[..., :used, :] for old in pair)
    return keys, values


class _Packed(DynamicCache):
    """Presents several caches to the model as one concatenated sequence."""

    def __init__(self, caches: Sequence[SlotCache], counts: list[int]) -> None:
        super().__init__()
        self._caches, self._counts = caches, counts
        self._starts = [len(cache) for cache in caches]
        self._written: set[int] = set()

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *_: Any,
        **__: Any,
    ) -> Pair:
        self._written.add(layer_idx)
        if len(self._caches) == 1:
            return self._caches[0].write(layer_idx, self._starts[0], (key_states, value_states))
        parts = key_states.split(self._counts, -2), value_states.split(self._counts, -2)
        pairs = [
            cache.write(layer_idx, start, (keys, values))
            for cache, start, keys, values in zip(self._caches, self._starts, *parts, strict=True)
        ]
        return torch.cat([k for k, _ in pairs], -2), torch.cat([v for _, v in pairs], -2)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return sum(self._starts) + (sum(self._counts) if layer_idx in self._written else 0)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return sum(self._starts + self._counts), 0


def score_packed(call: Caller, windows: Windows, spans: Sequence[Span]) -> torch.Tensor:
    """One pass for all the spans. Anything but a single chain needs a model that takes trees."""
    caches = [cast(SlotCache, span.cache) for span in spans]
    counts = [len(span.tokens) for span in spans]
    packed: Any = _Packed(caches, counts)
    if call.has_encoder:
        packed = EncoderDecoderCache(packed, caches[0].cross)
    tokens: list[int] = []
    rows: list[int] = []
    for cache, span in zip(caches, spans, strict=True):
        cache.link(span.parents)
        tokens += span.tokens
        rows += range(len(tokens) - span.scored, len(tokens))
    is_chain = len(caches) == 1 and not caches[0].parents
    inputs = {} if is_chain else _tree_inputs(call, windows, caches, counts)
    logits, _ = call(tokens, rows, caches[0].encoded, packed, **inputs)
    if call.states is not None:
        keep_states(spans, call.states)
    return logits


def _tree_inputs(
    call: Caller, windows: Windows, caches: Sequence[SlotCache], counts: Sequence[int]
) -> dict[str, Any]:
    sees = np.zeros((sum(counts), sum(map(len, caches))), np.bool_)
    queries: list[int] = []
    keys = np.zeros(sees.shape[1], np.int64)
    first = 0
    for cache, count in zip(caches, counts, strict=True):
        own = slice(first, first := first + len(cache))
        keys[own], sees[len(queries) : len(queries) + count, own] = cache.ancestry(count)
        queries += keys[own][-count:].tolist()

    def mask(window: int | None) -> torch.Tensor:
        seen = sees if window is None else sees & (np.array(queries)[:, None] - keys < window)
        bias = torch.full(seen.shape, torch.finfo(call.dtype).min, dtype=call.dtype)
        return bias.masked_fill_(torch.from_numpy(seen), 0)[None, None].to(call.device)

    masks = {kind: mask(window) for kind, window in windows.items()}
    return {
        "position_ids": call.row(queries),
        "attention_mask": masks if len(masks) > 1 else next(iter(masks.values())),
    }
