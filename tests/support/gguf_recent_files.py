"""Writes the recent architectures' GGUF files as llama.cpp's converter does, without needing it.

The names come from the `gguf` package. The oracle tests run the converter itself.
"""

import json
import re

import gguf
import numpy as np
from safetensors.numpy import load_file

from tests.support.gguf_files import _add_tokenizer, _head_dim, _rope

ARCHITECTURES = {
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "ministral3": "mistral3",
}
# From a config's key to GGUF's, where the value carries over as it is.
_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "mtp_num_hidden_layers": "nextn_predict_layers",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    # From the section on rotary embeddings.
    "rope_theta": "rope.freq_base",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "llama_4_scaling_beta": "attention.temperature_scale",
}
_RENAMED = {
    r"mtp\.fc": "model.layers.{layers}.eh_proj",
    r"mtp\.pre_fc_norm_embedding": "model.layers.{layers}.enorm",
    r"mtp\.pre_fc_norm_hidden": "model.layers.{layers}.hnorm",
    r"mtp\.norm": "model.layers.{layers}.shared_head.norm",
    r"mtp\.layers\.0": "model.layers.{layers}",
    r"dt_bias$": "dt_proj.bias",
    r"(sinks|layer_scalar)$": r"\1.weight",
    r"model\.layers\.(\d+)\.router\.scale": r"blk.\1.ffn_gate_inp.scale",
    r"model\.layers\.(\d+)\.router\.per_expert_scale": r"blk.\1.ffn_down_exps.scale",
}


