"""A transformers model, behind the Model protocol."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, cast

import numpy as np
import torch

from leadout.backends.torch.passes import Caller
from leadout.backends.torch.replay_cache import ReplayCache
from leadout.backends.torch.slot_cache import SlotCache, score_packed
from leadout.backends.torch.traits import Traits, read_traits
from leadout.errors import LeadoutError
from leadout.kernels import Floats
from leadout.model import BackendModel, Span

FORMATS = MappingProxyType(
    {torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
)
CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
UNSTATED_CONTEXT = 4096
# Sequences in one pass attend over each other's masked slots, which is wasted work. Up to this many
# rows times slots, it still costs less than a second pass over the weights.
PACKED_CELLS = 1 << 18


class TorchModel(BackendModel):
    backend = "torch"

    def __init__(
        self, module: Any, context: int | None = None, traits: Traits | None = None
    ) -> None:
        self.module, self.name = module, type(module).__name__
        if module.main_input_name != "input_ids" or not module.can_generate():
            raise LeadoutError(
                f"{self.name} does not write text from text; load the model with "
                "AutoModelForCausalLM or AutoModelForSeq2SeqLM"
            )
        self.caller = Caller(module)
        self.device, self.has_encoder = str(module.device), self.caller.has_encoder
        self.context_length = _context(module.config.get_text_config(decoder=True), context)
        with memory_errors(self.device):
            self.traits = traits or read_traits(module)
        self.vocab_size = self.traits.vocab_size
        self.trees, self.rolls_back = self.traits.trees, self.traits.rolls_back
        self.cache_bytes_per_token = self.traits.cache_bytes_per_token
        self.weight_format = FORMATS.get(module.dtype, str(module.dtype))
        self.weight_bytes = sum(tensor.nbytes for tensor in module.parameters())
        self.pass_bytes = _pass_bytes(module)
        # The encoder's outputs, by source, where a caller has them already.
        self.encoded: Mapping[tuple[int, ...], Any] = {}
        text = module.config.get_text_config(decoder=True)
        takes_head = self.rolls_back and not self.has_encoder
        self.layers: int = getattr(text, "num_hidden_layers", 0) if takes_head else 0
        self.width: int = getattr(text, "hidden_size", 0)
        self.tapped = self.caller.tapped

    def free_memory(self) -> int:
        if (device := torch.device(self.device)).type != "cuda":
            return super().free_memory()  # Apple's GPUs share the host's memory
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused

    def new_cache(self, source: Sequence[int] = ()) -> SlotCache | ReplayCache:
        with torch.inference_mode(), memory_errors(self.device):
            encoded = self.encoded.get(tuple(source)) or self.caller.encode(source)
        if self.rolls_back:
            return SlotCache(encoded)
        return ReplayCache(self.caller, encoded, self.traits.keeps_state)

    def forward(self, spans: Sequence[Span]) -> Floats:
        if not self.trees and not all(map(_is_chain, spans)):
            raise LeadoutError(
                f"{self.name} cannot score branches on the torch backend; leave out num_beams"
            )
        with torch.inference_mode(), memory_errors(self.device):
            if self.rolls_back:
                windows = self.traits.windows
                parts = [score_packed(self.caller, windows, pack) for pack in self._packs(spans)]
            else:
                parts = [
                    row
                    for span in spans
                    for row in cast(ReplayCache, span.cache).score(span.tokens, span.scored)
                ]
            if not parts:
                return np.empty((0, self.vocab_size), np.float32)
            logits = parts[0] if len(parts) == 1 else torch.cat(parts)
            return logits.cpu().float().contiguous().numpy()

    def tap(self, layers: Sequence[int]) -> list[int]:
        if {self.embeddings([0]).size, self.output_weights([0]).size} != {self.width}:
            raise LeadoutError(
                f"{self.name} cannot take a head, as its embeddings are not as wide as its layers; "
                "use a smaller model as the draft"
            )
        new = sorted({*layers} - {*self.tapped})
        self.tapped += new
        self.cache_bytes_per_token += 4 * self.width * len(new)
        return [*map(self.tapped.index, layers)]

    @torch.inference_mode()
    def embeddings(self, tokens: Sequence[int]) -> Floats:
        rows = self.module.get_input_embeddings()(self.caller.row(tokens))[0]
        return cast(Floats, rows.float().cpu().numpy())

    @torch.inference_mode()
    def output_weights(self, tokens: Sequence[int]) -> Floats:
        rows = self.module.get_output_embeddings().weight[list(tokens)]
        return cast(Floats, rows.float().cpu().numpy())

    def _packs(self, spans: Sequence[Span]) -> Iterator[list[Span]]:
        pack: list[Span] = []
        rows = slots = 0
        for span in spans:
            if not (count := len(span.tokens)):
                continue
            length = len(cast(SlotCache, span.cache)) + count
            if pack and (not self.trees or (rows + count) * (slots + length) > PACKED_CELLS):
                yield pack
                pack, rows, slots = [], 0, 0
            pack.append(span)
            rows, slots = rows + count, slots + length
        if pack:
            yield pack


@contextmanager
def memory_errors(device: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise LeadoutError(
            f"{device} is out of memory; use fewer tokens at once, or a smaller model"
        ) from None


def steady_context(config: Any) -> int | None:
    """The longest context with fixed RoPE frequencies, or None if they never change. Past it they
    depend on the length of each pass, so drafts would change the logits."""
    rope = getattr(config, "rope_parameters", None) or {}
    for values in (rope, *(value for value in rope.values() if isinstance(value, Mapping))):
        if values.get("rope_type") == "longrope":
            return int(values["original_max_position_embeddings"])
        if values.get("rope_type") == "dynamic":
            return int(config.max_position_embeddings)
    return None


def _context(config: Any, asked: int | None) -> int:
    stated = next((n for key in CONTEXT_KEYS if (n := getattr(config, key, None)) and n > 0), None)
    most = steady_context(config) or (None if getattr(config, "rope_parameters", None) else stated)
    if asked and most and asked > most:
        raise LeadoutError(
            f"context is {asked}, but this model takes {most} tokens on the torch backend; "
            "ask for no more than that"
        )
    return asked or most or stated or UNSTATED_CONTEXT


def _is_chain(span: Span) -> bool:
    last = len(cast(SlotCache, span.cache)) - 1
    return list(span.parents) == list(range(last, last + len(span.tokens)))


def _pass_bytes(module: Any) -> int:
    """The weight bytes that a pass reads, not counting embedding tables."""
    parts = [module]
    if module.config.is_encoder_decoder:
        parts = [module.get_decoder(), module.get_output_embeddings()]
    sizes = {
        id(tensor): tensor.nbytes
        for part in filter(None, parts)
        for layer in part.modules()
        if not isinstance(layer, torch.nn.Embedding)
        for tensor in layer.parameters(recurse=False)
    }
    return sum(sizes.values())
