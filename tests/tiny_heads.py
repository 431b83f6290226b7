"""Random EAGLE-3 heads for the tiny Llama, in the layouts that are published."""

import json

import numpy as np
from safetensors.numpy import save_file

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


def write_head(folder, speculators=False, more=None, **config):
    """Returns the tensors, under the authors' names. Token i of the head is the target's 2i + 1."""
    random = np.random.default_rng(0)
    shapes = SHAPES | ({"embed_tokens": (VOCABULARY, WIDTH)} if speculators else {})
    tensors = {
        f"{name}.weight": np.float32(
            random.normal(0, shape[1] ** -0.5, shape)
            if shape[1:]
            else random.uniform(0.5, 2, shape)
        )
        for name, shape in shapes.items()
    }
    tensors |= {"d2t": np.arange(TRIMMED) + 1, "t2d": np.arange(VOCABULARY) % 2 == 1} | (more or {})
    usual = LAYER | {"architectures": ["LlamaForCausalLM"]}
    if speculators:
        usual = {
            "architectures": ["Eagle3Speculator"],
            "auto_map": {"": "eagle3.Eagle3SpeculatorConfig"},
            "speculators_model_type": "eagle3",
            "norm_before_residual": True,
            "transformer_layer_config": LAYER,
        }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(usual | {"draft_vocab_size": TRIMMED} | config))
    layer = "layers.0" if speculators else "midlayer"
    stored = {name.replace("midlayer", layer): value for name, value in tensors.items()}
    save_file(stored, folder / "model.safetensors")
    return tensors
