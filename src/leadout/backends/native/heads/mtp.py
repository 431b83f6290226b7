"""Qwen3.5's multi-token prediction head: one more layer of the model's own kind, between the
model's own embeddings and output layer. It is applied again for each further draft."""

from leadout.backends.native.architectures.qwen3_5 import Qwen35
from leadout.backends.native.blocks import project
from leadout.backends.native.heads.base import HeadTarget, LayerHead
from leadout.backends.native.model import read_architecture
from leadout.backends.native.weights import Weights
from leadout.checkpoints import Checkpoint
from leadout.kernels import Attention, CacheLayout, Floats, Graph, Rows
from leadout.speculation.drafters.head import HeadDrafter


class MtpHead(LayerHead):
    label, is_models_own = "MTP", True

    def __init__(self, checkpoint: Checkpoint, target: HeadTarget) -> None:
        super().__init__(checkpoint, target)
        plan = read_architecture(checkpoint)
        assert isinstance(plan, Qwen35)
        if not isinstance(target.model.plan, Qwen35):
            self.refuse("the model is not a Qwen3.5")
        self.require_same("width", plan.width, target.model.width)
        self.require_vocabulary(plan.vocab_size)
        plan.layer_states = [Attention(plan.kv_heads, plan.head_size)]
        self._plan, self.layout = plan, CacheLayout(plan.layer_states)

    def load(self, weights: Weights) -> HeadDrafter:
        plan, model, graph = self._plan, self.target.model, Graph(self.device, self.layout)
        plan.weights, plan.graph = weights, graph
        hidden = graph.given(plan.width)
        both = graph.join(
            plan.normed(graph.embed(model.embedding), "mtp.pre_fc_norm_embedding"),
            plan.normed(hidden, "mtp.pre_fc_norm_hidden"),
        )
        x = project(graph, both, weights.linear("mtp.fc", plan.width, 2 * plan.width))
        final = graph.scored_rows(plan.normed(plan.layer(x, 0, "mtp.layers.0"), "mtp.norm"))
        self.recorded = graph.finish(final, final)
        self.output = self.target.trimming.output_layer(self.device, model.output_layer)
        return HeadDrafter(self, [model.layers], model.tap([model.layers]), model.queue_device)

    def fuse(self, states: Floats) -> Floats:
        return states

    def queue_fusion(self, states: Rows) -> Rows:
        return states
