"""The cache for a model whose state cannot roll back. It is fed as `generate` would feed it."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache

from leadout.backends.torch.passes import Caller

# Prefilling a prompt in one pass is about this many times faster than token by token.
PREFILL_GAIN = 16


class ReplayCache:
    """Some architectures can add only one token at a time to an existing state. So the prompt is
    prefilled in one pass when logits are first wanted, and later tokens go one by one."""

    def __init__(self, call: Caller, encoded: Any, keeps_state: bool) -> None:
        self._call, self._encoded, self._keeps_state = call, encoded, keeps_state
        self._tokens: list[int] = []
        self._state: Any = None
        self._read = 0  # how many of the tokens are in the state

    def __len__(self) -> int:
        return len(self._tokens)

    def keep(self, length: int, slots: Sequence[int] = ()) -> None:
        del self._tokens[length + len(slots) :]
        if self._read > len(self._tokens):
            self._read = 0

    def score(self, tokens: Sequence[int], scored: int) -> list[torch.Tensor]:
        """Add a chain, and return a [1, vocabulary] for each of its last `scored` tokens."""
        self._tokens += tokens
        return [self._read_to(end + 1) for end in range(len(self) - scored, len(self))]

    def _read_to(self, end: int) -> torch.Tensor:
        if not self._keeps_state or end - self._read > 1 + end // PREFILL_GAIN:
            self._read = 0
        if self._read == 0:
            self._state = self._new_state()
            return self._pass(end)
        return [self._pass(stop + 1) for stop in range(self._read, end)][-1]

    def _pass(self, end: int) -> torch.Tensor:
        call, tokens = self._call, self._tokens[self._read : end]
        inputs = {"position_ids": call.row(range(self._read, end))} if call.takes_positions else {}
        logits, state = call(tokens, [len(tokens) - 1], self._encoded, self._state, **inputs)
        self._state, self._read = self._state if state is None else state, end
        return logits

    def _new_state(self) -> Any:
        module = self._call.module
        if not module._supports_default_dynamic_cache():
            return None
        state = DynamicCache(config=module.config)
        return EncoderDecoderCache(state, DynamicCache()) if self._call.has_encoder else state
