"""Express a GGUF file's metadata and tensor names in Hugging Face's terms."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from leadout.checkpoints.files import damaged, quoted
from leadout.checkpoints.gguf_architectures import ARCHITECTURES
from leadout.checkpoints.tensors import TensorEntry
from leadout.errors import LeadoutError

# Features that the config cannot express: the key, and what it turns on unless it is zero.
_UNSUPPORTED = (
    ("expert_count", "a mixture of experts"),
    ("attention.max_alibi_bias", "ALiBi"),
    ("attention.clamp_kqv", "clamped attention"),
    ("attention.scale", "a custom attention scale"),
    ("attn_logit_softcapping", "capped attention scores"),
    ("rope.scaling.yarn_log_multiplier", "a YaRN multiplier"),
)
# Settings of rope scaling that must be 1, or true, where they are given.
_UNSCALED = (
    "attn_factor", "yarn_attn_factor", "yarn_ext_factor", "extrapolation_factor", "yarn_truncate",
)  # fmt: skip

# GGUF does not record how Gemma 3 27B scales its queries, and ollama's files do not record that the
# 4B, 12B and 27B stretch their positions. llama.cpp and ollama go by the size, as is done here.
_GEMMA_27B_LAYERS = 62
_GEMMA_STRETCHED_LAYERS = (34, 48, 62)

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
                f"use one of {', '.join(ARCHITECTURES)}, or the model's safetensors version"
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
        if "lm_head.bias" in tensors:
            raise self._unsupported("a bias on the output")
        is_gemma = self._prefix == "gemma3"
        if self._get("attention.sliding_window") and not is_gemma:
            raise self._unsupported(f"a sliding window ({self._prefix}.attention.sliding_window)")
        config = {
            "model_type": self.architecture.model_type,
            "hidden_size": hidden_size,
            "intermediate_size": self._count("feed_forward_length"),
            "num_hidden_layers": self._count("block_count"),
            "num_attention_heads": heads,
            "num_key_value_heads": self._count("attention.head_count_kv", heads),
            "head_dim": head_dim,
            "rms_norm_eps": self._real(
                "attention.layer_norm_rms_epsilon", 1e-6 if is_gemma else None
            ),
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
        return config | self._gemma(config) if is_gemma else config

    def generation_config(self) -> dict[str, Any]:
        ends = [self._token_id(role) for role in ("eos", "eot", "eom")]
        tokens = self._metadata.get("tokenizer.ggml.tokens")
        if isinstance(tokens, list):
            ends += [index for index, token in enumerate(tokens) if token in _END_OF_TURN]
        return {
            "bos_token_id": self._token_id("bos"),
            "eos_token_id": [index for index in dict.fromkeys(ends) if index is not None],
        }

    def _gemma(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The keys with "global" and "local" in them are ollama's."""
        layers, windowed = config["num_hidden_layers"], self._get("attention.sliding_window")
        gemma: dict[str, Any] = {
            "sliding_window": self._count("attention.sliding_window") if windowed else None,
            "rope_theta": self._real("rope.freq_base", self._get("rope.global.freq_base", 1e6)),
            "rope_local_base_freq": self._real(
                "rope.freq_base_swa", self._get("rope.local.freq_base", 1e4)
            ),
            "query_pre_attn_scalar": config["head_dim"],
        }
        if isinstance(pattern := self._get("attention.sliding_window_pattern"), list):
            gemma["layer_types"] = [f"{'sliding' if on else 'full'}_attention" for on in pattern]
        else:
            gemma["sliding_window_pattern"] = self._count("attention.sliding_window_pattern", 6)
        if self._get("final_logit_softcapping"):
            gemma["final_logit_softcapping"] = self._real("final_logit_softcapping")
        if layers == _GEMMA_27B_LAYERS:
            gemma["query_pre_attn_scalar"] = config["hidden_size"] // config["num_attention_heads"]
        if layers in _GEMMA_STRETCHED_LAYERS and not self._get("rope.scaling.type"):
            gemma["rope_scaling"] = config["rope_scaling"] or {"rope_type": "linear", "factor": 8.0}
        return gemma

    def _rope_scaling(self) -> dict[str, Any] | None:
        kind = self._get("rope.scaling.type", "linear")
        if kind not in ("none", "linear", "yarn"):
            raise self._unsupported(f"{quoted(kind)} rope scaling")
        for setting in _UNSCALED:
            if (value := self._get(f"rope.scaling.{setting}", 1)) != 1:
                raise self._unsupported(f"rope scaling with {setting} = {quoted(value)}")
        key = "rope.scaling.factor" if self._get("rope.scaling.factor") else "rope.scale_linear"
        if kind == "none" or self._get(key, 1) in (0, 1):
            return None
        scaling = {"rope_type": kind, "factor": self._real(key)}
        if kind == "yarn":
            scaling["original_max_position_embeddings"] = self._count(
                "rope.scaling.original_context_length", self._count("context_length")
            )
            for beta, default in (("beta_fast", 32), ("beta_slow", 1)):
                ollamas = self._get(f"rope.scaling.{beta}", default)
                scaling[beta] = self._real(f"rope.scaling.yarn_{beta}", ollamas)
        return scaling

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
            f"{self._path} uses {feature}, which is not supported in GGUF files; "
            "use the model's safetensors version"
        )
