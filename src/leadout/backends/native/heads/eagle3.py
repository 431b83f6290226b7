"""An EAGLE-3 head (Li et al. 2025): one decoder layer over three of a target's hidden states."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from leadout.backends.native.architectures.llama import Llama
from leadout.backends.native.blocks import Windows, project
from leadout.backends.native.config import Config
from leadout.backends.native.heads.base import (
    HeadTarget,
    LayerHead,
    head_config,
    layer_config,
    layers_read,
    read_token_ids,
    require_known_tensors,
)
from leadout.backends.native.rotary import Rotary, rope_section, scaled_rotary
from leadout.backends.native.shortlist import Ids
from leadout.backends.native.weights import Weights
from leadout.cache.paged import queue_rows, run_rows
from leadout.checkpoints import Checkpoint
from leadout.errors import LeadoutError
from leadout.kernels import CacheLayout, Floats, Graph, Pass, Rows
from leadout.speculation.drafters.head import HeadDrafter

ARCHITECTURE = "LlamaForCausalLMEagle3"
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
LAYER = "midlayer"  # as the authors and SpecForge name it
SERVED_LAYER = "layers.0"  # as vLLM names it, and the trainers that export for vLLM
EMBEDDING = "embed_tokens.weight"


def usual_layers(count: int) -> list[int]:
    """The low, middle and high layers of `count`, whose inputs a head reads."""
    return [min(2, count - 1), count // 2, max(count - 3, 0)]


class _Layer(Llama):
    def _read_windows(self, config: Config) -> Windows:
        # SpecForge copies sliding_window from the target's config, and trains without it.
        return Windows.read(config, self.layers, lambda layer: False)

    def _read_rotary(self, config: Config) -> Rotary:
        rope = rope_section(config)
        # M-RoPE equals plain RoPE on text.
        if "mrope" in (rope.get("rope_type"), rope.get("type")):
            rope = Config({"rope_theta": rope.get("rope_theta")}, "")
        return scaled_rotary(config, rope, self.head_size, "rope_theta")


class HeadShape:
    """What a head's config says, for either backend."""

    def __init__(
        self, values: Mapping[str, Any], name: str, target_layers: int, layer_name: str = LAYER
    ) -> None:
        config = head_config(values, name)
        config.only(speculators_model_type="eagle3", parallel_drafting=False)
        if "peagle" in str(config.get("architectures")).lower():
            config.unsupported("architectures", "P-EAGLE drafts in parallel")
        inner = layer_config(config)
        inner.only(num_hidden_layers=1, kv_lora_rank=None)
        config.section("eagle_config").only(use_aux_hidden_state=True)
        self.layer, self.layer_name = _Layer(inner), layer_name
        is_served = layer_name == SERVED_LAYER
        self.layer.has_head_norms = is_served and inner.get("model_type") == "qwen3"
        self.layer.biased = ""
        self.width = self.layer.width
        self.target_width = config.size("target_hidden_size", self.width)
        self.vocab_size = config.size("draft_vocab_size", self.layer.vocab_size)
        self.reads = _layers_read(config, target_layers)
        self.norm_before_residual = config.flag("norm_before_residual", False)
        self.norm_before_fc = config.flag("norm_before_fc", False)  # one norm over all the states
        self.fc_norm = config.flag("fc_norm", False)  # a norm for each
        # `norm_output` has two meanings. In vLLM, the next draft step reads the normed state. In
        # SpecForge it never does, and the key says whether the output layer reads it.
        self.feeds_back_normed = is_served and config.flag("norm_output", False)
        self.scores_normed = is_served or config.flag("norm_output", True)

    @classmethod
    def of(cls, checkpoint: Checkpoint, target_layers: int) -> "HeadShape":
        shape = cls(checkpoint.config, checkpoint.name, target_layers)  # refuses before a download
        if f"{SERVED_LAYER}.hidden_norm.weight" in checkpoint:
            shape = cls(checkpoint.config, checkpoint.name, target_layers, SERVED_LAYER)
        return shape

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The weights' shapes, by their names in a checkpoint."""
        layer, width, name = self.layer, self.width, self.layer_name
        queries, keys = layer.heads * layer.head_size, layer.kv_heads * layer.head_size
        states = len(self.reads) * self.target_width
        shapes: dict[str, tuple[int, ...]] = {
            "fc": (width, states),
            f"{name}.input_layernorm": (width,),
            f"{name}.hidden_norm": (width,),
            f"{name}.self_attn.q_proj": (queries, 2 * width),
            f"{name}.self_attn.k_proj": (keys, 2 * width),
            f"{name}.self_attn.v_proj": (keys, 2 * width),
            f"{name}.self_attn.o_proj": (width, queries),
            f"{name}.post_attention_layernorm": (width,),
            f"{name}.mlp.gate_proj": (layer.inner, width),
            f"{name}.mlp.up_proj": (layer.inner, width),
            f"{name}.mlp.down_proj": (width, layer.inner),
            "norm": (width,),
            "lm_head": (self.vocab_size, width),
        }
        if layer.has_head_norms:
            shapes |= {f"{name}.self_attn.{part}_norm": (layer.head_size,) for part in "qk"}
        if self.norm_before_fc:
            shapes["input_norm"] = (states,)
        if self.fc_norm:
            shapes |= {f"fc_norm.{n}": (self.target_width,) for n in range(len(self.reads))}
        return {f"{name}.weight": shape for name, shape in shapes.items()}

    def require_fit(self, checkpoint: Checkpoint, target: str, width: int) -> None:
        embeds = self.width == width or EMBEDDING in checkpoint
        if self.target_width != width or not embeds:
            raise LeadoutError(
                f"{checkpoint.name} is a head for a model {self.target_width} wide, and {target} "
                f"is {width} wide; use its own target, or run `leadout train head`"
            )
        require_known_tensors(checkpoint, [*self.tensors(), "rope_freqs.weight"], "EAGLE-3")

    def token_ids(self, checkpoint: Checkpoint, size: int) -> Ids | None:
        return read_token_ids(checkpoint, self.vocab_size, self.layer.vocab_size, size)


