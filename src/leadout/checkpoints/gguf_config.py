"""Expresses a GGUF file's metadata as the config that transformers has for the same model.

There is one function for each architecture. `tensors` are under Hugging Face's names.
"""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

from leadout.checkpoints.files import damaged
from leadout.checkpoints.gguf_keys import GgufKeys
from leadout.checkpoints.gguf_rope import rope_parameters, rope_scaling
from leadout.checkpoints.tensors import TensorEntry

Tensors = Mapping[str, TensorEntry]
Config = dict[str, Any]

# GGUF does not record Gemma 3 27B's query scale, and ollama's files do not record the RoPE scaling
# of the 4B, 12B and 27B. Like llama.cpp and ollama, we infer both from the model's size.
_GEMMA_27B_LAYERS = 62
_GEMMA_STRETCHED_LAYERS = (34, 48, 62)
# Nor does GGUF record Mistral 7B v0.1's sliding window. Later versions have no window, and a
# different rope_theta tells them apart.
_FIRST_MISTRAL = MappingProxyType(
    {
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "max_position_embeddings": 32768,
        "rope_theta": 10000.0,
        "rope_scaling": None,
    }
)
_FIRST_MISTRAL_WINDOW = 4096
# The converter disables RoPE for a pair of Gemma 4's dimensions by dividing by 1e30.
_UNROTATED_DIVISOR = 1e20


def llama(keys: GgufKeys, tensors: Tensors) -> Config:
    """Also Qwen2 and Qwen3."""
    _require_full_rotary(keys)
    return _decoder(keys, tensors)


def llama_or_mistral(keys: GgufKeys, tensors: Tensors) -> Config:
    config = llama(keys, tensors)
    if all(config[key] == value for key, value in _FIRST_MISTRAL.items()):
        return config | {"model_type": "mistral", "sliding_window": _FIRST_MISTRAL_WINDOW}
    return config


def gemma3(keys: GgufKeys, tensors: Tensors) -> Config:
    """The keys with "global" and "local" in them are ollama's."""
    _require_full_rotary(keys)
    config = _decoder(keys, tensors, epsilon=1e-6)
    layers, windowed = config["num_hidden_layers"], keys.get("attention.sliding_window")
    config |= {
        "sliding_window": keys.count("attention.sliding_window") if windowed else None,
        "rope_theta": keys.real("rope.freq_base", keys.get("rope.global.freq_base", 1e6)),
        "rope_local_base_freq": keys.real(
            "rope.freq_base_swa", keys.get("rope.local.freq_base", 1e4)
        ),
        "query_pre_attn_scalar": config["head_dim"],
    }
    if isinstance(pattern := keys.get("attention.sliding_window_pattern"), list):
        config["layer_types"] = _layer_types("sliding", pattern)
    else:
        config["sliding_window_pattern"] = keys.count("attention.sliding_window_pattern", 6)
    if keys.get("final_logit_softcapping"):
        config["final_logit_softcapping"] = keys.real("final_logit_softcapping")
    if layers == _GEMMA_27B_LAYERS:
        config["query_pre_attn_scalar"] = config["hidden_size"] // config["num_attention_heads"]
    if layers in _GEMMA_STRETCHED_LAYERS and not keys.get("rope.scaling.type"):
        config["rope_scaling"] = config["rope_scaling"] or {"rope_type": "linear", "factor": 8.0}
    return config


