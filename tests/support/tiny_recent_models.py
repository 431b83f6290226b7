"""Tiny random models of the recent architectures, laid out as their publishers' checkpoints are.

As in tiny_models, each has a tokenizer, `seed` and `noise` make related models, and other keyword
arguments override the config. Every weight is random, and windows are 24 tokens.
`RECENT[name](folder, **K_QUANT_SIZES[name])` gives rows of 256 values, as K-quants need.
"""

import json
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.tiny_models import _Tensors

_USUAL = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ROUTER_GAIN = 2  # so that the chosen experts have clearly unequal weights


def _write(layer_writer, usual, folder, *, seed=0, noise=0.0, dtype="F32", **changes) -> Path:
    config = _USUAL | usual | changes
    width, kind = config["hidden_size"], config["model_type"]
    tensors = _Tensors(seed, noise)
    tensors.tokens("model.embed_tokens", config["vocab_size"], width)
    if not config["tie_word_embeddings"]:
        tensors.tokens("lm_head", config["vocab_size"], width)
    tensors.norm("model.norm", width)
    layers = [f"model.layers.{layer}" for layer in range(config["num_hidden_layers"])]
    layers += [f"mtp.layers.{layer}" for layer in range(config.get("mtp_num_hidden_layers", 0))]
    for layer, name in enumerate(layers):
        tensors.norm(f"{name}.input_layernorm", width)
        tensors.norm(f"{name}.post_attention_layernorm", width)
        layer_writer(tensors, config, name, layer)
    if kind.startswith("qwen3_5"):
        _finish_qwen3_5(tensors, config)
    if kind == "gemma4_text":
        _finish_gemma4(tensors, config)
    if kind == "gpt_oss" and "quantization_config" in config:
        return _save_with_mxfp4(tensors, folder, config, dtype)
    return tensors.save(folder, config, dtype)


def _attention(tensors, config, name, *, head_size=None, cache_heads=None, parts="qkvo", gated=0):
    width, heads = config["hidden_size"], config["num_attention_heads"]
    head_size = head_size or config.get("head_dim") or width // heads
    queries, keys = heads * head_size, (cache_heads or config["num_key_value_heads"]) * head_size
    shapes = {"q": (queries * (1 + gated), width), "k": (keys, width), "v": (keys, width)}
    shapes["o"] = width, queries
    for part in parts:
        bias = config.get("attention_bias")
        tensors.linear(f"{name}.self_attn.{part}_proj", *shapes[part], bias=bias)
        if part in "qk" and config["model_type"].startswith(("qwen", "gemma")):
            tensors.norm(f"{name}.self_attn.{part}_norm", head_size)


def _mlp(tensors, name, width, inner, bias=False):
    tensors.linear(f"{name}.gate_proj", inner, width, bias=bias)
    tensors.linear(f"{name}.up_proj", inner, width, bias=bias)
    tensors.linear(f"{name}.down_proj", width, inner, bias=bias)


def _stacks(tensors, gate_up, down, experts, width, inner):
    tensors.draw(gate_up, experts, 2 * inner, width, scale=width**-0.5)
    tensors.draw(down, experts, width, inner, scale=2 * inner**-0.5)


def _dense_layer(tensors, config, name, layer):
    _attention(tensors, config, name)
    sizes = config["hidden_size"], config["intermediate_size"]
    _mlp(tensors, f"{name}.mlp", *sizes, config.get("mlp_bias"))


def _granitemoe_layer(tensors, config, name, layer):
    _attention(tensors, config, name)
    width, experts = config["hidden_size"], config["num_local_experts"]
    name += ".block_sparse_moe"
    tensors.linear(f"{name}.router.layer", experts, width, _ROUTER_GAIN)
    names = f"{name}.input_linear.weight", f"{name}.output_linear.weight"
    _stacks(tensors, *names, experts, width, config["intermediate_size"])


def _qwen3_moe_layer(tensors, config, name, layer):
    if layer in config["mlp_only_layers"] or (layer + 1) % config["decoder_sparse_step"]:
        _dense_layer(tensors, config, name, layer)
        return
    _attention(tensors, config, name)
    width = config["hidden_size"]
    tensors.linear(f"{name}.mlp.gate", config["num_experts"], width, _ROUTER_GAIN)
    for expert in range(config["num_experts"]):
        _mlp(tensors, f"{name}.mlp.experts.{expert}", width, config["moe_intermediate_size"])


