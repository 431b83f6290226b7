"""Heads with every weight random, for the tiny models, in the layouts that are published."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

KINDS = ("MTP", "assistant", "EAGLE-3", "DFlash", "DSpark", "DFlash2")
WIDTH, VOCABULARY, TRIMMED = 64, 300, 150
LAYER = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": 72,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "vocab_size": VOCABULARY,
}
SHAPES = {
    "fc": (WIDTH, 3 * WIDTH),
    "midlayer.hidden_norm": (WIDTH,),
    "midlayer.input_layernorm": (WIDTH,),
    "midlayer.post_attention_layernorm": (WIDTH,),
    "midlayer.self_attn.q_proj": (WIDTH, 2 * WIDTH),
    "midlayer.self_attn.k_proj": (32, 2 * WIDTH),
    "midlayer.self_attn.v_proj": (32, 2 * WIDTH),
    "midlayer.self_attn.o_proj": (WIDTH, WIDTH),
    "midlayer.mlp.gate_proj": (72, WIDTH),
    "midlayer.mlp.up_proj": (72, WIDTH),
    "midlayer.mlp.down_proj": (WIDTH, 72),
    "norm": (WIDTH,),
    "lm_head": (TRIMMED, WIDTH),
}


def _random(shapes):
    random = np.random.default_rng(0)
    return {
        f"{name}.weight": np.float32(
            random.normal(0, shape[1] ** -0.5, shape)
            if shape[1:]
            else random.uniform(0.5, 2, shape)
        )
        for name, shape in shapes.items()
    }


def _save(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _odd_tokens():
    """Token i of the head is the target's 2i + 1."""
    return {"d2t": np.arange(TRIMMED) + 1, "t2d": np.arange(VOCABULARY) % 2 == 1}


def write_head(folder, speculators=False, more=None, layer=None, **config):
    """An EAGLE-3 head. Returns the tensors, under the authors' names."""
    layer = LAYER | (layer or {})
    shapes = SHAPES | ({"embed_tokens": (VOCABULARY, WIDTH)} if speculators else {})
    if config.get("fc_norm"):
        shapes |= {f"fc_norm.{part}": (WIDTH,) for part in range(3)}
    if config.get("norm_before_fc"):
        shapes["input_norm"] = (3 * WIDTH,)
    if layer["model_type"] == "qwen3":
        shapes |= {f"midlayer.self_attn.{part}_norm": (16,) for part in "qk"}
    tensors = _random(shapes) | _odd_tokens() | (more or {})
    usual = layer | {"architectures": ["LlamaForCausalLM"]}
    if speculators:
        usual = {
            "architectures": ["Eagle3Speculator"],
            "auto_map": {"": "eagle3.Eagle3SpeculatorConfig"},
            "speculators_model_type": "eagle3",
            "norm_before_residual": True,
            "transformer_layer_config": layer,
        }
    prefix = "layers.0" if speculators else "midlayer"
    stored = {name.replace("midlayer", prefix): value for name, value in tensors.items()}
    _save(folder, usual | {"draft_vocab_size": TRIMMED} | config, stored)
    return tensors


BLOCK, MASK, RANK, BLOCK_READS = 5, 299, 32, [0, 3, 6]  # it reads the outputs of those layers
BLOCK_LAYERS = LAYER | {
    "model_type": "qwen3",
    "num_hidden_layers": 2,
    "head_dim": 32,
    "rope_theta": 1e4,
    "layer_types": ["full_attention"] * 2,
}
SLIDING = {
    "use_sliding_window": True,
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention"],
}
_OWN = {"mask_token_id": MASK, "target_layer_ids": BLOCK_READS}
_MARKOV = {
    "markov_rank": RANK,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}
DFLASH2 = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": RANK, "selector_top_k": 12}
_PLAIN = BLOCK_LAYERS | {"block_size": BLOCK, "num_target_layers": 8}
BLOCK_LAYOUTS = {
    "z-lab": _PLAIN
    | {
        "architectures": ["DFlashDraftModel"],
        "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
        "dflash_config": _OWN,
    },
    "DFlash2": _PLAIN | {"architectures": ["DFlash2DraftModel"], "dflash_config": _OWN | DFLASH2},
    "DeepSpec": _PLAIN | _OWN | _MARKOV | {"architectures": ["Qwen3DSparkModel"], "num_anchors": 1},
    "SpecForge": _PLAIN
    | {
        "architectures": ["DSparkDraftModel"],
        "dflash_config": _OWN | _MARKOV | {"projector_type": "dspark"},
    },
    "speculators": _MARKOV
    | {
        "architectures": ["DSparkSpeculator"],
        "speculators_model_type": "dspark",
        "transformer_layer_config": BLOCK_LAYERS,
        "aux_hidden_state_layer_ids": [layer + 1 for layer in BLOCK_READS],
        "mask_token_id": MASK,
        "block_size": BLOCK,
        "draft_vocab_size": TRIMMED,
        "sample_from_anchor": False,
    },
}


