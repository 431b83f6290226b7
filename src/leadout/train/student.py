"""What the training asks of a draft, and how its guesses are judged."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from leadout.train.examples import Example
from leadout.train.workshop import Tensors

# Both sides are compared at no less than this. Colder, only the top token would teach anything.
LEAST_TEMPERATURE = 0.7


@dataclass(frozen=True)
class Guesses:
    logits: Tensor  # [place, the draft's vocabulary]
    top_ids: Tensor  # [place, rank]: the target's likeliest, in that vocabulary or else -1
    top_logprobs: Tensor

    def loss(self, temperature: float) -> Tensor:
        """Cross-entropy, for each place."""
        target_probs, draft_logprobs = self._compared(max(temperature, LEAST_TEMPERATURE))
        return -(target_probs * draft_logprobs).sum(-1)

    def overlap(self, temperature: float) -> Tensor:
        """Σ min(p, q), for each place."""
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
    most_epochs: int

    def guess(self, batch: Sequence[Example], training: bool) -> list[Guesses]:
        """The first guess at every scored place, and in training perhaps later ones."""

    def tensors(self) -> Tensors:
        """The weights, as a checkpoint holds them."""

    def describe(self, out: Path, stamp: dict[str, Any]) -> None:
        """Write the checkpoint's other files, the config last."""
