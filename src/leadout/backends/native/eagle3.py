"""An EAGLE-3 head (Li et al. 2025): one decoder layer over three of a target's hidden states.

Row j reads the target's states at token j and the embedding of token j + 1, and predicts token
j + 2. Past the committed text, the head's own output stands in for the target's states.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leadout.backends.native.architectures.llama import Llama
from leadout.backends.native.blocks import feed_forward, project, self_attention
from leadout.backends.native.config import Config
from leadout.backends.native.weights import Weights
from leadout.cache.paged import PagedCache, cache_bytes, run_rows, run_spans
from leadout.checkpoints import Checkpoint
from leadout.errors import LeadoutError
from leadout.kernels import CacheLayout, Cpu, Floats, Graph, Linear, Matrix
from leadout.model import Span

ARCHITECTURE = "LlamaForCausalLMEagle3"
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
LAYER = "midlayer"
EMBEDDING = "embed_tokens.weight"


def is_head(config: Mapping[str, Any]) -> bool:
    """The authors' own checkpoints call themselves Llama, and differ only by the first key."""
    return "draft_vocab_size" in config or "eagle3" in str(config.get("architectures")).lower()


def usual_layers(count: int) -> list[int]:
    """The low, middle and high layers of `count`, whose inputs a head reads."""
    return [min(2, count - 1), count // 2, max(count - 3, 0)]


class HeadShape:
    def __init__(self, values: Mapping[str, Any], name: str, target_layers: int) -> None:
        config = Config(values, name)
        # vLLM's speculators nest the layer's config.
        nested = config.get("transformer_layer_config") is not None
        self.layer = Llama(config.section("transformer_layer_config") if nested else config)
        self.width = self.layer.width
        self.target_width = config.size("target_hidden_size", self.width)
        self.vocab_size = config.size("draft_vocab_size", self.layer.vocab_size)
        self.norm_before_residual = config.flag("norm_before_residual", False)
        self.reads = _layers_read(config, target_layers)
        options = config.section("eagle_config")
        if self.layer.layers != 1 or not options.flag("use_aux_hidden_state", True):
            raise LeadoutError(
                f"{name} is not one layer over several hidden states, as EAGLE-3's heads are; "
                "choose another draft"
            )

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The weights' shapes, by their names in a checkpoint."""
        layer, width = self.layer, self.width
        queries, keys = layer.heads * layer.head_size, layer.kv_heads * layer.head_size
        shapes = {
            "fc": (width, len(self.reads) * self.target_width),
            f"{LAYER}.input_layernorm": (width,),
            f"{LAYER}.hidden_norm": (width,),
            f"{LAYER}.self_attn.q_proj": (queries, 2 * width),
            f"{LAYER}.self_attn.k_proj": (keys, 2 * width),
            f"{LAYER}.self_attn.v_proj": (keys, 2 * width),
            f"{LAYER}.self_attn.o_proj": (width, queries),
            f"{LAYER}.post_attention_layernorm": (width,),
            f"{LAYER}.mlp.gate_proj": (layer.inner, width),
            f"{LAYER}.mlp.up_proj": (layer.inner, width),
            f"{LAYER}.mlp.down_proj": (width, layer.inner),
            "norm": (width,),
            "lm_head": (self.vocab_size, width),
        }
        return {f"{name}.weight": shape for name, shape in shapes.items()}


def stored_name(checkpoint: Checkpoint, name: str) -> str:
    """speculators call the one layer layers.0."""
    other = name.replace(LAYER, "layers.0")
    return other if other in checkpoint else name


def read_token_ids(checkpoint: Checkpoint, shape: HeadShape, size: int) -> NDArray[np.int64]:
    """The target's id, below `size`, for each of the head's logits. `d2t` holds the differences."""
    known = {stored_name(checkpoint, name) for name in shape.tensors()} | {EMBEDDING, "d2t", "t2d"}
    if unknown := set(checkpoint.tensor_names) - known:
        raise LeadoutError(
            f"{checkpoint.name} has the tensor {min(unknown)[:80]!r}, which is no part of an "
            "EAGLE-3 head; choose another draft"
        )
    ids = np.arange(shape.vocab_size, dtype=np.int64)
    if "d2t" in checkpoint or shape.vocab_size != shape.layer.vocab_size:
        ids += checkpoint.integers("d2t", shape.vocab_size)
    if ids.min() < 0 or ids.max() >= size:
        raise LeadoutError(
            f"{checkpoint.name} drafts tokens that this model does not have; use a head that "
            "was trained for it"
        )
    return ids


class NativeHead:
    def __init__(
        self,
        checkpoint: Checkpoint,
        shape: HeadShape,
        embedding: Matrix,
        cpu: Cpu,
        weights: str | None,
    ) -> None:
        """`embedding` is the target's, which serves unless the head brings its own."""
        layer, sizes = shape.layer, shape.tensors()
        self.token_ids = read_token_ids(checkpoint, shape, embedding.outputs)
        self.context_length = layer.context_length
        self._cpu, self._layout = cpu, CacheLayout(layer.layer_states)
        self.cache_bytes_per_token = cache_bytes(self._layout, 1)
        loaded = Weights(checkpoint, cpu, weights, keep_quantized=True)
        if EMBEDDING in checkpoint:
            embedding = loaded.table("embed_tokens", embedding.outputs, shape.width)

        def stored(name: str) -> str:
            return stored_name(checkpoint, f"{name}.weight").removesuffix(".weight")

        def linear(name: str) -> Linear:
            outputs, inputs = sizes[f"{name}.weight"]
            return loaded.linear(stored(name), outputs, inputs)

        fusion = Graph(cpu)
        states = fusion.given(len(shape.reads) * shape.target_width)
        self._fusion = fusion.finish(project(fusion, states, linear("fc")))

        graph = Graph(cpu, self._layout)
        for_tokens, for_hidden, for_mlp, last = (
            loaded.norm(stored(name), shape.width, layer.epsilon)
            for name in (
                f"{LAYER}.input_layernorm",
                f"{LAYER}.hidden_norm",
                f"{LAYER}.post_attention_layernorm",
                "norm",
            )
        )
        hidden = graph.given(shape.width)
        normed = graph.normalize(hidden, for_hidden)
        attended = self_attention(
            graph,
            graph.join(graph.normalize(graph.embed(embedding), for_tokens), normed),
            [linear(f"{LAYER}.self_attn.{part}_proj") for part in "qkvo"],
            0,
            layer.scale * layer.rotary.sharpness,
            frequencies=layer.rotary.frequencies,
        )
        x = graph.scored_rows(graph.add(normed if shape.norm_before_residual else hidden, attended))
        mlp = [linear(f"{LAYER}.mlp.{part}_proj") for part in ("gate", "up", "down")]
        x = graph.add(x, feed_forward(graph, graph.normalize(x, for_mlp), layer.activation, mlp))
        self._layer = graph.finish(project(graph, graph.normalize(x, last), linear("lm_head")), x)
        loaded.finish()
        self.weight_format, self.weight_bytes = loaded.main_format, loaded.nbytes

    def new_cache(self, source: Sequence[int] = ()) -> PagedCache:
        return PagedCache(self._cpu, self._layout)

    def fuse(self, states: Floats) -> Floats:
        return run_rows(self._fusion, [0] * len(states), states)

    def forward(self, spans: Sequence[Span], hidden: Floats) -> tuple[Floats, Floats]:
        logits, outputs = run_spans(self._layer, spans, hidden)
        return logits, outputs


def _layers_read(config: Config, count: int) -> list[int]:
    """vLLM's key names the layers whose inputs are read. SGLang's, in eagle_config, names those
    whose outputs are."""
    for holder, shift in (config, 0), (config.section("eagle_config"), 1):
        if (ids := holder.get(LAYER_IDS)) is not None:
            is_list = isinstance(ids, list) and 0 < len(ids) <= 16
            if not is_list or any(type(i) is not int or not 0 <= i + shift < count for i in ids):
                holder.invalid(LAYER_IDS, f"a list of the target's layers, which are {count}")
            return [index + shift for index in ids]
    return usual_layers(count)
