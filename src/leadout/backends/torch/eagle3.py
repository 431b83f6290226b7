"""An EAGLE-3 head on torch, to train and to draft beside a target that runs there."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from leadout.backends.native.heads.eagle3 import EMBEDDING, HeadShape
from leadout.backends.torch.model import FORMATS, TorchModel, memory_errors
from leadout.backends.torch.slot_cache import SlotCache
from leadout.checkpoints import Checkpoint
from leadout.errors import LeadoutError
from leadout.kernels import Activation, Floats
from leadout.logits import SparseLogits
from leadout.model import Span
from leadout.speculation.drafters.protocol import Query

ACTIVATIONS: Mapping[Activation, Callable[[Tensor], Tensor]] = MappingProxyType(
    {Activation.SILU: functional.silu, Activation.GELU: functional.gelu}
)


class HeadModule(nn.Module):
    """Its parameters are named as in a checkpoint. The caller supplies the attention mask."""

    def __init__(self, shape: HeadShape) -> None:
        super().__init__()
        self.shape, self._layer = shape, shape.layer_name
        for name, size in shape.tensors().items():
            holder: nn.Module = self
            for part in name.split(".")[:-1]:
                if not hasattr(holder, part):
                    holder.add_module(part, nn.Module())
                holder = holder.get_submodule(part)
            holder.weight = nn.Parameter(torch.ones(size))
        self._frequencies = torch.tensor(shape.layer.rotary.frequencies)

    def fuse(self, states: Tensor) -> Tensor:
        if self.shape.norm_before_fc:
            states = self._normed("input_norm", states)
        if self.shape.fc_norm:
            parts = enumerate(states.chunk(len(self.shape.reads), -1))
            states = torch.cat([self._normed(f"fc_norm.{n}", part) for n, part in parts], -1)
        return self._linear("fc", states)

    def open(self, embedded: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The layer up to attention: returns attention's input, and the residual."""
        normed = self._normed(f"{self._layer}.hidden_norm", hidden)
        both = torch.cat([self._normed(f"{self._layer}.input_layernorm", embedded), normed], -1)
        return both, normed if self.shape.norm_before_residual else hidden

    def heads(self, part: str, x: Tensor, positions: Tensor) -> Tensor:
        """Queries, keys or values, as [1, heads, rows, head size]."""
        flat = self._linear(f"{self._layer}.self_attn.{part}_proj", x)
        heads = flat.unflatten(-1, (-1, self.shape.layer.head_size)).transpose(0, 1)[None]
        if part == "v":
            return cast(Tensor, heads)
        if self.shape.layer.has_head_norms:
            heads = self._normed(f"{self._layer}.self_attn.{part}_norm", heads)
        angles = positions[:, None] * self._frequencies.to(positions.device)
        cos, sin, (low, high) = angles.cos(), angles.sin(), heads.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(flat.dtype)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, sees: Tensor) -> Tensor:
        scale = self.shape.layer.scale * self.shape.layer.rotary.sharpness
        mixed = functional.scaled_dot_product_attention(
            queries, keys, values, sees, scale=scale, enable_gqa=True
        )
        return mixed[0].transpose(0, 1).flatten(1)

    def close(self, attended: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The layer after attention: returns the logits, and the next draft step's input."""
        x = residual + self._linear(f"{self._layer}.self_attn.o_proj", attended)
        normed = self._normed(f"{self._layer}.post_attention_layernorm", x)
        gate, up = (
            self._linear(f"{self._layer}.mlp.{part}_proj", normed) for part in ("gate", "up")
        )
        gated = ACTIVATIONS[self.shape.layer.activation](gate) * up
        x = x + self._linear(f"{self._layer}.mlp.down_proj", gated)
        final = self._normed("norm", x)
        logits = self._linear("lm_head", final if self.shape.scores_normed else x)
        return logits, final if self.shape.feeds_back_normed else x

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self.get_parameter(f"{name}.weight"))

    def _normed(self, name: str, x: Tensor) -> Tensor:
        weight = self.get_parameter(f"{name}.weight")
        unit = functional.rms_norm(x.float(), weight.shape, eps=self.shape.layer.epsilon)
        return unit.to(weight.dtype) * weight


class TorchHead:
    def __init__(self, checkpoint: Checkpoint, shape: HeadShape, target: TorchModel) -> None:
        layer, self._device = shape.layer, target.device
        if layer.activation not in ACTIVATIONS:
            raise LeadoutError(
                f"{checkpoint.name} has a hidden_act that heads on torch lack; use backend=native"
            )
        self._embed: Any = target.module.get_input_embeddings()
        rows = len(self._embed.weight)
        self._size, self._window = min(rows, target.vocab_size), layer.windows.of(0)
        ids = shape.token_ids(checkpoint, self._size)
        self._ids = np.arange(min(shape.vocab_size, self._size)) if ids is None else ids
        # The target's states can be too large for float16.
        self._dtype = torch.bfloat16 if target.module.dtype == torch.bfloat16 else torch.float32

        def read(name: str, size: tuple[int, ...]) -> Tensor:
            values = checkpoint.tensor(name, size).to_float32()
            return torch.from_numpy(values).to(self._device, self._dtype)

        with memory_errors(self._device):
            tensors = {name: read(name, size) for name, size in shape.tensors().items()}
            self._module = HeadModule(shape)
            self._module.load_state_dict(tensors, assign=True)
            if EMBEDDING in checkpoint:
                tensors[EMBEDDING] = read(EMBEDDING, (rows, shape.width))
                self._embed = nn.Embedding.from_pretrained(tensors[EMBEDDING])
        self.weight_format = FORMATS[self._dtype]
        self.weight_bytes = sum(tensor.nbytes for tensor in tensors.values())
        self.cache_bytes_per_token = 2 * layer.kv_heads * layer.head_size * self._dtype.itemsize

    def new_cache(self) -> SlotCache:
        return SlotCache(None)

    @torch.inference_mode()
    def fuse(self, states: Floats) -> Floats:
        return self._module.fuse(self._upload(states, self._dtype)).float().cpu().numpy()

    @torch.inference_mode()
    def forward(
        self, spans: Sequence[Span], hidden: Floats, queries: Sequence[Query]
    ) -> tuple[list[SparseLogits], Floats]:
        module, attended, residuals, start = self._module, [], [], 0
        with memory_errors(self._device):
            embedded = self._embed(self._upload([token for s in spans for token in s.tokens]))
            both, residual = module.open(embedded, self._upload(hidden, self._dtype))
            for span in spans:
                cache, count = cast(SlotCache, span.cache), len(span.tokens)
                rows, start = both[start : start + count], start + count
                cache.link(span.parents)
                every, sees = cache.ancestry(count)
                if self._window:
                    sees = sees & (every[-count:, None] - every < self._window)
                q, k, v = (module.heads(part, rows, self._upload(every[-count:])) for part in "qkv")
                keys, values = cache.write(0, len(cache) - count, (k, v))
                mixed = module.attend(q, keys, values, self._upload(sees))
                attended.append(mixed[count - span.scored :])
                residuals.append(residual[start - span.scored : start])
            logits, outputs = module.close(torch.cat(attended), torch.cat(residuals))
            scores = logits[:, : len(self._ids)].float().cpu().numpy()
            sparse = [SparseLogits(self._ids, row, self._size) for row in scores]
            return sparse, outputs.float().cpu().numpy()

    def _upload(self, values: Any, dtype: torch.dtype | None = None) -> Tensor:
        return torch.from_numpy(np.asarray(values)).to(self._device, dtype)
