"""Gemma 4's assistant: a few narrow layers that have only queries. Each attends to the keys and
values of the target's last layer of its type. The output layer scores clusters of tokens first."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from leadout.backends.native.architectures.gemma4 import Gemma4
from leadout.backends.native.blocks import project
from leadout.backends.native.config import Config
from leadout.backends.native.heads.base import HeadTarget, NativeHead, head_config
from leadout.backends.native.shortlist import WholeOutput
from leadout.backends.native.weights import PANEL_ROWS, Weights
from leadout.cache.paged import PagedCache
from leadout.checkpoints import Checkpoint
from leadout.checkpoints.files import damaged
from leadout.checkpoints.spellings import published_config
from leadout.kernels import Device, Floats, Graph, LayerState, ResidentRows, Sees, Value
from leadout.logits import DeviceRow, SparseLogits
from leadout.speculation.drafters.assistant import AssistantDrafter, Level
from leadout.speculation.drafters.guesses import queue_of
from leadout.speculation.drafters.head import all_rows
from leadout.speculation.drafters.protocol import Query


class _Layers(Gemma4):
    # For each layer, the target's layer whose keys and values it attends to.
    sources: Sequence[int]

    def attention(self, x: Value, layer: int, name: str) -> Value:
        graph, source = self.graph, self.sources[layer]
        size = graph.head_size(source)
        queries = project(graph, x, self.projection(name, "q", source))
        queries = graph.normalize_heads(queries, self.norm(f"{name}.self_attn.q_norm", size))
        queries = graph.rotate(queries, size, self.rotary_of(layer).frequencies)
        attended = graph.attend(queries, source, self.scale, Sees.SOURCE)
        return project(graph, attended, self.projection(name, "o", source))

    def mlp(self, x: Value, layer: int, name: str) -> Value:
        return super(Gemma4, self).mlp(x, layer, name)

    def _read_layer_states(self, config: Config) -> Sequence[LayerState]:
        return ()


class Gemma4Assistant(NativeHead):
    label, is_models_own = "assistant", True

    def __init__(self, checkpoint: Checkpoint, target: HeadTarget) -> None:
        super().__init__(checkpoint, target)
        self._config = config = head_config(checkpoint.config, checkpoint.name)
        config.section("text_config")  # raises unless it is a JSON object
        values = published_config({**config.get("text_config", {}), "model_type": "gemma4_text"})
        text = head_config({"hidden_size_per_layer_input": 0, **values}, checkpoint.name)
        text.only(hidden_size_per_layer_input=0, enable_moe_block=False, use_double_wide_mlp=False)
        self._plan = plan = _Layers(text)
        model = target.model
        if not isinstance(theirs := model.plan, Gemma4):
            self.refuse("the model is not a Gemma 4")
        self.require_same("target's width", config.size("backbone_hidden_size", 1536), model.width)
        self.require_vocabulary(plan.vocab_size)
        last = {bool(theirs.windows.of(layer)): layer for layer in range(theirs.layers)}
        plan.sources = [last.get(bool(plan.windows.of(n)), 0) for n in range(plan.layers)]
        for layer, source in enumerate(plan.sources):
            kind, slides = model.layout.attention(source)[0], plan.windows.of(layer)
            size = plan.head_size if slides else plan.full_head_size
            self.require_same("head size", size, kind.head_size)
            if plan.heads % kind.heads or bool(slides) != bool(kind.window):
                self.refuse(f"its layer {layer} cannot read the model's keys and values")

    def load(self, weights: Weights) -> AssistantDrafter:
        plan, model = self._plan, self.target.model
        plan.weights = weights
        plan.graph = graph = Graph(self.device, model.layout)
        hidden = graph.given(model.width)
        both = graph.join(graph.scale(graph.embed(model.embedding), math.sqrt(model.width)), hidden)
        x = project(graph, both, weights.linear("pre_projection", plan.width, both.width))
        for layer in range(plan.layers):
            x = plan.layer(x, layer, f"model.layers.{layer}")
        final = plan.normed(x, "model.norm")
        back = project(graph, final, weights.linear("post_projection", model.width, plan.width))
        self._recorded = graph.finish(final, back)

        name = "lm_head" if "lm_head.weight" in weights else "model.embed_tokens"
        if self._config.flag("use_ordered_embeddings", False):
            self.output = _Clusters(
                self.device, self._config, weights, name, plan, model.vocab_size
            )
        else:
            table = weights.table(name, plan.vocab_size, plan.width)
            self.output = self.target.trimming.output_layer(self.device, table)
        (column,) = model.tap([model.layers], scored_only=True)
        return AssistantDrafter(
            self, model.layers, column, model.queue_device if self.output.queue else None
        )

    def forward(
        self, levels: Sequence[Level]
    ) -> tuple[Sequence[SparseLogits | DeviceRow], Floats | ResidentRows]:
        spans = [cast(PagedCache, each.cache).lend(each.tokens, each.length) for each in levels]
        hidden = all_rows([level.hidden for level in levels])
        queries = [level.query for level in levels for _ in level.tokens]
        if queue := queue_of(queries[0]):
            assert self._recorded.run_resident
            assert self.output.queue
            states, back = self._recorded.run_resident(spans, hidden, pending=queue.pending)
            return self.output.queue(states, queries), back
        finals, outputs = self._recorded.run(spans, np.asarray(hidden))
        return self.output.score(finals, queries), outputs


class _Clusters:
    """Scores the tokens of the likeliest few clusters. Each cluster is packed as whole panels."""

    nbytes, queue = 0, None

    def __init__(
        self, device: Device, config: Config, weights: Weights, name: str, plan: Gemma4, size: int
    ) -> None:
        count = config.size("num_centroids", 2048)
        if plan.vocab_size % count:
            config.invalid("num_centroids", "a divisor of vocab_size")
        self._chosen = config.size("centroid_intermediate_top_k", 32, most=count)
        table = weights.tensor(f"{name}.weight", plan.vocab_size, plan.width)
        order = weights.checkpoint.integers("masked_embedding.token_ordering", plan.vocab_size)
        if order.min() < 0 or order.max() >= min(plan.vocab_size, size):
            raise damaged(table.file, "token_ordering names tokens that the model does not have")
        self._cpu, self._size, self._ids = device.cpu, size, order.reshape(count, -1)
        padded = np.pad(self._ids, ((0, 0), (0, -self._ids.shape[1] % PANEL_ROWS)))
        self._matrix = weights.pack_on_host(table, padded.ravel(), is_table=True)
        self._panels = np.arange(padded.size // PANEL_ROWS).reshape(count, -1)
        centroids = weights.table("masked_embedding.centroids", count, plan.width)
        self._centroids = WholeOutput(device, centroids, np.arange(count), count)

    def score(self, states: Floats, queries: Sequence[Query]) -> list[SparseLogits]:
        rows = []
        for state, clusters in zip(states, self._centroids.score(states, ()), strict=True):
            chosen = np.argpartition(-clusters.values, self._chosen - 1)[: self._chosen]
            panels, ids = self._panels[chosen].ravel().tolist(), self._ids[chosen]
            values = self._cpu.multiply_panels(self._matrix, state, panels).reshape(len(ids), -1)
            rows.append(SparseLogits(ids.ravel(), values[:, : ids.shape[1]].ravel(), self._size))
        return rows
