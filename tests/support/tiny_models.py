"""Tiny random models, saved as Hugging Face folders with a tokenizer (vocab 300, eos 2).

Their output is varied, depends on the context and rarely ends. With the same `seed`,
`noise=0.05` (0.12 for GPT-2) gives a draft whose greedy token agrees about two times in three.
Keyword arguments override the config.
"""

import json
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.tiny_tokenizer import SPECIAL_TOKENS, write_tokenizer

DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
LOGIT_SPREAD = 2.5


class _Tensors(dict):
    def __init__(self, seed, noise):
        """`seed` is a number, or a RandomState for weights that no NumPy release may change."""
        is_frozen = isinstance(seed, np.random.RandomState)
        self._random, self._noise = seed if is_frozen else np.random.default_rng(seed), noise

    def draw(self, name, *shape, scale=1.0, mean=0.0):
        base, disturbance = self._random.standard_normal((2, *shape))
        self[name] = mean + scale * (base + self._noise * disturbance)

    def linear(self, name, outputs, inputs, gain=1.0, bias=False):
        self.draw(f"{name}.weight", outputs, inputs, scale=gain / inputs**0.5)
        if bias:
            self.draw(f"{name}.bias", outputs, scale=0.1)

    def norm(self, name, width, bias=False):
        self.draw(f"{name}.weight", width, scale=0.1, mean=1)
        if bias:
            self.draw(f"{name}.bias", width, scale=0.1)

    def tokens(self, name, vocab_size, width):
        self.linear(name, vocab_size, width, LOGIT_SPREAD)
        self[f"{name}.weight"][: len(SPECIAL_TOKENS)] *= 0.1  # so that they are rarely chosen

    def save(self, folder, config, dtype):
        folder = Path(folder)
        write_tokenizer(folder, config["vocab_size"])
        (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
        arrays = {name: np.ascontiguousarray(x.astype(DTYPES[dtype])) for name, x in self.items()}
        save_file(arrays, folder / "model.safetensors", {"format": "pt"})
        return folder


def write_llama(folder, *, seed=0, noise=0.0, dtype="F32", **config) -> Path:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 300,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | config
    width, inner = config["hidden_size"], config["intermediate_size"]
    head_size = config.get("head_dim") or width // config["num_attention_heads"]
    queries, keys = (config[f"num_{n}_heads"] * head_size for n in ("attention", "key_value"))
    attention = {"q": (queries, width), "k": (keys, width), "v": (keys, width)}
    attention["o"] = width, queries
    mlp = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}

    kind = config["model_type"]
    biased = "qkv" if kind == "qwen2" else "qkvo" if config.get("attention_bias") else ""

    tensors = _Tensors(seed, noise)
    tensors.tokens("model.embed_tokens", config["vocab_size"], width)
    if not config["tie_word_embeddings"]:
        tensors.tokens("lm_head", config["vocab_size"], width)
    tensors.norm("model.norm", width)
    for layer in range(config["num_hidden_layers"]):
        name = f"model.layers.{layer}"
        tensors.norm(f"{name}.input_layernorm", width)
        tensors.norm(f"{name}.post_attention_layernorm", width)
        for part, shape in attention.items():
            tensors.linear(f"{name}.self_attn.{part}_proj", *shape, bias=part in biased)
        for part, shape in mlp.items():
            tensors.linear(f"{name}.mlp.{part}_proj", *shape, bias=config.get("mlp_bias"))
        for part in "qk" if kind in ("qwen3", "gemma3_text") else "":
            tensors.norm(f"{name}.self_attn.{part}_norm", head_size)
        for part in ("pre", "post") if kind == "gemma3_text" else ():
            tensors.norm(f"{name}.{part}_feedforward_layernorm", width)
    if kind == "gemma3_text":
        for name in tensors:
            # Its norms are stored less one. The layers must outweigh the scaled embedding.
            if name.endswith("norm.weight"):
                tensors[name] = tensors[name] * (8 if ".post_" in name else 1) - 1
    return tensors.save(folder, config, dtype)


def _variant(model_type, architecture, **usual):
    names = {"model_type": model_type, "architectures": [architecture]}
    return partial(write_llama, **names, **usual)


write_mistral = _variant("mistral", "MistralForCausalLM", sliding_window=40)
write_qwen2 = _variant(
    "qwen2", "Qwen2ForCausalLM", rope_theta=1e6, sliding_window=40, use_sliding_window=False
)
write_qwen3 = _variant("qwen3", "Qwen3ForCausalLM", rope_theta=1e6, head_dim=32)
write_gemma3 = _variant(
    "gemma3_text",
    "Gemma3ForCausalLM",
    head_dim=32,
    query_pre_attn_scalar=32,
    num_hidden_layers=3,
    sliding_window=40,
    sliding_window_pattern=2,
    rope_theta=1e6,
    rope_local_base_freq=1e4,
    tie_word_embeddings=True,
)


