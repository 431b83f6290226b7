"""How llama.cpp's converter names and rewrites each architecture's tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType


@dataclass(frozen=True)
class Architecture:
    model_type: str
    modules: Mapping[str, str]  # GGUF's name to Hugging Face's; {} is the layer
    interleaves_rotary_pairs: bool = False  # the rows of q and k were reordered
    adds_one_to_norms: bool = False
    vision_prefixes: tuple[str, ...] = ()  # ollama keeps these tensors in the model's file


_SHARED = MappingProxyType(
    {
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "output": "lm_head",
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
_LLAMA = MappingProxyType(_SHARED | {"rope_freqs": "rope_freqs"})
_QWEN3 = MappingProxyType(
    _SHARED
    | {
        "blk.{}.attn_q_norm": "model.layers.{}.self_attn.q_norm",
        "blk.{}.attn_k_norm": "model.layers.{}.self_attn.k_norm",
    }
)
_GEMMA3 = MappingProxyType(
    _QWEN3
    | {
        "blk.{}.post_attention_norm": "model.layers.{}.post_attention_layernorm",
        "blk.{}.ffn_norm": "model.layers.{}.pre_feedforward_layernorm",
        "blk.{}.post_ffw_norm": "model.layers.{}.post_feedforward_layernorm",
    }
)

# Keyed on general.architecture. Mistral is written as llama.
ARCHITECTURES = MappingProxyType(
    {
        "llama": Architecture("llama", _LLAMA, interleaves_rotary_pairs=True),
        "qwen2": Architecture("qwen2", _SHARED),
        "qwen3": Architecture("qwen3", _QWEN3),
        "gemma3": Architecture(
            "gemma3_text", _GEMMA3, adds_one_to_norms=True, vision_prefixes=("v.", "mm.")
        ),
    }
)
