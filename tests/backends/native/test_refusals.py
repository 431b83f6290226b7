"""A model that cannot be run as its config says is refused, in one line that names the cause."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import leadout
from leadout.errors import LeadoutError, NotNativeError
from tests.support.tiny_models import (
    write_gemma3,
    write_gpt2,
    write_llama,
    write_mistral,
    write_qwen2,
    write_t5,
)


def refusal(folder, config=None, error=LeadoutError, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | (config or {})))
    with pytest.raises(error) as caught:
        leadout.load(folder, None, threads=1, backend="native", **settings)
    (line,) = str(caught.value).splitlines()
    return line.replace(str(folder), "")


@pytest.mark.parametrize(
    ("write", "config", "named"),
    [
        (write_llama, {"model_type": "mamba"}, "mamba"),
        (write_llama, {"sliding_window": 16}, "sliding_window"),
        (write_llama, {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        (write_llama, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (write_llama, {"rope_interleaved": True}, "rope_interleaved"),
        (write_llama, {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        (write_llama, {"hidden_act": "mish"}, "mish"),
        (write_mistral, {"layer_types": ["full_attention", "chunked_attention"]}, "chunked"),
        (
            write_qwen2,
            {"rope_scaling": {"type": "yarn", "factor": 2, "partial_rotary_factor": 0.5}},
            "partial_rotary_factor",
        ),
        (write_gemma3, {"use_bidirectional_attention": True}, "bidirectional"),
        (write_gemma3, {"rope_parameters": {"rope_type": "linear", "factor": 2}}, "rope_type"),
        (write_gpt2, {"add_cross_attention": True}, "add_cross_attention"),
        (write_t5, {"feed_forward_proj": "gated-mish"}, "gated-mish"),
    ],
)
def test_a_config_that_is_not_implemented_points_to_torch(write, config, named, tmp_path):
    line = refusal(write(tmp_path), config, NotNativeError)
    assert named in line
    assert "backend=torch" in line


@pytest.mark.parametrize(
    ("write", "config", "named"),
    [
        (write_llama, {"rope_scaling": {"type": "linear", "factor": 1e-300}}, "factor"),
        (write_llama, {"rope_scaling": "linear"}, "rope_scaling"),
        (write_llama, {"rope_theta": 1e-300}, "rope_theta"),
        (write_llama, {"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        (write_llama, {"num_key_value_heads": 3}, "num_key_value_heads"),
        (write_llama, {"head_dim": 15}, "head_dim"),
        (write_llama, {"attention_bias": True}, "q_proj.bias"),
        (write_mistral, {"sliding_window": -4}, "sliding_window"),
        (write_qwen2, {"rope_scaling": {"type": "yarn"}}, "factor"),
        (write_gemma3, {"layer_types": ["full_attention"]}, "layer_types"),
        (write_gemma3, {"sliding_window_pattern": 0}, "sliding_window_pattern"),
        (write_gemma3, {"model_type": "gemma3", "text_config": 3}, "text_config"),
        (write_gpt2, {"n_head": 5}, "n_head"),
        (write_t5, {"relative_attention_max_distance": 8}, "relative_attention"),
    ],
)
def test_a_config_that_is_wrong(write, config, named, tmp_path):
    assert named in refusal(write(tmp_path), config)


SIZES = {
    write_llama: ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"],
    write_gpt2: ["vocab_size", "n_embd", "n_layer", "n_head", "n_positions"],
    write_t5: ["d_model", "d_ff", "d_kv", "num_layers", "num_decoder_layers", "num_heads"],
}


@pytest.mark.parametrize(("write", "key"), [(w, key) for w, keys in SIZES.items() for key in keys])
def test_absurd_sizes(write, key, tmp_path):
    folder = write(tmp_path)
    for size in (0, -1, 10**30, 2.5, "64", True, [64]):
        assert key in refusal(folder, {key: size})
    assert "config" in refusal(folder, {key: 1 << 24})


@pytest.mark.parametrize("tensor", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
@pytest.mark.parametrize("weights", [None, "int4"])
def test_weights_that_are_not_finite(tensor, weights, tmp_path):
    file = write_llama(tmp_path) / "model.safetensors"
    tensors = {name: values.copy() for name, values in load_file(file).items()}
    tensors[tensor].flat[-1] = np.nan
    save_file(tensors, file)
    assert f"{tensor} holds NaN" in refusal(tmp_path, weights=weights)


def test_a_context_past_the_last_position(tmp_path):
    assert "512" in refusal(write_gpt2(tmp_path), context=513)
