"""A small model, fine-tuned on the target's distribution (Zhou et al. 2023)."""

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
from leadout.train.dataset import Example
from leadout.train.run_folder import Tensors, write_json
from leadout.train.student import Predictions

# Six float32 values: the weight, its gradient, Adam's two moments, and copies to compute and save.
BYTES_PER_WEIGHT = 24


def require_room(draft: FolderCheckpoint, device: torch.device) -> None:
    name, needed = f"training {draft.name}", BYTES_PER_WEIGHT * draft.parameter_count
    if device.type == "cuda":
        require_device_memory(name, needed, device)
    else:
        require_bytes(name, needed)


class DistilledDraft:
    learning_rate, weight_decay, max_epochs = 4e-5, 0.0, 3

    def __init__(self, draft: FolderCheckpoint, device: torch.device) -> None:
        self._draft, self._device = draft, device
        self.module: Any = open_module(draft, device, float32=True)  # with dropout off
        # The embeddings are frozen: they are costly to train, and a small dataset cannot improve
        # them.
        self.module.get_input_embeddings().requires_grad_(False)
        self.module.get_output_embeddings().requires_grad_(False)
        self._known = len(self.module.get_input_embeddings().weight)

    def predict(self, batch: Sequence[Example], training: bool) -> list[Predictions]:
        # Padding goes after the text, so causal attention ignores it.
        inputs = {"input_ids": self._padded([example.tokens[:-1] for example in batch])}
        if self.module.config.is_encoder_decoder:
            inputs = {
                "decoder_input_ids": inputs["input_ids"],
                "input_ids": self._padded([example.source for example in batch]),
                "attention_mask": self._padded([torch.ones_like(e.source) for e in batch]),
            }
        positions = torch.arange(1, max(len(example.tokens) for example in batch))
        scored = torch.stack([(positions >= e.first) & (positions < len(e.tokens)) for e in batch])
        with self.module.get_output_embeddings().register_forward_pre_hook(
            lambda _, given: given[0][scored.to(self._device)][None]  # skips unscored positions
        ):
            logits = self.module(**inputs, use_cache=False).logits[0]
        top_ids = torch.cat([example.top_ids for example in batch]).to(self._device)
        top_logprobs = torch.cat([example.top_logprobs for example in batch]).to(self._device)
        return [Predictions(logits, top_ids, top_logprobs)]

    def tensors(self) -> Tensors:
        """A tied weight goes in once, under its first name."""
        names: dict[int, str] = {}
        state = self.module.state_dict()
        for name, tensor in state.items():
            names.setdefault(tensor.data_ptr(), name)
        return {name: state[name] for name in names.values()}

    def write_config(self, out: Path, stamp: dict[str, Any]) -> None:
        for path in self._draft.other_files:
            with atomic_write(out / path.name) as file:
                file.write(path.read_bytes())
        dtypes = {key: "float32" for key in ("dtype", "torch_dtype") if key in self._draft.config}
        write_json(out / CONFIG, {**self._draft.config, **dtypes, **stamp})

    def _padded(self, rows: list[Tensor]) -> Tensor:
        """The target may pad its vocabulary further than the draft does."""
        tokens = pad_sequence(rows, batch_first=True).to(self._device)
        return tokens * (tokens < self._known)
