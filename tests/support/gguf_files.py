"""Write GGUF files that llama.cpp loads: a Hugging Face folder, or random weights."""

import json
import math
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 - teaches NumPy the bfloat16 that safetensors asks it for
import numpy as np
from safetensors import safe_open

_CHUNK_ROWS = 1024
_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}  # where GGUF's name differs
_RANDOM_BLOCKS = 65521  # a prime, so that rows do not repeat in step with it


def write_gguf(folder: Path, out: Path, tensor_type="F32", quantize=gguf.quants.quantize) -> None:
    """Matrices take `tensor_type`; vectors stay F32, as in llama.cpp's own files."""
    config = _read_json(folder / "config.json")
    matrix_type = gguf.GGMLQuantizationType[tensor_type]
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    writer = gguf.GGUFWriter(out, architecture)
    writer.add_name(folder.name)
    kinds = gguf.LlamaFileType
    writer.add_file_type(kinds.__members__.get(f"MOSTLY_{tensor_type}", kinds.ALL_F32))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_config(writer, config)
    _add_tokenizer(writer, folder, config)
    if _rope(config)["rope_type"] == "llama3":
        divisors = [_llama3_divisors(config)]
        writer.add_tensor_info(
            "rope_freqs.weight", divisors[0].shape, np.float32, divisors[0].nbytes
        )
    else:
        divisors = []

    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[architecture.upper()], config["num_hidden_layers"]
    )
    tensors = []
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "numpy") as source:
            for name in source.keys():  # noqa: SIM118 - not a dict
                shape = source.get_slice(name).get_shape()
                kind = matrix_type if len(shape) == 2 else gguf.GGMLQuantizationType.F32
                size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
                gguf_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
                writer.add_tensor_info(gguf_name, shape, np.float32, size, raw_dtype=kind)
                tensors.append((file, name, kind))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for values in divisors:
        writer.write_tensor_data(values)
    for file, name, kind in tensors:
        with safe_open(file, "numpy") as source:  # reopened so that its pages are let go
            values = source.get_tensor(name)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            values = values.astype(np.float32) + 1
        if architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
            halves = values.reshape(-1, 2, _head_dim(config) // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        chunks = [
            quantize(values[row : row + _CHUNK_ROWS].astype(np.float32), kind)
            for row in range(0, len(values), _CHUNK_ROWS)
        ]
        writer.write_tensor_data(np.concatenate(chunks))
    writer.close()


def _read_json(path):
    return json.loads(path.read_text()) if path.exists() else {}


def _head_dim(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _rope(config):
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return {
        "rope_theta": config.get("rope_theta", 10000.0),
        "rope_type": rope.get("type", "default"),
        **rope,
    }


def _llama3_divisors(config):
    rope, head_dim = _rope(config), _head_dim(config)
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, head_dim, 2) / head_dim)
    turns = rope["original_max_position_embeddings"] / wavelengths
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    unscaled = np.clip((turns - low) / (high - low), 0, 1)
    return (1 / ((1 - unscaled) / rope["factor"] + unscaled)).astype(np.float32)


def _add_config(writer, config):
    heads, rope = config["num_attention_heads"], _rope(config)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads", heads))
    writer.add_key_length(_head_dim(config))
    writer.add_value_length(_head_dim(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(_head_dim(config))
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] not in ("default", "llama3"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if config["model_type"] == "gemma3_text":
        writer.add_sliding_window(config["sliding_window"])
        writer.add_rope_freq_base_swa(config["rope_local_base_freq"])
        if config["sliding_window_pattern"] != 6:
            writer.add_sliding_window_pattern(config["sliding_window_pattern"])
        if cap := config.get("final_logit_softcapping"):
            writer.add_final_logit_softcapping(cap)


def _add_tokenizer(writer, folder, config):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    settings = _read_json(folder / "tokenizer_config.json")
    tokens = [f"[PAD{index}]" for index in range(config["vocab_size"])]
    types = [gguf.TokenType.UNUSED] * len(tokens)
    for token, index in tokenizer["model"]["vocab"].items():
        tokens[index], types[index] = token, gguf.TokenType.NORMAL
    for added in tokenizer.get("added_tokens", ()):
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]], types[added["id"]] = added["content"], kind
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_add_bos_token(bool(settings.get("add_bos_token")))
    for role, add in (("bos", writer.add_bos_token_id), ("eos", writer.add_eos_token_id)):
        index = config.get(f"{role}_token_id")
        if index is not None:
            add(index[0] if isinstance(index, list) else index)
    template_file = folder / "chat_template.jinja"
    template = (
        template_file.read_text() if template_file.exists() else settings.get("chat_template")
    )
    if template:
        writer.add_chat_template(template)


