"""An EAGLE-3 head, trained on its own predictions several steps ahead (Li et al. 2025)."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from leadout.backends.native.heads.eagle3 import (
    ARCHITECTURE,
    LAYER,
    LAYER_IDS,
    HeadShape,
    usual_layers,
)
from leadout.backends.torch.eagle3 import HeadModule
from leadout.checkpoints.folder import CONFIG
from leadout.engine.inputs import Target
from leadout.loading.heads import tappable
from leadout.train.dataset import Dataset, Example
from leadout.train.run_folder import Tensors, write_json
from leadout.train.student import Predictions

STEPS = 3  # draft steps in training; all but the first read the head's own output
MAX_DRAFT_VOCAB = 32_000
COVERAGE = 0.995  # the share of the target's probability that the draft vocabulary must cover
SAMPLE = 32  # examples used to estimate the scale of the target's hidden states


class HeadStudent:
    learning_rate, weight_decay, max_epochs = 1e-3, 0.1, 12

    def __init__(self, target: Target, dataset: Dataset, device: torch.device) -> None:
        self._target, self._device = tappable(target), device
        size, width = target.model.vocab_size, self._target.width
        self._ids = _likeliest_tokens(dataset, size)
        self._draft_ids = torch.full((size,), -1).index_put(
            (self._ids,), torch.arange(len(self._ids))
        )
        heads, reads = max(width // 64, 2), usual_layers(self._target.layers)
        self._config = {
            "architectures": [ARCHITECTURE],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "hidden_size": width,
            "intermediate_size": 2 * width,
            "hidden_act": "silu",
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "head_dim": min(64, max(width // 4 * 2, 2)),
            "max_position_embeddings": target.model.context_length,
            "rope_theta": 100_000.0,
            "rms_norm_eps": 1e-6,
            "vocab_size": size,
            "draft_vocab_size": len(self._ids),
            "tie_word_embeddings": False,
            "torch_dtype": "bfloat16",
            LAYER_IDS: reads,
        }
        self._head = HeadModule(HeadShape(self._config, "the head", self._target.layers))
        self._initialize()
        self.module: torch.nn.Module = self._head.to(device)
        # The layers' states differ a hundredfold in size. They are normalized here, and the scale
        # is folded into the saved weights. A text's first token is left out, as its state is huge.
        states = torch.cat([dataset[n].hidden for n in dataset.for_training[:SAMPLE]]).float()
        typical = states[states.norm(dim=1) <= 4 * states.norm(dim=1).median()]
        self._scale = typical.square().mean(0).add(1e-8).rsqrt().to(device)

    def predict(self, batch: Sequence[Example], training: bool) -> list[Predictions]:
        """EAGLE-3's training-time test, on examples packed into one sequence.

        At each step a row predicts one token further. It attends to the first-step keys of its
        example's rows up to itself, and to the keys of its own earlier steps.
        """
        head = self._head

        def joined(parts: list[Tensor]) -> Tensor:
            return torch.cat(parts).to(self._device)

        tokens = torch.cat([example.tokens[1:] for example in batch]).tolist()
        embedded = torch.from_numpy(self._target.embeddings(tokens)).to(self._device)
        positions = joined([torch.arange(len(example.hidden)) for example in batch])
        # For the token that a row predicts: its index among those scored, and how many follow it.
        place = joined([torch.arange(len(e.hidden)) + 2 - e.first for e in batch])
        left = joined([torch.arange(len(example.hidden)).flip(0) - 1 for example in batch])
        top_ids = joined([self._draft_ids[example.top_ids] for example in batch])
        top_logprobs = joined([example.top_logprobs for example in batch])
        counts = [len(example.top_ids) for example in batch]
        offsets = joined(
            [torch.full((len(e.hidden),), sum(counts[:i])) for i, e in enumerate(batch)]
        )

        hidden = head.fuse(joined([example.hidden for example in batch]) * self._scale)
        both, residual = head.open(embedded, hidden)
        keys, values = (head.heads(part, both, positions) for part in "kv")
        rows = ((place >= 0) & (left >= 0)).nonzero()[:, 0]
        back = rows[:, None] - torch.arange(len(positions), device=self._device)
        sees = (back >= 0) & (back <= positions[rows, None])
        both, residual, predictions = both[rows], residual[rows], []
        for step in range(STEPS if training else 1):
            queries = head.heads("q", both, positions[rows] + step)
            logits, hidden = head.close(head.attend(queries, keys, values, sees), residual)
            scored = (offsets + place)[rows] + step
            predictions.append(Predictions(logits, top_ids[scored], top_logprobs[scored]))
            going = left[rows] > step
            if step + 1 == STEPS or not training or not going.any():
                break
            rows = rows[going]
            both, residual = head.open(embedded[rows + step + 1], hidden[going])
            own = [head.heads(part, both, positions[rows] + step + 1) for part in "kv"]
            keys, values = torch.cat([keys, own[0]], 2), torch.cat([values, own[1]], 2)
            sees = torch.cat([sees[going], rows[:, None] == rows], 1)
        return predictions

    def tensors(self) -> Tensors:
        weights = self._head.state_dict()
        weights["fc.weight"] = weights["fc.weight"] * self._scale
        vocabulary = {"d2t": self._ids - torch.arange(len(self._ids)), "t2d": self._draft_ids >= 0}
        return {name: tensor.bfloat16() for name, tensor in weights.items()} | vocabulary

    def write_config(self, out: Path, stamp: dict[str, Any]) -> None:
        write_json(out / CONFIG, self._config | stamp)

    @torch.no_grad()
    def _initialize(self) -> None:
        """Start from useful weights, because a small dataset cannot train them from noise."""
        generator, weights = torch.Generator().manual_seed(0), dict(self._head.named_parameters())
        for weight in weights.values():
            if weight.ndim == 2:
                weight.normal_(std=0.5 * weight.shape[1] ** -0.5, generator=generator)
        # The newest token reaches the output through attention alone. With keys that equal their
        # queries, a row attends to itself.
        queries, keys = (weights[f"{LAYER}.self_attn.{part}_proj.weight"] for part in "qk")
        half = len(queries) // 2
        keys[:half] = queries[:half].mul_(2)
        rows = torch.from_numpy(self._target.output_weights(self._ids.tolist()))
        rows = rows - rows.mean(0)
        weights["lm_head.weight"].copy_(rows / rows.norm(dim=1).mean().clamp(min=1e-8))


def _likeliest_tokens(dataset: Dataset, size: int) -> Tensor:
    mass = torch.zeros(size, dtype=torch.float64)
    for example in map(dataset.__getitem__, dataset.for_training):
        mass.index_add_(0, example.top_ids.flatten(), example.top_logprobs.flatten().exp().double())
    shares, ids = mass.sort(descending=True, stable=True)
    count = int((shares.cumsum(0) < COVERAGE * shares.sum()).sum()) + 1
    return ids[: min(count + -count % 32, MAX_DRAFT_VOCAB)].sort().values