def _qwen3_5_layer(tensors, config, name, layer):
    width = config["hidden_size"]
    if name.startswith("model.") and config["layer_types"][layer] == "linear_attention":
        _delta_net(tensors, config, f"{name}.linear_attn")
    else:
        _attention(tensors, config, name, gated=1)
    if not (experts := config.get("num_experts")):
        _mlp(tensors, f"{name}.mlp", width, config["intermediate_size"])
        return
    tensors.linear(f"{name}.mlp.gate", experts, width, _ROUTER_GAIN)
    names = f"{name}.mlp.experts.gate_up_proj", f"{name}.mlp.experts.down_proj"
    _stacks(tensors, *names, experts, width, config["moe_intermediate_size"])
    _mlp(tensors, f"{name}.mlp.shared_expert", width, config["shared_expert_intermediate_size"])
    tensors.linear(f"{name}.mlp.shared_expert_gate", 1, width)


def _delta_net(tensors, config, name):
    width, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    for part, outputs in (("qkv", channels), ("z", values), ("a", heads), ("b", heads)):
        tensors.linear(f"{name}.in_proj_{part}", outputs, width)
    tensors.draw(f"{name}.conv1d.weight", channels, 1, config["linear_conv_kernel_dim"], scale=0.5)
    tensors.draw(f"{name}.A_log", heads, mean=-2)  # slow decay, so that the state matters
    tensors.draw(f"{name}.dt_bias", heads, scale=0.5)
    tensors.norm(f"{name}.norm", config["linear_value_head_dim"])
    tensors.linear(f"{name}.out_proj", width, values)


def _finish_qwen3_5(tensors, config):
    width = config["hidden_size"]
    if config["mtp_num_hidden_layers"]:
        tensors.linear("mtp.fc", width, 2 * width)
        for part in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            tensors.norm(f"mtp.{part}", width)
    for name in tensors:
        if "norm" in name and ".linear_attn." not in name:
            tensors[name] -= 1  # stored as their distance from one


def _gemma4_layer(tensors, config, name, layer):
    width, is_full = config["hidden_size"], config["layer_types"][layer] == "full_attention"
    is_shared = layer >= config["num_hidden_layers"] - config["num_kv_shared_layers"]
    keys_are_values = is_full and config["attention_k_eq_v"]
    head_size = config["global_head_dim" if is_full else "head_dim"]
    _attention(
        tensors,
        config,
        name,
        head_size=head_size,
        cache_heads=config["num_global_key_value_heads"] if keys_are_values else None,
        parts="qo" if is_shared else "qko" if keys_are_values else "qkvo",
    )
    tensors[f"{name}.self_attn.q_norm.weight"] *= head_size**-0.5  # its scores are not scaled
    doubling = 2 if is_shared and config["use_double_wide_mlp"] else 1
    _mlp(tensors, f"{name}.mlp", width, config["intermediate_size"] * doubling)
    tensors.norm(f"{name}.pre_feedforward_layernorm", width)
    tensors.norm(f"{name}.post_feedforward_layernorm", width)
    # The layers must outweigh the scaled embedding, which would echo the token.
    for place, gain in (("attention", 2), ("feedforward", 8)):
        tensors[f"{name}.post_{place}_layernorm.weight"] *= gain
    tensors.draw(f"{name}.layer_scalar", 1, scale=0.1, mean=0.8)
    if per_layer := config["hidden_size_per_layer_input"]:
        tensors.linear(f"{name}.per_layer_input_gate", per_layer, width, 0.1)
        tensors.linear(f"{name}.per_layer_projection", width, per_layer)
        tensors.norm(f"{name}.post_per_layer_input_norm", width)
    if config["enable_moe_block"]:
        experts = config["num_experts"]
        for norm in ("pre_{}_2", "post_{}_1", "post_{}_2"):
            tensors.norm(f"{name}.{norm.format('feedforward_layernorm')}", width)
        tensors.linear(f"{name}.router.proj", experts, width, _ROUTER_GAIN * width**0.5)
        tensors.draw(f"{name}.router.scale", width, scale=0.1, mean=1)
        tensors.draw(f"{name}.router.per_expert_scale", experts, scale=0.2, mean=1)
        names = f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj"
        _stacks(tensors, *names, experts, width, config["moe_intermediate_size"])


