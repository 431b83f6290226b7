"""Calls a transformers model with the arguments that its `forward` accepts."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from leadout.kernels import Floats

# What the cache is called depends on the architecture and on the version of transformers.
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems")


class Caller:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.device, self.dtype = module.device, module.dtype
        self.has_encoder = bool(module.config.is_encoder_decoder)
        takes = inspect.signature(module.forward).parameters
        self.cache_name = next((name for name in CACHE_NAMES if name in takes), None)
        self.takes_positions = "position_ids" in takes and not self.has_encoder
        self._picks_rows = "logits_to_keep" in takes
        self.tapped: list[int] = []
        self.states: Floats | None = None  # of the last call: [row, tapped layer, width]

    def row(self, values: Sequence[int]) -> torch.Tensor:
        return torch.tensor([list(values)], dtype=torch.long, device=self.device)

    def encode(self, source: Sequence[int]) -> Any:
        """What the decoder attends to; None without an encoder."""
        if not self.has_encoder:
            return None
        return self.module.get_encoder()(input_ids=self.row(source), return_dict=True)

    def __call__(
        self, tokens: Sequence[int], rows: Sequence[int], encoded: Any, cache: Any, **inputs: Any
    ) -> tuple[torch.Tensor, Any]:
        """Logits [rows, vocabulary] at these indices of `tokens`, and the cache after them."""
        if self.has_encoder:
            inputs |= {"decoder_input_ids": self.row(tokens), "encoder_outputs": encoded}
        else:
            inputs["input_ids"] = self.row(tokens)
        if cache is not None and self.cache_name:
            inputs[self.cache_name] = cache
        if self._picks_rows:
            inputs["logits_to_keep"] = len(tokens) - min(rows, default=len(tokens) - 1)
        if self.tapped:
            inputs["output_hidden_states"] = True
        output = self.module(**inputs, use_cache=True, return_dict=True)
        if self.tapped:
            states = [output.hidden_states[layer][0].to(self.device) for layer in self.tapped]
            self.states = torch.stack(states, 1).float().cpu().numpy()
        logits = output.logits[0, [row - len(tokens) for row in rows]]
        return logits, output.get(self.cache_name)