def write_recent_gguf(folder, out, edit=lambda keys, tensors: None, architecture=None):
    """In F32. `edit` may change the keys and tensors, under GGUF's names, before they are saved."""
    config = json.loads((folder / "config.json").read_text())
    usual = ARCHITECTURES.get(config["model_type"], config["model_type"])
    keys = _keys(config)
    (number,) = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == usual)
    names = gguf.get_tensor_name_map(number, keys["block_count"])
    tensors = _stacked_experts(load_file(folder / "model.safetensors"), config)
    converted = {}
    for name, values in tensors.items():
        values = _rewritten(name, values, config)
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement.format(layers=config["num_hidden_layers"]), name)
        if found := re.fullmatch(
            r"model.layers.(\d+).(eh_proj|.norm|shared_head.norm).weight", name
        ):
            name = f"blk.{found[1]}.nextn.{found[2].replace('.', '_')}.weight"
        converted[names.get_name(name, try_suffixes=(".weight", ".bias")) or name] = values
    if usual == "gemma4":
        pairs = config["global_head_dim"] // 2
        rotated = pairs * config["rope_parameters"]["full_attention"]["partial_rotary_factor"]
        converted["rope_freqs.weight"] = np.where(np.arange(pairs) < rotated, 1, 1e30)
    edit(keys, converted)

    writer = start_gguf(folder, out, config, architecture or usual, keys)
    for name, values in converted.items():
        writer.add_tensor(name, np.ascontiguousarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def start_gguf(folder, out, config, architecture, keys=None):
    """A writer that has `folder`'s tokenizer, and `keys` or else those of the config."""
    writer = gguf.GGUFWriter(out, architecture)
    _add_tokenizer(writer, folder, config)
    for key, value in (keys or _keys(config)).items():
        full = key if key.startswith("tokenizer.") else f"{architecture}.{key}"
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(full, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind)
    return writer


def _keys(config):
    rope, kinds, head_size = _rope(config), config.get("layer_types"), _head_dim(config)
    values = config | rope
    keys = {theirs: values[key] for key, theirs in _KEYS.items() if values.get(key) is not None}
    keys["block_count"] = config["num_hidden_layers"] + config.get("mtp_num_hidden_layers", 0)
    keys["attention.key_length"] = keys["attention.value_length"] = head_size
    keys["rope.dimension_count"] = int(head_size * rope.get("partial_rotary_factor", 1))
    if rope["rope_type"] != "default":
        keys["rope.scaling.type"] = rope["rope_type"]
    if "no_rope_layers" in config:
        keys["attention.rope_pattern"] = [*map(bool, config["no_rope_layers"])]
    if "linear_value_head_dim" in config:
        keys["ssm.inner_size"] = config["linear_value_head_dim"] * config["linear_num_value_heads"]
        recurrent = [kind == "linear_attention" for kind in kinds]
        keys["attention.recurrent_layers"] = recurrent + [False] * keys["nextn_predict_layers"]
    if config["model_type"] == "gemma4_text":
        sliding = keys["attention.sliding_window_pattern"] = [k[0] == "s" for k in kinds]
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            keys[key], keys[f"{key}_swa"] = config["global_head_dim"], head_size
        keys["rope.freq_base"] = rope["full_attention"]["rope_theta"]
        keys["rope.freq_base_swa"] = rope["sliding_attention"]["rope_theta"]
        if heads := config.get("num_global_key_value_heads"):
            local = config["num_key_value_heads"]
            keys["attention.head_count_kv"] = [local if slides else heads for slides in sliding]
        if config["use_double_wide_mlp"]:
            inner, shared = config["intermediate_size"], config["num_kv_shared_layers"]
            keys["feed_forward_length"] = [inner] * (len(kinds) - shared) + [2 * inner] * shared
    return keys


def _stacked_experts(tensors, config):
    """Experts as one [experts, outputs, inputs] stack for each projection, under GGUF's names."""
    result = {}
    for name, values in tensors.items():
        found = re.fullmatch(r"(\w+)\.layers\.(\d+)\..*(?:experts\.|moe\.(?=\w+put_))(.*)", name)
        if not found:
            result[name] = values
            continue
        layer = int(found[2]) + (config["num_hidden_layers"] if found[1] == "mtp" else 0)
        rest, kind = found[3], "bias" if name.endswith("bias") else "weight"
        stack = f"blk.{layer}.ffn_{{}}_exps.{kind}".format
        if config["model_type"] == "gpt_oss" and kind == "weight":
            values = values.swapaxes(1, 2)
        if single := re.fullmatch(r"(\d+)\.(\w+)_proj\.weight", rest):
            shape = config["num_experts"], *values.shape
            result.setdefault(stack(single[2]), np.empty(shape))[int(single[1])] = values
        elif rest.startswith(("down", "output")):
            result[stack("down")] = values
        elif config["model_type"] == "gemma4_text":
            result[stack("gate_up")] = values
        elif config["model_type"] == "gpt_oss":
            result[stack("gate")], result[stack("up")] = values[:, ::2], values[:, 1::2]
        else:
            result[stack("gate")], result[stack("up")] = np.split(values, 2, axis=1)
    return result


def _rewritten(name, values, config):
    kind = config["model_type"]
    if kind.startswith(("granite", "smollm3", "ministral3")) and re.search(r"\.[qk]_proj", name):
        halves = values.reshape(-1, 2, _head_dim(config) // 2, *values.shape[1:])
        return halves.swapaxes(1, 2).reshape(values.shape)
    if not kind.startswith("qwen3_5"):
        return values
    if ".linear_attn." not in name:
        return values + 1 if "norm" in name else values.squeeze()
    values = tiled(name, values, config)
    return -np.exp(values) if name.endswith("A_log") else values.squeeze()


def tiled(name, values, config):
    """A tensor of Qwen3.5 with its value heads in the order that GGUF files have."""
    if ".linear_attn." not in name or name.endswith("norm.weight"):
        return values
    heads, key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
    axis = 1 if ".out_proj." in name else 0
    size = 1 if values.shape[axis] == heads else config["linear_value_head_dim"]
    order = np.arange(values.shape[axis])
    last = order[-heads * size :]  # the queries and keys before them stay in place
    last[:] = last.reshape(key_heads, -1, size).swapaxes(0, 1).flatten()
    return values.take(order, axis)
