"""A small model, tuned to guess what the target writes (Zhou et al. 2023)."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from leadout.atomic import atomic_write
from leadout.backends.torch.opening import open_module, require_device_memory
from leadout.checkpoints.folder import CONFIG, FolderCheckpoint
from leadout.loading.memory import require_bytes
from leadout.train.examples import Example
from leadout.train.student import Guesses
from leadout.train.workshop import Tensors, write_json

BYTES_PER_WEIGHT = (
    24  # in float32: itself, its gradient, Adam's two, and copies to compute and save
)


def require_room(draft: FolderCheckpoint, device: torch.device) -> None:
    name, needed = f"training {draft.name}", BYTES_PER_WEIGHT * draft.parameter_count
    if device.type == "cuda":
        require_device_memory(name, needed, device)
    else:
        require_bytes(name, needed)


class DistilledDraft:
    learning_rate, weight_decay, most_epochs = 4e-5, 0.0, 3

    def __init__(self, draft: FolderCheckpoint, device: torch.device) -> None:
        self._draft, self._device = draft, device
        self.module: Any = open_module(draft, device, float32=True)  # with dropout off
        # The tables of tokens are a large part of the work, and little data cannot improve them.
        self.module.get_input_embeddings().requires_grad_(False)
        self.module.get_output_embeddings().requires_grad_(False)
        self._known = len(self.module.get_input_embeddings().weight)

    def guess(self, batch: Sequence[Example], training: bool) -> list[Guesses]:
        # Padding follows the text, where causal attention keeps it from mattering.
        inputs = {"input_ids": self._padded([example.tokens[:-1] for example in batch])}
        if self.module.config.is_encoder_decoder:
            inputs = {
                "decoder_input_ids": inputs["input_ids"],
                "input_ids": self._padded([example.source for example in batch]),
                "attention_mask": self._padded([torch.ones_like(e.source) for e in batch]),
            }
        places = torch.arange(1, max(len(example.tokens) for example in batch))
        scored = torch.stack([(places >= e.first) & (places < len(e.tokens)) for e in batch])
        with self.module.get_output_embeddings().register_forward_pre_hook(
            lambda _, given: given[0][scored.to(self._device)][None]  # spares the other logits
        ):
            logits = self.module(**inputs, use_cache=False).logits[0]
        top_ids = torch.cat([example.top_ids for example in batch]).to(self._device)
        top_logprobs = torch.cat([example.top_logprobs for example in batch]).to(self._device)
        return [Guesses(logits, top_ids, top_logprobs)]

    def tensors(self) -> Tensors:
        """A tied weight goes in once, under its first name."""
        names: dict[int, str] = {}
        state = self.module.state_dict()
        for name, tensor in state.items():
            names.setdefault(tensor.data_ptr(), name)
        return {name: state[name] for name in names.values()}

    def describe(self, out: Path, stamp: dict[str, Any]) -> None:
        for path in self._draft.other_files:
            with atomic_write(out / path.name) as file:
                file.write(path.read_bytes())
        dtypes = {key: "float32" for key in ("dtype", "torch_dtype") if key in self._draft.config}
        write_json(out / CONFIG, {**self._draft.config, **dtypes, **stamp})

    def _padded(self, rows: list[Tensor]) -> Tensor:
        """The target may pad its vocabulary further than the draft does."""
        tokens = pad_sequence(rows, batch_first=True).to(self._device)
        return tokens * (tokens < self._known)
