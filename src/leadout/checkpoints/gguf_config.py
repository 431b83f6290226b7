"""Express a GGUF file's metadata and tensor names in Hugging Face's terms."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

from leadout.checkpoints.files import damaged, quoted
from leadout.checkpoints.tensors import TensorEntry
from leadout.errors import LeadoutError


@dataclass(frozen=True)
class Architecture:
    model_type: str
    modules: Mapping[str, str]  # GGUF's name to Hugging Face's; {} is the layer
    interleaves_rotary_pairs: bool  # llama.cpp's converter reordered the rows of q and k


_LLAMA_MODULES = MappingProxyType(
    {
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "output": "lm_head",
        "rope_freqs": "rope_freqs",
        "blk.{}.attn_norm": "model.layers.{}.input_layernorm",
        "blk.{}.attn_q": "model.layers.{}.self_attn.q_proj",
        "blk.{}.attn_k": "model.layers.{}.self_attn.k_proj",
        "blk.{}.attn_v": "model.layers.{}.self_attn.v_proj",
        "blk.{}.attn_output": "model.layers.{}.self_attn.o_proj",
        "blk.{}.ffn_norm": "model.layers.{}.post_attention_layernorm",
        "blk.{}.ffn_gate": "model.layers.{}.mlp.gate_proj",
        "blk.{}.ffn_up": "model.layers.{}.mlp.up_proj",
        "blk.{}.ffn_down": "model.layers.{}.mlp.down_proj",
    }
)

# Keyed on general.architecture.
ARCHITECTURES = MappingProxyType(
    {"llama": Architecture("llama", _LLAMA_MODULES, interleaves_rotary_pairs=True)}
)

# Features that the config cannot express: the key, and what it turns on unless it is zero.
_UNSUPPORTED = (
    ("expert_count", "a mixture of experts"),
    ("attention.sliding_window", "sliding-window attention"),
    ("attention.max_alibi_bias", "ALiBi"),
    ("attention.clamp_kqv", "clamped attention"),
    ("attention.scale", "a custom attention scale"),
)

# llama.cpp stops at these whatever the metadata says, since many files name only one end token.
_END_OF_TURN = frozenset({
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>",
    "<end_of_turn>", "<end_of_utterance>", "<EOT>",
})  # fmt: skip


class GgufTranslator:
    def __init__(self, path: Path, metadata: Mapping[str, Any]) -> None:
        self._path = path
        self._metadata = metadata
        self._prefix = metadata.get("general.architecture")
        if not isinstance(self._prefix, str) or self._prefix not in ARCHITECTURES:
            raise LeadoutError(
                f"{path} has the unsupported GGUF architecture {quoted(self._prefix)}; "
                f"use one of: {', '.join(ARCHITECTURES)}"
            )
        self.architecture = ARCHITECTURES[self._prefix]
        for key, feature in _UNSUPPORTED:
            if self._get(key):
                raise self._unsupported(f"{feature} ({self._prefix}.{key})")

    def tensor_name(self, name: str) -> str:
        if parts := re.fullmatch(r"(?a)(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name):
            layer, module, kind = parts.groups()
            if ours := self.architecture.modules.get(f"blk.{{}}.{module}" if layer else module):
                return f"{ours.format(layer)}.{kind}"
        raise self._unsupported(f"a tensor named {quoted(name)}")

    def config(self, tensors: Mapping[str, TensorEntry]) -> dict[str, Any]:
        hidden_size = self._count("embedding_length")
        heads = self._count("attention.head_count")
        head_dim = self._count("attention.key_length", hidden_size // heads)
        if self._count("attention.value_length", head_dim) != head_dim:
            raise self._unsupported("keys and values of different lengths")
        if (rotated := self._count("rope.dimension_count", head_dim)) != head_dim:
            raise self._unsupported(f"partial rotary embeddings ({rotated} of {head_dim} values)")
        embedding = tensors.get("model.embed_tokens.weight")
        if embedding is None or len(embedding.shape) != 2:
            raise damaged(self._path, "it has no token_embd.weight matrix")
        return {
            "model_type": self.architecture.model_type,
            "hidden_size": hidden_size,
            "intermediate_size": self._count("feed_forward_length"),
            "num_hidden_layers": self._count("block_count"),
            "num_attention_heads": heads,
            "num_key_value_heads": self._count("attention.head_count_kv", heads),
            "head_dim": head_dim,
            "rms_norm_eps": self._real("attention.layer_norm_rms_epsilon"),
            "rope_theta": self._real("rope.freq_base", 10000.0),
            "rope_scaling": self._rope_scaling(),
            "max_position_embeddings": self._count("context_length"),
            "vocab_size": embedding.shape[0],
            "tie_word_embeddings": "lm_head.weight" not in tensors,
            "attention_bias": "model.layers.0.self_attn.q_proj.bias" in tensors,
            "mlp_bias": "model.layers.0.mlp.up_proj.bias" in tensors,
            "bos_token_id": self._token_id("bos"),
            "eos_token_id": self._token_id("eos"),
        }

    def generation_config(self) -> dict[str, Any]:
        ends = [self._token_id(role) for role in ("eos", "eot", "eom")]
        tokens = self._metadata.get("tokenizer.ggml.tokens")
        if isinstance(tokens, list):
            ends += [index for index, token in enumerate(tokens) if token in _END_OF_TURN]
        return {
            "bos_token_id": self._token_id("bos"),
            "eos_token_id": [index for index in dict.fromkeys(ends) if index is not None],
        }

    def _rope_scaling(self) -> dict[str, Any] | None:
        kind = self._get("rope.scaling.type", "linear")
        if kind not in ("none", "linear"):
            raise self._unsupported(f"{quoted(kind)} rope scaling")
        if self._get("rope.scaling.attn_factor", 1) != 1:
            raise self._unsupported("a rope attention factor")
        key = "rope.scaling.factor" if self._get("rope.scaling.factor") else "rope.scale_linear"
        if kind == "none" or self._get(key, 1) in (0, 1):
            return None
        return {"rope_type": "linear", "factor": self._real(key)}

    def _token_id(self, role: str) -> int | None:
        index = self._metadata.get(f"tokenizer.ggml.{role}_token_id")
        # Converters write "none" as -1, signed or unsigned.
        return index if type(index) is int and 0 <= index < 2**31 else None

    def _get(self, key: str, default: object = None) -> Any:
        return self._metadata.get(f"{self._prefix}.{key}", default)

    def _count(self, key: str, default: int | None = None) -> int:
        value = self._get(key, default)
        if isinstance(value, list):
            raise self._unsupported(f"a separate {key} for each layer")
        if type(value) is not int or value < 1:
            raise damaged(self._path, f"{self._prefix}.{key} is {quoted(value)}")
        return value

    def _real(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise damaged(self._path, f"{self._prefix}.{key} is {quoted(value)}")
        return float(value)

    def _unsupported(self, feature: str) -> LeadoutError:
        return LeadoutError(
            f"{self._path} uses {feature}, which is not supported in GGUF files; use another model"
        )
