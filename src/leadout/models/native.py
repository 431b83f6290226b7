"""A checkpoint, running on the kernels."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import cast

from leadout.checkpoints import Checkpoint
from leadout.errors import LeadoutError
from leadout.kernels import PAGE_SLOTS, CacheShape, Cpu, Floats, Graph
from leadout.models.blocks import Architecture
from leadout.models.config import Config
from leadout.models.gemma3 import Gemma3, Gemma3Multimodal
from leadout.models.gpt2 import Gpt2
from leadout.models.llama import Llama
from leadout.models.mistral import Mistral
from leadout.models.paged_cache import PagedCache, Source
from leadout.models.protocol import Span
from leadout.models.qwen2 import Qwen2
from leadout.models.qwen3 import Qwen3
from leadout.models.t5 import T5
from leadout.models.weights import Weights

ARCHITECTURES: MappingProxyType[str, type[Architecture]] = MappingProxyType(
    {
        "llama": Llama,
        "mistral": Mistral,
        "qwen2": Qwen2,
        "qwen3": Qwen3,
        "gemma3": Gemma3Multimodal,
        "gemma3_text": Gemma3,
        "gpt2": Gpt2,
        "t5": T5,
    }
)
CACHE_FORMATS = MappingProxyType({"f16": 2, "f32": 4})


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    config = Config(checkpoint.config, checkpoint.name)
    return config.choice("model_type", "", ARCHITECTURES)(config)


class NativeModel:
    def __init__(
        self,
        checkpoint: Checkpoint,
        cpu: Cpu,
        *,
        weights: str | None = None,
        keep_quantized: bool = False,
        cache: str = "f16",
        context: int | None = None,
    ) -> None:
        plan = read_architecture(checkpoint)
        if context and plan.fixed_context and context > plan.context_length:
            raise LeadoutError(
                f"context is {context}, but {checkpoint.name} was made for "
                f"{plan.context_length} tokens; ask for no more than that"
            )
        self.cpu = cpu
        self.vocab_size = plan.vocab_size
        self.context_length = context or plan.context_length
        self._shape = CacheShape(
            plan.cache_layers, plan.cache_heads, plan.head_size, CACHE_FORMATS[cache]
        )
        loaded = Weights(checkpoint, cpu, weights, keep_quantized)
        decoder, encoder = Graph(cpu, self._shape), Graph(cpu, self._shape)
        self._decoder = decoder.finish(plan.record(loaded, decoder, encoder))
        self._encoder = encoder.finish(None) if plan.has_encoder else None
        loaded.finish()

        sizes = loaded.bytes_by_format
        self.weight_format = max(sizes, key=sizes.__getitem__)
        self.weight_bytes = sum(sizes.values())
        self.pass_bytes = self._decoder.weight_bytes
        self.cache_bytes_per_token = self._shape.page_bytes // PAGE_SLOTS

    def new_cache(self, source: Sequence[int] = ()) -> PagedCache:
        if self._encoder is None:
            return PagedCache(self.cpu, self._shape)
        encoded, length = PagedCache(self.cpu, self._shape), len(source)
        encoded.extend(range(-1, length - 1))
        self._encoder.run([(source, 0, encoded.pages, length, (), encoded.pages, length)])
        return PagedCache(self.cpu, self._shape, Source(encoded.pages, length))

    def forward(self, spans: Sequence[Span]) -> Floats:
        batch = []
        for span in spans:
            cache = cast(PagedCache, span.cache)
            cache.extend(span.parents)
            own = [*cache.pages], cache.trunk, [*cache.parents]
            batch.append((span.tokens, span.scored, *own, cache.source.pages, cache.source.length))
        return self._decoder.run(batch)