def write_multimodal_gemma3(folder, **config) -> Path:
    """Laid out as Google's are, but for a vision tower of one tensor."""
    folder = write_gemma3(folder, **config)
    text = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    del text["architectures"], text["tie_word_embeddings"]
    vision = {"model_type": "siglip_vision_model", "image_size": 28, "patch_size": 14}
    vision |= {"hidden_size": 64, "intermediate_size": 96, "vision_use_head": False}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "eos_token_id": text.pop("eos_token_id"),
        "mm_tokens_per_image": 4,
        "text_config": text,
        "vision_config": vision,
    }
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    file = folder / "model.safetensors"
    tensors = {f"language_model.{name}": x.copy() for name, x in load_file(file).items()}
    tensors["vision_tower.vision_model.post_layernorm.weight"] = np.ones(64, np.float32)
    tensors["multi_modal_projector.mm_input_projection_weight"] = np.ones(
        (64, text["hidden_size"]), np.float32
    )
    save_file(tensors, file, {"format": "pt"})
    return folder


def write_gpt2(folder, *, seed=0, noise=0.0, dtype="F32", **config) -> Path:
    config = {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "vocab_size": 300,
        "n_embd": 64,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 512,
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | config
    width = config["n_embd"]
    inner = config.get("n_inner") or 4 * width
    layers = {
        "attn.c_attn": (3 * width, width, 1),
        "attn.c_proj": (width, width, 1),
        "mlp.c_fc": (inner, width, 1),
        "mlp.c_proj": (width, inner, 3),  # outweighs the embedding, which would echo the token
    }

    tensors = _Tensors(seed, noise)
    tensors.tokens("transformer.wte", config["vocab_size"], width)
    if not config.get("tie_word_embeddings", True):
        tensors.tokens("lm_head", config["vocab_size"], width)
    tensors.linear("transformer.wpe", config["n_positions"], width, LOGIT_SPREAD)
    tensors.norm("transformer.ln_f", width, bias=True)
    for layer in range(config["n_layer"]):
        name = f"transformer.h.{layer}"
        tensors.norm(f"{name}.ln_1", width, bias=True)
        tensors.norm(f"{name}.ln_2", width, bias=True)
        for part, shape in layers.items():
            tensors.linear(f"{name}.{part}", *shape, bias=True)
            tensors[f"{name}.{part}.weight"] = tensors[f"{name}.{part}.weight"].T
    return tensors.save(folder, config, dtype)


def write_t5(folder, *, seed=0, noise=0.0, dtype="F32", **config) -> Path:
    config = {
        "architectures": ["T5ForConditionalGeneration"],
        "model_type": "t5",
        "is_encoder_decoder": True,
        "vocab_size": 300,
        "d_model": 64,
        "d_ff": 128,
        "d_kv": 16,
        "num_heads": 4,
        "num_layers": 2,
        "relative_attention_num_buckets": 32,
        "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": False,
        "decoder_start_token_id": 0,
        "pad_token_id": 0,
        "eos_token_id": 2,
    } | config
    width, inner, heads = config["d_model"], config["d_ff"], config["num_heads"]
    head_size, gated = config["d_kv"], config["feed_forward_proj"].startswith("gated")
    stacks = {
        "encoder": (config["num_layers"], ["SelfAttention"]),
        "decoder": (
            config.get("num_decoder_layers") or config["num_layers"],
            ["SelfAttention", "EncDecAttention"],
        ),
    }

    tensors = _Tensors(seed, noise)
    tensors.tokens("shared", config["vocab_size"], width)
    if not config["tie_word_embeddings"]:
        tensors.tokens("lm_head", config["vocab_size"], width)
    for stack, (layers, attentions) in stacks.items():
        tensors.norm(f"{stack}.final_layer_norm", width)
        bias = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        tensors.draw(bias, config["relative_attention_num_buckets"], heads)
        for layer in range(layers):
            name = f"{stack}.block.{layer}.layer"
            for index, attention in enumerate(attentions):
                tensors.norm(f"{name}.{index}.layer_norm", width)
                prefix = f"{name}.{index}.{attention}"
                for part, gain in (("q", head_size**-0.5), ("k", 1), ("v", 1)):
                    tensors.linear(f"{prefix}.{part}", heads * head_size, width, gain)
                tensors.linear(f"{prefix}.o", width, heads * head_size, 0.3)
            name += f".{len(attentions)}"
            tensors.norm(f"{name}.layer_norm", width)
            for part in ("wi_0", "wi_1") if gated else ("wi",):
                tensors.linear(f"{name}.DenseReluDense.{part}", inner, width)
            tensors.linear(f"{name}.DenseReluDense.wo", width, inner)
    return tensors.save(folder, config, dtype)
