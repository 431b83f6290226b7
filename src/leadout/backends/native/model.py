"""A checkpoint, running on the kernels."""

from collections.abc import Collection, Sequence
from types import MappingProxyType

import numpy as np

from leadout.backends.native.architectures import ARCHITECTURES
from leadout.backends.native.blocks import Architecture
from leadout.backends.native.config import Config
from leadout.backends.native.resident_logits import ResidentLogits
from leadout.backends.native.self_check import Samples, check
from leadout.backends.native.weights import Weights
from leadout.cache.hidden_states import ResidentStates, keep_states
from leadout.cache.paged import PagedCache, cache_bytes, queue_spans, run_rows, run_spans
from leadout.cache.stored_prefixes import Origin
from leadout.checkpoints import Checkpoint
from leadout.errors import LeadoutError
from leadout.kernels import CacheLayout, Device, DeviceMatrix, Floats, Graph, Pass, PendingTokens
from leadout.logits import Logits
from leadout.model import BackendModel, ForwardOnDevice, Span

CACHE_FORMATS = MappingProxyType({"q8": 1, "f16": 2, "f32": 4})
GPU_PREFILL_ROWS = 512  # enough to give every processor of a large GPU whole tiles


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    config = Config(checkpoint.text_config, checkpoint.name)
    config.section("text_config")  # raises if the key holds something other than a JSON object
    return config.choice("model_type", "", ARCHITECTURES)(config)


class NativeModel(BackendModel):
    backend, native = "native", True

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: Device,
        *,
        weights: str | None = None,
        keep_quantized: bool = False,
        cache: str = "f16",
        context: int | None = None,
        self_check: bool = False,
        on_host: Collection[int] = (),
    ) -> None:
        """With `self_check`, it raises GpuError unless the device gives the CPU's bits.
        See Weights for `on_host`."""
        plan = read_architecture(checkpoint)
        if context and plan.fixed_context and context > plan.context_length:
            raise LeadoutError(
                f"context is {context}, but {checkpoint.name} was made for "
                f"{plan.context_length} tokens; ask for no more than that"
            )
        self.kernels, self.device, self.plan = device, device.name, plan
        self.vocab_size = plan.vocab_size
        self.context_length = context or plan.context_length
        self.layout = CacheLayout(plan.layer_states, CACHE_FORMATS[cache])
        loaded = Weights(checkpoint, device, weights, keep_quantized, on_host)
        self.is_split = bool(on_host)
        samples = loaded.samples = Samples() if self_check else None
        self._graph, encoder = Graph(device, self.layout), Graph(device, self.layout)
        self._recorded = plan.record(loaded, self._graph, encoder)
        self._decoder = self._graph.finish(self._recorded.logits)
        self._encoder = encoder.finish() if plan.has_encoder else None
        loaded.finish()
        for recorded in (self._decoder, self._encoder):
            if samples and recorded:
                check(recorded, samples)
        if self._decoder.run_resident:
            self.prefill_rows = GPU_PREFILL_ROWS
            self.queue_device = None if on_host else device
        self._files = checkpoint.weight_files
        self._formats = checkpoint.text_config, weights, keep_quantized, cache

        self.weight_format, self.weight_bytes = loaded.main_format, loaded.nbytes
        self.pass_bytes = self._decoder.computation.weight_bytes
        self.cache_bytes_per_token = cache_bytes(self.layout, 1) - cache_bytes(self.layout, 0)
        self.embedding, self.output_layer = self._recorded.embedding, self._recorded.output_layer
        self.layers, self.width = (
            max(len(self._recorded.hidden_states) - 1, 0),
            self.embedding.inputs,
        )
        self.tapped: list[int] = []
        self._resident_states = ResidentStates()
        self._tapped_in_full: set[int] = set()  # the others are kept for scored rows only

    def new_cache(self, source: Sequence[int] = ()) -> PagedCache:
        cache = PagedCache(self.kernels, self.layout)
        if self._encoder is not None:
            encoded = PagedCache(self.kernels, self.layout)
            encoded.source = encoded  # the encoder's tokens all attend to each other
            run_spans(self._encoder, [Span(encoded, source, range(-1, len(source) - 1), 0)])
            encoded.source, cache.source = None, encoded
        return cache

    def cache_bytes(self, tokens: int) -> int:
        return cache_bytes(self.layout, tokens) + 4 * self.width * len(self.tapped) * tokens

    def free_memory(self) -> int:
        return self.kernels.free_memory()

    def origin(self) -> Origin:
        return Origin(
            self._files, ascii((self._formats, self.tapped, sorted(self._tapped_in_full)))
        )

    def forward(self, spans: Sequence[Span]) -> Floats:
        logits, *states = run_spans(self._decoder, spans)
        if states:
            _keep_states(spans, states)
        return logits

    @property
    def forward_on_device(self) -> ForwardOnDevice | None:  # type: ignore[override]
        return self._forward_on_device if self._decoder.run_resident else None

    def _forward_on_device(
        self, spans: Sequence[Span], pending: PendingTokens | None = None
    ) -> Logits:
        logits, *states = queue_spans(self._decoder, spans, pending=pending)
        self._resident_states.offload()
        if any(span.scored < len(span.tokens) for span in spans):
            if states:
                _keep_states(spans, [each.fetch() for each in states])
        elif states:  # only the accepted drafts' states are worth a copy to the host
            self._resident_states.keep(spans, states)
        if not len(logits):
            logits.fetch()  # nothing else would wait, and the caller times the pass
        return ResidentLogits(logits, pending)

    def headless(self) -> Pass | None:
        """A pass that stops at the scored rows' final states, if the logits are just the output
        layer times those."""
        if not self._recorded.plain_logits:
            return None
        return self._graph.finish(self._graph.scored_rows(self._recorded.hidden_states[-1]))

    def tap(self, layers: Sequence[int], scored_only: bool = False) -> list[int]:
        """With `scored_only`, a prefill still skips the layers that feed no state."""
        new = sorted({*layers} - {*self.tapped})
        self.tapped += new
        self.cache_bytes_per_token += 4 * self.width * len(new)
        self._tapped_in_full.update(() if scored_only else layers)
        states, scored = self._recorded.hidden_states, self._graph.scored_rows
        inputs = [
            states[n] if n in self._tapped_in_full else scored(states[n]) for n in self.tapped
        ]
        self._decoder = self._graph.finish(self._recorded.logits, *inputs)
        return [*map(self.tapped.index, layers)]

    def embeddings(self, tokens: Sequence[int]) -> Floats:
        return self._rows(self.embedding, tokens)

    def output_weights(self, tokens: Sequence[int]) -> Floats:
        return self._rows(self.output_layer, tokens)

    def _rows(self, table: DeviceMatrix, tokens: Sequence[int]) -> Floats:
        graph = Graph(self.kernels)
        return run_rows(graph.finish(graph.embed(table)), tokens)


def _keep_states(spans: Sequence[Span], states: Sequence[Floats]) -> None:
    keep_states(spans, np.stack([_for_all_rows(spans, each) for each in states], 1))


def _for_all_rows(spans: Sequence[Span], states: Floats) -> Floats:
    """`states` are of all rows, or of the scored ones. Then the others get zeros."""
    if len(states) == sum(len(span.tokens) for span in spans):
        return states
    is_scored = [row >= len(s.tokens) - s.scored for s in spans for row in range(len(s.tokens))]
    rows = np.zeros((len(is_scored), states.shape[1]), np.float32)
    rows[is_scored] = states
    return rows