def granite(keys: GgufKeys, tensors: Tensors) -> Config:
    if not keys.get("rope.scaling.finetuned", True):  # llama.cpp's switch for Granite's rotary
        raise keys.unsupported("attention without rotary embeddings (rope.scaling.finetuned)")
    config = _with_rope(llama(keys, tensors), rope_parameters(keys))
    return config | {
        "attention_multiplier": keys.real("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": keys.real("embedding_scale", 1.0),
        "residual_multiplier": keys.real("residual_scale", 1.0),
        "logits_scaling": keys.real("logit_scale", 1.0),
    }


def granitemoe(keys: GgufKeys, tensors: Tensors) -> Config:
    return granite(keys, tensors) | {
        "num_local_experts": keys.count("expert_count"),
        "num_experts_per_tok": keys.count("expert_used_count"),
    }


def smollm3(keys: GgufKeys, tensors: Tensors) -> Config:
    rotated = keys.per_layer("attention.rope_pattern", _all_but_every(4, keys.layers))
    config = _with_rope(llama(keys, tensors), rope_parameters(keys))
    return config | {"no_rope_layers": [*map(int, rotated)]}  # a 1 means that the layer has rotary


def mistral3(keys: GgufKeys, tensors: Tensors) -> Config:
    """Ministral 3, or else Mistral Small 3, which is a plain Mistral."""
    rope = rope_parameters(keys)
    config = _with_rope(llama(keys, tensors), rope) | {"sliding_window": None}
    ollamas = "rope.scaling_beta"
    key = ollamas if keys.get(ollamas) else "attention.temperature_scale"
    if not keys.get(key) and "mscale" not in rope:
        return config | {"model_type": "mistral"}
    rope["llama_4_scaling_beta"] = keys.real(key) if keys.get(key) else 0.0
    rope["original_max_position_embeddings"] = keys.count("rope.scaling.original_context_length")
    return config


def qwen3moe(keys: GgufKeys, tensors: Tensors) -> Config:
    return _with_rope(llama(keys, tensors), rope_parameters(keys)) | _qwen_experts(keys, tensors)


def qwen35(keys: GgufKeys, tensors: Tensors, inner: int | None = None) -> Config:
    heads = keys.count("attention.head_count")
    # ollama gives a count for each layer, with 0 for the recurrent ones.
    cache_heads = {*keys.per_layer("attention.head_count_kv", heads)} - {0}
    config = _decoder(
        keys, tensors, inner=inner, cache_heads=_same(keys, "attention.head_count_kv", cache_heads)
    )
    rotated = keys.count("rope.dimension_count", config["head_dim"]) / config["head_dim"]
    usual = _all_but_every(keys.count("full_attention_interval", 4), keys.layers)
    value_heads = keys.count("ssm.time_step_rank")
    return _with_rope(config, rope_parameters(keys) | {"partial_rotary_factor": rotated}) | {
        "layer_types": _layer_types("linear", keys.per_layer("attention.recurrent_layers", usual)),
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_value_head_dim": keys.count("ssm.inner_size") // value_heads,
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        # Not a key of transformers. The converter reorders the value heads so that head h pairs
        # with key head h % key heads. That cannot be undone, because a quantized block of
        # out_proj spans the columns of two heads.
        "linear_value_heads_tiled": bool(keys.get("ssm.v_head_reordered", True)),
        "mtp_num_hidden_layers": keys.count("nextn_predict_layers", 0, least=0),
    }


def qwen35moe(keys: GgufKeys, tensors: Tensors) -> Config:
    shared = keys.count("expert_shared_feed_forward_length")
    config = qwen35(keys, tensors, inner=shared) | _qwen_experts(keys, tensors)
    return config | {"shared_expert_intermediate_size": shared}


def gemma4(keys: GgufKeys, tensors: Tensors) -> Config:
    sliding = keys.per_layer("attention.sliding_window_pattern")
    if all(sliding) or not any(sliding):
        raise keys.invalid("attention.sliding_window_pattern")
    heads = [*zip(keys.per_layer("attention.head_count_kv"), sliding, strict=True)]
    local_heads = _same(keys, "attention.head_count_kv", {n for n, slides in heads if slides})
    global_heads = _same(keys, "attention.head_count_kv", {n for n, slides in heads if not slides})
    shared = keys.count("attention.shared_kv_layers", 0, least=0)
    inner = keys.per_layer("feed_forward_length")
    doubled = [inner[0] * (1 + (layer >= keys.layers - shared)) for layer in range(keys.layers)]
    if inner not in (doubled, inner[:1] * keys.layers):
        raise keys.unsupported("a separate feed_forward_length for each layer")
    _require_full_rotary(keys)
    _require_full_rotary(keys, "_swa")
    config = _decoder(keys, tensors, inner=inner[0], cache_heads=local_heads)
    if config["rope_scaling"]:
        raise keys.unsupported("rope scaling (rope.scaling.factor)")
    rope = {
        "sliding_attention": {
            "rope_type": "default",
            "rope_theta": keys.real("rope.freq_base_swa", 1e4),
        },
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": keys.real("rope.freq_base", 1e6),
            "partial_rotary_factor": _rotated_share(keys, tensors, config["head_dim"]),
        },
    }
    first_full = f"model.layers.{sliding.index(False)}.self_attn"
    per_layer_table = tensors.get("model.embed_tokens_per_layer.weight")
    has_cap, has_experts = keys.get("final_logit_softcapping"), bool(keys.get("expert_count"))
    config = _with_rope(config, rope) | {
        "head_dim": keys.count("attention.key_length_swa"),
        "global_head_dim": config["head_dim"],
        "num_global_key_value_heads": global_heads,
        "attention_k_eq_v": not any(
            f"{first_full}.{values}_proj.weight" in tensors for values in ("v", "qkv")
        ),
        "layer_types": _layer_types("sliding", sliding),
        "sliding_window": keys.count("attention.sliding_window"),
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": (
            per_layer_table.shape[0]
            if per_layer_table and per_layer_table.shape
            else config["vocab_size"]
        ),
        "final_logit_softcapping": keys.real("final_logit_softcapping") if has_cap else None,
        "enable_moe_block": has_experts,
    }
    if has_experts:
        config["num_experts"] = keys.count("expert_count")
        config["top_k_experts"] = keys.count("expert_used_count")
        config["moe_intermediate_size"] = _expert_size(keys, tensors)
    return config


