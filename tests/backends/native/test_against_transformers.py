"""Logits and greedy tokens equal those of transformers in float32."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers

from leadout.backends.native.architectures import ARCHITECTURES
from leadout.backends.native.config import Config
from leadout.checkpoints import open_checkpoint
from leadout.checkpoints.multimodal import unwrapped
from leadout.checkpoints.spellings import published_config
from tests.support.passes import TOKENS, chain, load, logits
from tests.support.tiny_models import (
    write_gemma3,
    write_gpt2,
    write_llama,
    write_mistral,
    write_multimodal_gemma3,
    write_qwen2,
    write_qwen3,
    write_t5,
)
from tests.support.tiny_recent_models import RECENT, wrap_as_multimodal

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
STRETCHED = {"rope_type": "linear", "factor": 8.0}
TINY = {
    "llama": (write_llama, {}),
    "llama-tied": (write_llama, {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "llama-biases": (write_llama, {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "llama-odd": (write_llama, {"hidden_size": 76, "head_dim": 38, "num_key_value_heads": 1}),
    "llama-bf16": (write_llama, {"dtype": "BF16"}),
    "llama3-rope": (write_llama, {"rope_scaling": LLAMA3_ROPE, "rope_theta": 500.0}),
    "linear-rope": (write_llama, {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "mistral": (write_mistral, {}),
    "mistral-nemo": (write_mistral, {"sliding_window": None, "head_dim": 8}),
    "qwen2": (write_qwen2, {"tie_word_embeddings": True, "max_window_layers": 1}),
    "qwen2-windows": (write_qwen2, {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen2-yarn": (write_qwen2, {"rope_scaling": YARN, "rope_theta": 1e4}),
    "qwen3": (write_qwen3, {"dtype": "BF16", "head_dim": 38}),
    "qwen3-yarn": (write_qwen3, {"rope_scaling": YARN | {"attention_factor": 0.9, "beta_fast": 4}}),
    "gemma3": (write_gemma3, {"num_key_value_heads": 1, "query_pre_attn_scalar": 20}),
    "gemma3-listed": (
        write_gemma3,
        {
            "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
            "sliding_window": 3,
            "rope_local_base_freq": 300.0,
            "final_logit_softcapping": 5.0,
        },
    ),
    "gemma3-multimodal": (write_multimodal_gemma3, {"rope_scaling": STRETCHED}),
    "gpt2": (write_gpt2, {}),
    "gpt2-odd": (write_gpt2, {"n_embd": 75, "n_head": 5, "n_inner": 99, "dtype": "F16"}),
    "gpt2-untied": (write_gpt2, {"tie_word_embeddings": False, "scale_attn_weights": False}),
    "gpt2-layer-scale": (write_gpt2, {"scale_attn_by_inverse_layer_idx": True}),
    "t5-gated": (write_t5, {"num_decoder_layers": 3}),
    "t5-relu": (write_t5, {"feed_forward_proj": "relu", "tie_word_embeddings": True, "d_kv": 13}),
    "t5-near": (
        write_t5,
        {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 20},
    ),
    **{name: (write, {}) for name, write in RECENT.items() if "mxfp4" not in name},
    "granitemoe-one": (RECENT["granitemoe"], {"num_experts_per_tok": 1, "intermediate_size": 44}),
    "qwen3_moe-mixed": (
        RECENT["qwen3_moe"],
        {"mlp_only_layers": [0], "norm_topk_prob": False, "num_experts": 37},
    ),
    "smollm3-windows": (RECENT["smollm3"], {"use_sliding_window": True, "sliding_window": 9}),
    "qwen3_5-odd": (
        RECENT["qwen3_5"],
        {"linear_key_head_dim": 14, "linear_value_head_dim": 38, "attention_bias": True}
        | {"linear_conv_kernel_dim": 3},
    ),
    **{
        f"{name}-multimodal": (
            lambda folder, w=RECENT[name]: wrap_as_multimodal(w(folder, pad_token_id=0)),
            {},
        )
        for name in ("qwen3_5", "gemma4", "ministral3")
    },
}


@pytest.fixture(autouse=True)
def one_torch_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


def load_oracle(name):
    config = transformers.AutoConfig.from_pretrained(name)
    has_encoder = config.is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    if config.model_type == "mistral3":
        kind = transformers.AutoModelForImageTextToText
    if hasattr(config, "quantization_config"):
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    return kind.from_pretrained(name, **options).float()


def assert_matches(name, oracle, source, tokens, tolerance):
    """Continues `tokens` greedily. The oracle must then choose each of the same tokens."""
    model, tokens = load(name, cache="f32"), [*tokens]
    cache = model.new_cache(source)
    rows = [*model.forward([chain(cache, tokens)])]
    for _ in range(12):
        tokens.append(int(rows[-1].argmax()))
        rows += [*model.forward([chain(cache, tokens[-1:])])]
    if oracle.config.is_encoder_decoder:
        output = oracle(torch.tensor([source]), decoder_input_ids=torch.tensor([tokens]))
    else:
        output = oracle(torch.tensor([tokens]))
    expected = output.logits[0].numpy()
    np.testing.assert_allclose(rows, expected, rtol=0, atol=tolerance)
    assert tokens[-12:] == expected[-13:-1].argmax(axis=1).tolist()


@pytest.mark.parametrize("case", TINY)
def test_tiny_models_as_written_and_as_transformers_saves_them_in_shards(case, tmp_path):
    write, config = TINY[case]
    folder = write(tmp_path / "written", **config)
    oracle = load_oracle(folder)
    oracle.save_pretrained(tmp_path / "saved", max_shard_size="100KB")
    assert (tmp_path / "saved" / "model.safetensors.index.json").exists()
    for name in (folder, tmp_path / "saved"):
        # 150 tokens reach past T5's last bucket of distances.
        assert_matches(name, oracle, TOKENS[50:], TOKENS[:150], tolerance=3e-4)


def test_experts_in_mxfp4_differ_only_by_the_rounding_of_their_activations(tmp_path):
    folder = RECENT["gpt_oss_mxfp4"](tmp_path)
    model, tokens = load(folder, cache="f32"), TOKENS[:150]
    rows = model.forward([chain(model.new_cache(()), tokens)])
    expected = load_oracle(folder)(torch.tensor([tokens])).logits[0].numpy()
    errors = np.linalg.norm(rows - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.median(errors) < 0.02
    assert errors.max() < 0.06


@pytest.mark.parametrize("write", [write_llama, write_gpt2, write_t5])
def test_a_stored_output_layer_that_differs_overrides_a_config_that_ties_it(write, tmp_path):
    path = write(tmp_path, tie_word_embeddings=False) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": True}))
    assert_matches(tmp_path, load_oracle(tmp_path), TOKENS[50:], TOKENS[:20], tolerance=3e-4)


SIZES = {"vocab_size": 300, "hidden_size": 1024, "intermediate_size": 64}
SIZES |= {"num_hidden_layers": 34, "num_attention_heads": 16}


@pytest.mark.parametrize(
    "values",
    [
        {"model_type": "mistral", **SIZES},
        {"model_type": "qwen2", "num_key_value_heads": 2, "use_sliding_window": True, **SIZES},
        {"model_type": "qwen3", "num_key_value_heads": 2, **SIZES},
        *(
            {"model_type": kind, **SIZES}
            for kind in ARCHITECTURES
            if kind.startswith(("gemma4", "gpt_oss", "granite", "ministral", "qwen3_", "smollm"))
        ),
        # All that Gemma 3 4B's config says of its text model.
        {
            "model_type": "gemma3",
            "text_config": {
                "hidden_size": 2560,
                "intermediate_size": 10240,
                "num_hidden_layers": 34,
                "rope_scaling": STRETCHED,
                "sliding_window": 1024,
            },
        },
    ],
    ids=lambda values: values["model_type"],
)
def test_what_a_config_leaves_out_is_filled_in_as_transformers_does(values):
    def read(config):
        config = published_config(unwrapped(config))
        plan = ARCHITECTURES[config["model_type"]](Config(config, "model"))
        return vars(plan) | {"windows": [plan.windows.of(layer) for layer in range(34)]}

    filled = transformers.AutoConfig.for_model(**copy.deepcopy(values))
    assert read(values) == read(filled.to_dict())


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "distilbert/distilgpt2",
        "google/flan-t5-small",
        "google-t5/t5-small",
    ],
)
def test_real_models(name):
    text = "translate English to German: In 1969, two people walked on the Moon, and then"
    prompt = open_checkpoint(name).tokenizer().encode(text)
    oracle = load_oracle(name)
    start = [0] if oracle.config.is_encoder_decoder else prompt
    assert_matches(name, oracle, prompt, start, tolerance=1e-3)


@pytest.mark.parametrize("write", [write_llama, write_gpt2, write_t5])
def test_cheaper_formats_stay_close_to_float32(write, tmp_path):
    exact = logits(load(write(tmp_path), cache="f32"), TOKENS)
    for weights, most in ((None, 0.002), ("int8", 0.04), ("int4", 0.35)):
        error = logits(load(tmp_path, weights=weights), TOKENS) - exact
        assert 0 < error.std() < most * exact.std()
