"""A tiny Qwen3.5, trained with its multi-token prediction head on Python's own help texts."""

from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy

from benchmarks.peers.report import progress
from leadout.text import Tokenizer
from tests.support.head_references import mtp_layer, mtp_outputs, mtp_tensors
from tests.support.tiny_recent_models import wrap_as_multimodal, write_qwen3_5

SIZES = {"hidden_size": 96, "intermediate_size": 256, "linear_num_value_heads": 4}
SIZES |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
BATCH, LENGTH, LEARNING_RATE = 12, 64, 5e-3
HELD_OUT = 0.05  # the text's end


def texts(folder: Path) -> tuple[list[int], list[int]]:
    """The tokens to train on, and those held out."""
    words = " ".join(dict.fromkeys(topics.values())).split()
    tokens = Tokenizer.from_folder(folder).encode(" ".join(words), special_tokens=False)
    cut = int(len(tokens) * (1 - HELD_OUT))
    return tokens[:cut], tokens[cut:]


def write_trained(folder: Path, steps: int) -> None:
    """With transformers' own model and MTP layer, in the layout of the published checkpoints."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(write_qwen3_5(folder, **SIZES))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    head, text = mtp_layer(model), torch.tensor(texts(folder)[0])
    parameters = [*model.parameters(), *head.parameters()]
    optimizer = torch.optim.AdamW(parameters, LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, steps, pct_start=0.1)
    for step in range(steps):
        tokens = text[torch.randint(len(text) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH)]
        states = model.model(tokens[:, :-1], use_cache=False).last_hidden_state
        drafted = mtp_outputs(model, head, tokens[:, 1:-1], states[:, :-1])
        own, its = (
            cross_entropy(model.lm_head(rows).flatten(0, 1), tokens[:, ahead:].flatten())
            for ahead, rows in enumerate((states, drafted), 1)
        )
        optimizer.zero_grad()
        (own + its).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
        schedule.step()
        if step % 50 == 0 or step == steps - 1:
            progress(f"step {step}: loss {own.item():.2f}, the head's {its.item():.2f}")
    save_file(model.state_dict() | mtp_tensors(head), folder / "model.safetensors")
    wrap_as_multimodal(folder)