def write_random_gguf(folder: Path, out: Path, mix: str = "Q8_0", **changes: object) -> None:
    """Random weights in BF16, Q8_0 or Q4_K_M, with `folder`'s tokenizer and changed config.

    Each matrix repeats one run of random blocks, so gigabytes take seconds.
    """
    config = _read_json(folder / "config.json") | changes
    writer = gguf.GGUFWriter(out, "llama")
    _add_config(writer, config)
    _add_tokenizer(writer, folder, config)
    shapes = {f"{name}.weight": shape for name, shape in _llama_shapes(config).items()}
    write_random_tensors(writer, shapes, mix, config["num_hidden_layers"])


def write_random_tensors(writer, shapes, mix, layers):
    """Finishes the file. Routers and small tensors are in F32, as quantizers leave them."""
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{mix}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    tensors, output = [], "output" if "output.weight" in shapes else "token_embd"
    for name, shape in shapes.items():
        role = "output" if name == f"{output}.weight" else name.removesuffix(".weight")
        is_exact = len(shape) == 1 or shape[-1] < 32 or role.endswith("ffn_gate_inp")
        kind = gguf.GGMLQuantizationType["F32" if is_exact else _mixed_type(mix, role, layers)]
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(name, shape, np.float32, size, raw_dtype=kind)
        tensors.append((name, shape, kind, size))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for name, shape, kind, size in tensors:
        if name.endswith(("ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight", "conv1d.weight")):
            # With ones here, every token would go to the same experts.
            writer.write_tensor_data(np.float32(random.normal(0, shape[-1] ** -0.5, shape)))
        elif kind.name == "F32":
            sign = -1 if name.endswith("ssm_a") else 1  # it holds -exp(A_log)
            writer.write_tensor_data(np.full(shape, sign, np.float32))
        else:
            writer.write_tensor_data(np.resize(_random_blocks(random, kind, shape[-1]), size))
    writer.close()


def _llama_shapes(config):
    width, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries = config["num_attention_heads"] * _head_dim(config)
    keys = config["num_key_value_heads"] * _head_dim(config)
    layer = {
        "attn_norm": (width,),
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
        "ffn_norm": (width,),
        "ffn_gate": (inner, width),
        "ffn_up": (inner, width),
        "ffn_down": (width, inner),
    }
    shapes = {"token_embd": (vocab, width), "output_norm": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["output"] = (vocab, width)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def _mixed_type(mix, name, layers):
    """llama.cpp's Q4_K_M gives six bits to the output, and to two matrices in half the layers."""
    if mix != "Q4_K_M":
        return mix
    if name.endswith(("attn_v", "ffn_down", "ffn_down_exps", "ffn_down_shexp")):
        layer, edge = int(name.split(".")[1]), layers // 8
        finer = layer < edge or layer >= 7 * layers // 8 or (layer - edge) % 3 == 2
        return "Q6_K" if finer else "Q4_K"
    if name.endswith("attn_qkv"):
        return "Q5_K"
    return "Q6_K" if name in ("output", "per_layer_token_embd") else "Q4_K"


def _random_blocks(random, kind, inputs):
    """Random bytes, but for each block's float scales: those give outputs of about unit size."""
    if kind.name == "BF16":
        return gguf.quants.quantize(
            np.float32(random.normal(0, inputs**-0.5, _RANDOM_BLOCKS)), kind
        )
    offset, scales = {
        "Q8_0": (0, [1 / 74]),
        "Q4_K": (0, [1 / 260, 7.5 / 260]),  # the minimum's scale centres the values on zero
        "Q5_K": (0, [1 / 530, 15.5 / 530]),
        "Q6_K": (208, [1 / 1370]),
    }[kind.name]
    blocks = random.integers(256, size=(_RANDOM_BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]), dtype="u1")
    halves = (np.array(scales) / inputs**0.5).astype(np.float16)
    blocks[:, offset : offset + halves.nbytes] = halves.view(np.uint8)
    return blocks


EMBEDDING = {"token_embd.weight": (np.ones((2, 256), np.float32), None)}


def write_bare(path, tensors=EMBEDDING, keys=(), architecture="llama", **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in {
        "embedding_length": 256,
        "attention.head_count": 4,
        "feed_forward_length": 256,
        "block_count": 1,
        "context_length": 64,
        "attention.layer_norm_rms_epsilon": 1e-5,
        **dict(keys),
    }.items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, (values, kind) in tensors.items():
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