def gpt_oss(keys: GgufKeys, tensors: Tensors) -> Config:
    _require_full_rotary(keys)
    rope = rope_parameters(keys, "yarn")
    if rope["rope_type"] == "yarn":
        # The published model does not truncate, and the first converters left the key out.
        rope["truncate"] = bool(keys.get("rope.scaling.yarn_truncate"))
    if not isinstance(keys.get("attention.sliding_window_pattern"), list):
        sliding = _all_but_every(keys.count("attention.sliding_window_pattern", 2), keys.layers)
    else:
        sliding = keys.per_layer("attention.sliding_window_pattern")
    config = _decoder(keys, tensors, inner=_expert_size(keys, tensors), default_scaling="yarn")
    return _with_rope(config, rope) | {
        "layer_types": _layer_types("sliding", sliding),
        "sliding_window": keys.count("attention.sliding_window"),
        "num_local_experts": keys.count("expert_count"),
        "num_experts_per_tok": keys.count("expert_used_count"),
    }


def _decoder(
    keys: GgufKeys,
    tensors: Tensors,
    *,
    inner: int | None = None,
    cache_heads: int | None = None,
    epsilon: float | None = None,
    default_scaling: str = "linear",
) -> Config:
    """What all architectures share. `inner` and `cache_heads` replace the file's own keys."""
    hidden_size = keys.count("embedding_length")
    heads = keys.count("attention.head_count")
    embedding = tensors.get("model.embed_tokens.weight")
    if embedding is None or len(embedding.shape) != 2:
        raise damaged(keys.path, "it has no token_embd.weight matrix")
    if "lm_head.bias" in tensors:
        raise keys.unsupported("a bias on the output")
    return {
        "hidden_size": hidden_size,
        "intermediate_size": inner or keys.count("feed_forward_length"),
        "num_hidden_layers": keys.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": cache_heads or keys.count("attention.head_count_kv", heads),
        "head_dim": _head_size(keys),
        "rms_norm_eps": keys.real("attention.layer_norm_rms_epsilon", epsilon),
        "rope_theta": keys.real("rope.freq_base", 10000.0),
        "rope_scaling": rope_scaling(keys, default_scaling),
        "max_position_embeddings": keys.count("context_length"),
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "lm_head.weight" not in tensors,
        "attention_bias": any(name.endswith(("q_proj.bias", "qkv_proj.bias")) for name in tensors),
        "mlp_bias": "model.layers.0.mlp.up_proj.bias" in tensors,
        "bos_token_id": keys.token_id("bos"),
        "eos_token_id": keys.token_id("eos"),
    }


def _head_size(keys: GgufKeys, suffix: str = "") -> int:
    usual = keys.count("embedding_length") // keys.count("attention.head_count")
    size = keys.count(f"attention.key_length{suffix}", usual)
    if keys.count(f"attention.value_length{suffix}", size) != size:
        raise keys.unsupported("keys and values of different lengths")
    return size


def _require_full_rotary(keys: GgufKeys, suffix: str = "") -> None:
    size = _head_size(keys, suffix)
    if (rotated := keys.count(f"rope.dimension_count{suffix}", size)) != size:
        raise keys.unsupported(f"partial rotary embeddings ({rotated} of {size} values)")


def _with_rope(config: Config, rope: Mapping[str, Any]) -> Config:
    """The config with its older RoPE keys rewritten as transformers' `rope_parameters`."""
    kept = {key: value for key, value in config.items() if not key.startswith("rope_")}
    return kept | {"rope_parameters": rope}


def _rotated_share(keys: GgufKeys, tensors: Tensors, head_size: int) -> float:
    entry = tensors.get("rope_freqs.weight")
    if entry is None or entry.shape != (head_size // 2,):
        raise damaged(keys.path, f"it has no rope_freqs.weight of {head_size // 2} values")
    divisors = entry.load().to_float32()
    rotated = int((divisors == 1).sum())
    if not (divisors[rotated:] > _UNROTATED_DIVISOR).all():
        raise keys.unsupported("scaled rotary frequencies (rope_freqs.weight)")
    return rotated / len(divisors)


def _qwen_experts(keys: GgufKeys, tensors: Tensors) -> Config:
    return {
        "num_experts": keys.count("expert_count"),
        "num_experts_per_tok": keys.count("expert_used_count"),
        "moe_intermediate_size": _expert_size(keys, tensors),
        "norm_topk_prob": bool(keys.get("norm_top_k_prob", True)),  # only ollama records it
    }


def _expert_size(keys: GgufKeys, tensors: Tensors) -> int:
    """Some files lack the key, and then the size comes from a tensor's shape."""
    down = tensors.get("model.layers.0.mlp.experts.down_proj.weight")
    return keys.count("expert_feed_forward_length", down.shape[-1] if down and down.shape else None)


def _same(keys: GgufKeys, key: str, values: set[int]) -> int:
    if len(values) > 1:
        raise keys.unsupported(f"a separate {key} for each layer")
    if not values or min(values) < 1:
        raise keys.invalid(key)
    return min(values)


def _all_but_every(period: int, layers: int) -> list[int]:
    return [(layer + 1) % period != 0 for layer in range(layers)]


def _layer_types(kind: str, chosen: Iterable[object]) -> list[str]:
    return [f"{kind if on else 'full'}_attention" for on in chosen]
