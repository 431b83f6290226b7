"""The trainer's interface to a draft, and the loss and acceptance rate of its predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from leadout.train.dataset import Example
from leadout.train.run_folder import Tensors

# The loss uses at least this temperature. Below it, only the top token would give a gradient.
MIN_TEMPERATURE = 0.7


@dataclass(frozen=True)
class Predictions:
    logits: Tensor  # [position, the draft's vocabulary]
    top_ids: Tensor  # [position, rank]: the target's top tokens as draft ids, -1 if it has none
    top_logprobs: Tensor

    def loss(self, temperature: float) -> Tensor:
        """Cross-entropy, for each position."""
        target_probs, draft_logprobs = self._compared(max(temperature, MIN_TEMPERATURE))
        return -(target_probs * draft_logprobs).sum(-1)

    def overlap(self, temperature: float) -> Tensor:
        """The acceptance rate α = Σ min(p, q), for each position."""
        if temperature == 0:
            return (self.logits.argmax(-1) == self.top_ids[:, 0]).float()
        target_probs, draft_logprobs = self._compared(max(temperature, 1e-3))
        return torch.minimum(target_probs, draft_logprobs.exp()).sum(-1)

    def _compared(self, temperature: float) -> tuple[Tensor, Tensor]:
        known = (self.top_ids >= 0) & (self.top_ids < self.logits.shape[1])
        logprobs = (self.logits.float() / temperature).log_softmax(-1)
        probs = (self.top_logprobs / temperature).softmax(-1)
        return probs * known, logprobs.gather(1, self.top_ids * known)


class Student(Protocol):
    module: torch.nn.Module
    learning_rate: float
    weight_decay: float
    max_epochs: int

    def predict(self, batch: Sequence[Example], training: bool) -> list[Predictions]:
        """One entry per draft step. Evaluation needs the first; training may use later ones."""

    def tensors(self) -> Tensors:
        """The weights, as a checkpoint holds them."""

    def write_config(self, out: Path, stamp: dict[str, Any]) -> None:
        """Write the checkpoint's other files, the config last."""
