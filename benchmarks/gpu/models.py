"""Random weights in the shapes of published models, written without a network."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from benchmarks.peers.conversion import kept
from benchmarks.random_models import CONFIGS, write_random_model
from leadout.backends.native.heads.eagle3 import ARCHITECTURE, HeadShape
from tests.support.gguf_files import write_random_gguf
from tests.support.tiny_tokenizer import write_tokenizer

LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_theta": 5e5,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 32768,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
QWEN = {key: value for key, value in CONFIGS["Qwen3.5-4B"].items() if key != "intermediate_size"}
QWEN |= {
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": False,
}
# By the name that the report gives: a config and a format. Those with few layers are for checks
# that would take too long on a whole model.
MODELS = {
    "8B": (LLAMA, "Q4_K_M"),
    "8B-bf16": (LLAMA, "BF16"),
    "8B-2-layers": (LLAMA | {"num_hidden_layers": 2}, "Q4_K_M"),
    "35B-A3B": (QWEN, "Q4_K_M"),
    "35B-A3B-4-layers": (QWEN | {"num_hidden_layers": 4}, "Q4_K_M"),
}
HEAD_VOCABULARY = 32000  # as in the EAGLE-3 head that its authors published for Llama 3.1 8B
# What a rehearsal puts in place of the sizes.
SMALL = {"vocab_size": 320, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
SMALL |= {"num_experts": 24, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
SMALL |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
SMALL |= {"shared_expert_intermediate_size": 256}
SMALL_GPU_MEMORY = 14  # megabytes, under which a rehearsal's model with experts is split


def config_of(name: str, small: bool) -> dict[str, Any]:
    config = {key: SMALL.get(key, own) if small else own for key, own in MODELS[name][0].items()}
    if "layer_types" in config:
        config["layer_types"] = (2 * config["layer_types"])[-config["num_hidden_layers"] :]
    return config


def model_file(name: str, small: bool, work: Path) -> Path:
    config, mix = config_of(name, small), MODELS[name][1]

    def write(out: Path) -> None:
        with tempfile.TemporaryDirectory() as tokenizer:
            write_tokenizer(Path(tokenizer), config["vocab_size"])
            if config["model_type"] == "llama":
                write_random_gguf(Path(tokenizer), out, mix, **config)
            else:
                write_random_model(config, Path(tokenizer), out)

    return kept(work / f"{name}.gguf", write)


def head_folder(name: str, small: bool, work: Path) -> Path:
    """An EAGLE-3 head for one of the Llamas."""
    target = config_of(name, small)
    tokens = min(HEAD_VOCABULARY, target["vocab_size"] // 2)
    config = target | {"architectures": [ARCHITECTURE], "num_hidden_layers": 1}
    config["draft_vocab_size"] = tokens

    def write(out: Path) -> None:
        values, tensors = np.random.default_rng(0).standard_normal(65521), {}
        for key, shape in HeadShape(config, name, target["num_hidden_layers"]).tensors().items():
            own = values / shape[1] ** 0.5 if len(shape) == 2 else np.ones(1)
            tensors[key] = np.resize(own.astype(np.float16), shape)
        out.mkdir()
        (out / "config.json").write_text(json.dumps(config), "utf-8")
        save_file(tensors | {"d2t": np.zeros(tokens, np.int64)}, out / "model.safetensors")

    return kept(work / f"{name}-head", write)