class Eagle3Head(LayerHead):
    label = "EAGLE-3"

    def __init__(self, checkpoint: Checkpoint, target: HeadTarget) -> None:
        super().__init__(checkpoint, target)
        self._shape = shape = HeadShape.of(checkpoint, target.model.layers)
        shape.require_fit(checkpoint, target.name, target.model.width)
        self._ids = shape.token_ids(checkpoint, target.model.vocab_size)
        if self._ids is None:
            self.require_vocabulary(shape.vocab_size)
        self.layout = CacheLayout(shape.layer.layer_states)

    def load(self, weights: Weights) -> HeadDrafter:
        shape, model, name = self._shape, self.target.model, self._shape.layer_name
        plan, sizes = shape.layer, shape.tensors()
        plan.weights = weights
        if "rope_freqs.weight" in weights:  # how GGUF carries llama3's scaling
            divisors = weights.vector("rope_freqs.weight", len(plan.rotary.frequencies))
            pairs = zip(plan.rotary.frequencies, divisors, strict=True)
            plan.rotary = replace(plan.rotary, frequencies=[f / (d or 1) for f, d in pairs])
        self._fusion = self._record_fusion(weights)

        plan.graph = graph = Graph(self.device, self.layout)
        table = self.own_embedding(weights, plan.vocab_size, shape.width) or model.embedding
        hidden = graph.given(shape.width)
        normed = plan.normed(hidden, f"{name}.hidden_norm")
        both = graph.join(plan.normed(graph.embed(table), f"{name}.input_layernorm"), normed)
        modules = [f"{name}.self_attn.{part}_proj" for part in "qkv"]
        projections = [weights.linear(m, sizes[f"{m}.weight"][0], both.width) for m in modules]
        attended = plan.attend(graph.multiply(both, *projections), 0, name)
        attended = project(graph, attended, plan.projection(name, "o", 0))
        x = graph.add(normed if shape.norm_before_residual else hidden, attended)
        x = graph.add(x, plan.mlp(plan.normed(x, f"{name}.post_attention_layernorm"), 0, name))
        final = plan.normed(x, "norm")
        results = (
            final if wanted else x for wanted in (shape.scores_normed, shape.feeds_back_normed)
        )
        self.recorded = graph.finish(*map(graph.scored_rows, results))

        borrows = self._ids is None and "lm_head.weight" not in weights
        if borrows and shape.width == model.width:
            output = model.output_layer
        else:
            output = weights.linear("lm_head", shape.vocab_size, shape.width).matrix
        self.output = self.target.trimming.output_layer(self.device, output, self._ids)
        return HeadDrafter(self, shape.reads, model.tap(shape.reads), model.queue_device)

    def fuse(self, states: Floats) -> Floats:
        return run_rows(self._fusion, [0] * len(states), states)

    def queue_fusion(self, states: Rows) -> Rows:
        return queue_rows(self._fusion, states)

    def _record_fusion(self, weights: Weights) -> Pass:
        shape, plan, width = self._shape, self._shape.layer, self._shape.target_width
        plan.graph = graph = Graph(self.device)
        x = graph.given(len(shape.reads) * width)
        if shape.norm_before_fc:
            x = plan.normed(x, "input_norm")
        if shape.fc_norm:
            parts = [graph.columns(x, n * width, width) for n in range(len(shape.reads))]
            x = reduce(graph.join, (plan.normed(p, f"fc_norm.{n}") for n, p in enumerate(parts)))
        return graph.finish(project(graph, x, weights.linear("fc", shape.width, x.width)))


def _layers_read(config: Config, count: int) -> Sequence[int]:
    """vLLM's key lists the layers whose inputs the head reads. SGLang's key, in eagle_config, and
    DeepSpec's list the layers whose outputs it reads."""
    return (
        layers_read(config, LAYER_IDS, 0, count)
        or layers_read(config.section("eagle_config"), LAYER_IDS, 1, count)
        or layers_read(config, "target_layer_ids", 1, count)
        or usual_layers(count)
    )