def _finish_gemma4(tensors, config):
    if per_layer := config["hidden_size_per_layer_input"]:
        all_layers = per_layer * config["num_hidden_layers"]
        rows = config.setdefault("vocab_size_per_layer_input", config["vocab_size"])
        tensors.draw("model.embed_tokens_per_layer.weight", rows, all_layers, scale=per_layer**-0.5)
        tensors.linear("model.per_layer_model_projection", all_layers, config["hidden_size"])
        tensors.norm("model.per_layer_projection_norm", per_layer)


def _gpt_oss_layer(tensors, config, name, layer):
    width, inner = config["hidden_size"], config["intermediate_size"]
    experts = config["num_local_experts"]
    _attention(tensors, config, name)
    tensors.draw(f"{name}.self_attn.sinks", config["num_attention_heads"], mean=1)
    tensors.linear(f"{name}.mlp.router", experts, width, _ROUTER_GAIN, bias=True)
    name += ".mlp.experts"
    # Large enough for some values to reach the activation's limit of 7.
    tensors.draw(f"{name}.gate_up_proj", experts, width, 2 * inner, scale=3 * width**-0.5)
    tensors.draw(f"{name}.down_proj", experts, inner, width, scale=0.15 * inner**-0.5)
    tensors.draw(f"{name}.gate_up_proj_bias", experts, 2 * inner, scale=0.5)
    tensors.draw(f"{name}.down_proj_bias", experts, width, scale=0.1)


def _save_with_mxfp4(tensors, folder, config, dtype):
    """Rounds the experts to MXFP4: four bits a value, times a power of two for each 32."""
    levels, packed = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6]), {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        rows = tensors.pop(name).swapaxes(1, 2)
        blocks = rows.reshape(*rows.shape[:2], -1, 32)
        exponents = np.frexp(abs(blocks).max(-1, keepdims=True))[1] - 3
        nearest = abs(np.ldexp(abs(blocks), -exponents)[..., None] - levels).argmin(-1)
        codes = (nearest + 8 * (blocks < 0)).astype(np.uint8)
        packed[f"{name}_blocks"] = np.ascontiguousarray(codes[..., ::2] | codes[..., 1::2] << 4)
        packed[f"{name}_scales"] = np.ascontiguousarray(exponents[..., 0] + 127, np.uint8)
    file = tensors.save(folder, config, dtype) / "model.safetensors"
    save_file(_read(file) | packed, file, {"format": "pt"})
    return file.parent


def _read(file):
    return {name: values.copy() for name, values in load_file(file).items()}


def _model(model_type, architecture, layer_writer, **usual):
    names = {"model_type": model_type, "architectures": [f"{architecture}ForCausalLM"]}
    return partial(_write, layer_writer, names | usual)


_GRANITE = {
    "attention_multiplier": 0.3,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.25,
    "rope_theta": 1.5e6,
}
_QWEN3_5 = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "mtp_num_hidden_layers": 1,
}
_GEMMA4 = {
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 24,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.25,
        },
    },
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
}
_ALTERNATING = ["sliding_attention", "full_attention"]
_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
_YARN |= {"beta_fast": 32.0, "beta_slow": 1.0}