def write_block_head(folder, layout="z-lab", more=None, **changes):
    """DFlash or DFlash2 in z-lab's layout, and DSpark in the others. Returns the tensors."""
    config = BLOCK_LAYOUTS[layout] | changes
    count = config.get("draft_vocab_size", VOCABULARY)
    shapes = {"fc": (WIDTH, 3 * WIDTH), "hidden_norm": (WIDTH,), "norm": (WIDTH,)}
    for layer in range(2):
        parts = _queries_and_mlp(WIDTH, 32) | {"self_attn.k_norm": (32,)}
        parts |= {f"self_attn.{part}_proj": (64, WIDTH) for part in "kv"}
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in parts.items()}
    if layout in ("DeepSpec", "speculators"):
        shapes |= {"embed_tokens": (VOCABULARY, WIDTH), "lm_head": (count, WIDTH)}
    if "markov_rank" in str(config):
        shapes["markov_head.markov_w1"] = VOCABULARY, RANK
        shapes["markov_head.markov_w2"] = count, RANK
        shapes["confidence_head.proj"] = 1, WIDTH + RANK
    tensors = _random(shapes) | (_odd_tokens() if count == TRIMMED else {}) | (more or {})
    if layout == "DFlash2":
        tensors |= _dflash2_parts()
    if "markov_rank" in str(config):
        tensors["markov_head.markov_w1.weight"] *= RANK**0.5
        tensors["confidence_head.proj.bias"] = np.float32([2])
    _save(folder, config, tensors)
    return tensors


def _dflash2_parts():
    random, selector = np.random.default_rng(2), "candidate_selector"
    shapes = {
        f"{selector}.{side}_codebook": (VOCABULARY, RANK) for side in ("predecessor", "successor")
    }
    shapes[f"{selector}.hidden_projection.weight"] = RANK, WIDTH
    for name in (f"layers.{n}.{part}_conv" for n in range(2) for part in ("attention", "mlp")):
        shapes[f"{name}.base_kernel"] = 2, 2, WIDTH
        shapes[f"{name}.kernel_projection.weight"] = 2 * 2 * WIDTH // 8, WIDTH
    return {
        name: np.float32(random.normal(0, 0.05 if "projection" in name else 0.6, shape))
        for name, shape in shapes.items()
    }


def _queries_and_mlp(width, head_size):
    return {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (4 * head_size, width),
        "self_attn.q_norm": (head_size,),
        "self_attn.o_proj": (width, 4 * head_size),
        "mlp.gate_proj": (72, width),
        "mlp.up_proj": (72, width),
        "mlp.down_proj": (width, 72),
    }


def write_assistant(folder, target, clustered=True, **changes):
    """For the tiny Gemma 4 in the folder `target`."""
    kinds, width = ["sliding_attention", "sliding_attention", "full_attention"], 32
    text = json.loads((target / "config.json").read_text()) | {
        "hidden_size": width,
        "intermediate_size": 72,
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 3,
        "layer_types": kinds,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "enable_moe_block": False,
        "use_double_wide_mlp": False,
        "final_logit_softcapping": None,
    }
    for key in ("architectures", "num_experts", "top_k_experts", "moe_intermediate_size"):
        text.pop(key, None)
    shapes = {"model.embed_tokens": (VOCABULARY, width), "model.norm": (width,)}
    shapes |= {"pre_projection": (width, 2 * WIDTH), "post_projection": (WIDTH, width)}
    for layer, kind in enumerate(kinds):
        parts = _queries_and_mlp(width, 64 if kind == "full_attention" else 32)
        parts |= {f"{side}_feedforward_layernorm": (width,) for side in ("pre", "post")}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in parts.items()}
    tensors = _random(shapes | ({"masked_embedding.centroids": (6, width)} if clustered else {}))
    for layer in range(3):
        tensors[f"model.layers.{layer}.layer_scalar"] = np.float32([0.7 + layer / 10])
        tensors[f"model.layers.{layer}.self_attn.q_norm.weight"] *= 0.2  # scores are not scaled
    if clustered:
        order = np.random.default_rng(1).permutation(VOCABULARY)
        tensors["masked_embedding.token_ordering"] = order
    config = {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": WIDTH,
        "use_ordered_embeddings": clustered,
        "num_centroids": 6,
        "centroid_intermediate_top_k": 4,
        "tie_word_embeddings": True,
        "text_config": text,
    }
    _save(folder, config | changes, tensors)
    return folder


def write_every_head(root, deep, qwen, gemma):
    """By the kind of head, a target and its draft. `deep` is a Llama of eight layers."""
    write_head(root / "eagle3")
    write_block_head(root / "dflash")
    write_block_head(root / "dspark", "DeepSpec")
    # With few candidates, a random head would hardly ever draft an accepted token.
    wide = BLOCK_LAYOUTS["DFlash2"]["dflash_config"] | {"selector_top_k": 250}
    write_block_head(root / "dflash2", "DFlash2", dflash_config=wide)
    return {
        "MTP": (qwen, "auto"),
        "assistant": (gemma, write_assistant(root / "assistant", gemma)),
        "EAGLE-3": (deep, root / "eagle3"),
        "DFlash": (deep, root / "dflash"),
        "DFlash2": (deep, root / "dflash2"),
        "DSpark": (deep, root / "dspark"),
    }


def move_mtp_head(folder, name="mtp.safetensors"):
    """Takes the head out of a Qwen3.5's weights, and puts it in a side file."""
    tensors = {k: v.copy() for k, v in load_file(folder / "model.safetensors").items()}
    save_file({k: tensors.pop(k) for k in [*tensors] if k.startswith("mtp.")}, folder / name)
    save_file(tensors, folder / "model.safetensors")
    return folder / name