write_granite = _model("granite", "Granite", _dense_layer, **_GRANITE)
write_granitemoe = _model(
    "granitemoe",
    "GraniteMoe",
    _granitemoe_layer,
    **_GRANITE,
    intermediate_size=32,
    num_local_experts=6,
    num_experts_per_tok=3,
)
write_qwen3_moe = _model(
    "qwen3_moe",
    "Qwen3Moe",
    _qwen3_moe_layer,
    head_dim=32,
    rope_theta=1e6,
    num_experts=6,
    num_experts_per_tok=2,
    moe_intermediate_size=32,
    norm_topk_prob=True,
    decoder_sparse_step=1,
    mlp_only_layers=[],
)
write_smollm3 = _model(
    "smollm3",
    "SmolLM3",
    _dense_layer,
    num_hidden_layers=4,
    no_rope_layers=[1, 1, 1, 0],
    rope_theta=5e6,
)
write_qwen3_5 = _model("qwen3_5_text", "Qwen3_5", _qwen3_5_layer, **_QWEN3_5)
write_qwen3_5_moe = _model(
    "qwen3_5_moe_text",
    "Qwen3_5Moe",
    _qwen3_5_layer,
    **_QWEN3_5,
    num_experts=6,
    num_experts_per_tok=2,
    moe_intermediate_size=32,
    shared_expert_intermediate_size=96,
)
# Like the E2B and E4B: per-layer embeddings, and last layers that reuse keys and values.
write_gemma4 = _model(
    "gemma4_text",
    "Gemma4",
    _gemma4_layer,
    **_GEMMA4,
    num_hidden_layers=5,
    layer_types=["sliding_attention", *_ALTERNATING, *_ALTERNATING],
    num_kv_shared_layers=2,
    use_double_wide_mlp=True,
    hidden_size_per_layer_input=32,
    attention_k_eq_v=False,
    enable_moe_block=False,
)
# Like the 26B: experts beside the dense block, and full attention whose keys are its values.
write_gemma4_moe = _model(
    "gemma4_text",
    "Gemma4",
    _gemma4_layer,
    **_GEMMA4,
    num_hidden_layers=3,
    layer_types=["sliding_attention", *_ALTERNATING],
    num_kv_shared_layers=0,
    use_double_wide_mlp=False,
    hidden_size_per_layer_input=0,
    attention_k_eq_v=True,
    num_global_key_value_heads=1,
    enable_moe_block=True,
    num_experts=6,
    top_k_experts=2,
    moe_intermediate_size=32,
)
write_gpt_oss = _model(
    "gpt_oss",
    "GptOss",
    _gpt_oss_layer,
    head_dim=32,
    attention_bias=True,
    layer_types=_ALTERNATING,
    sliding_window=24,
    rope_theta=150000.0,
    rope_scaling=_YARN | {"truncate": False},
    num_local_experts=6,
    num_experts_per_tok=2,
    swiglu_limit=7.0,
)
write_gpt_oss_mxfp4 = partial(write_gpt_oss, quantization_config={"quant_method": "mxfp4"})
write_ministral3 = _model(
    "ministral3",
    "Ministral3",
    _dense_layer,
    head_dim=32,
    sliding_window=None,
    rope_parameters=_YARN
    | {"rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5},
)

RECENT = {
    "granite": write_granite,
    "granitemoe": write_granitemoe,
    "qwen3_moe": write_qwen3_moe,
    "smollm3": write_smollm3,
    "qwen3_5": write_qwen3_5,
    "qwen3_5_moe": write_qwen3_5_moe,
    "gemma4": write_gemma4,
    "gemma4_moe": write_gemma4_moe,
    "gpt_oss": write_gpt_oss,
    "gpt_oss_mxfp4": write_gpt_oss_mxfp4,
    "ministral3": write_ministral3,
}

_WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
_WIDE_EXPERTS = _WIDE | {"moe_intermediate_size": 256}
_WIDE_STATE = {"linear_num_value_heads": 8}
K_QUANT_SIZES = dict.fromkeys(RECENT, _WIDE) | {
    "qwen3_moe": _WIDE_EXPERTS,
    "qwen3_5": _WIDE | _WIDE_STATE,
    "qwen3_5_moe": _WIDE_EXPERTS | _WIDE_STATE | {"shared_expert_intermediate_size": 256},
    "gemma4": _WIDE | {"global_head_dim": 128, "hidden_size_per_layer_input": 256},
    "gemma4_moe": _WIDE_EXPERTS | {"global_head_dim": 128},
}

# By the text model's type: the wrapper's type and class, the prefix that its published
# checkpoints put in place of "model.", and one tensor of its vision tower.
WRAPPERS = {
    "qwen3_5_text": ("qwen3_5", "Qwen3_5", "model.language_model.", "model.visual"),
    "qwen3_5_moe_text": ("qwen3_5_moe", "Qwen3_5Moe", "model.language_model.", "model.visual"),
    "gemma4_text": ("gemma4", "Gemma4", "model.language_model.", "model.vision_tower"),
    "ministral3": ("mistral3", "Mistral3", "language_model.model.", "vision_tower"),
}


def wrap_as_multimodal(folder: Path) -> Path:
    """Rewrites a text model's folder in its multimodal layout, with a stub of a vision tower."""
    text = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    model_type, architecture, prefix, tower = WRAPPERS[text["model_type"]]
    del text["architectures"]
    config = {
        "architectures": [f"{architecture}ForConditionalGeneration"],
        "model_type": model_type,
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text,
    }
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    tensors = {f"{tower}.norm.weight": np.ones(64, np.float32)}
    for name, values in _read(folder / "model.safetensors").items():
        if name.startswith("model."):
            tensors[prefix + name.removeprefix("model.")] = values
        else:
            tensors[f"language_model.{name}" if model_type == "mistral3" else name] = values
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
