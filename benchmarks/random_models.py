"""Q4_K_M files of random weights in the shapes of published models. A pass costs the same whatever
the weights are, so these measure speed where the real ones are not at hand."""

from pathlib import Path
from typing import Any

from benchmarks.peers.conversion import kept, model_folder
from tests.support.gguf_files import write_random_tensors
from tests.support.gguf_recent_files import ARCHITECTURES, start_gguf

Shapes = dict[str, tuple[int, ...]]

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # padded to each vocabulary's size
COMMON = {"hidden_size": 2560, "head_dim": 256, "rms_norm_eps": 1e-6}
COMMON |= {"max_position_embeddings": 8192, "bos_token_id": 1, "eos_token_id": 2}
CONFIGS: dict[str, dict[str, Any]] = {
    "Qwen3.5-4B": COMMON
    | {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "intermediate_size": 9216,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
        },
    },
    "Gemma-4-E4B": COMMON
    | {
        "model_type": "gemma4_text",
        "vocab_size": 262144,
        "intermediate_size": 10240,
        "num_hidden_layers": 42,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "global_head_dim": 512,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 7,
        "sliding_window": 512,
        "num_kv_shared_layers": 18,
        "hidden_size_per_layer_input": 256,
        "use_double_wide_mlp": False,
        "final_logit_softcapping": 30.0,
        "rope_parameters": {
            "full_attention": {"rope_theta": 1e6},
            "sliding_attention": {"rope_theta": 1e4},
        },
    },
}


def random_model(name: str, work: Path) -> Path:
    def write(out: Path) -> None:
        write_random_model(CONFIGS[name], model_folder(TOKENIZER), out)

    return kept(work / f"random-{name}-Q4_K_M.gguf", write)


def write_random_model(config: dict[str, Any], tokenizer: Path, out: Path) -> None:
    """A Qwen3.5, with or without experts, or a Gemma 4."""
    architecture = ARCHITECTURES[config["model_type"]]
    writer, width = start_gguf(tokenizer, out, config, architecture), config["hidden_size"]
    shapes: Shapes = {"token_embd": (config["vocab_size"], width), "output_norm": (width,)}
    if not config.get("tie_word_embeddings", True):
        shapes["output"] = shapes["token_embd"]
    if architecture == "gemma4":
        shapes |= _gemma(config)
    else:
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        shapes |= _qwen(config)
    named = {n if n.endswith((".bias", "ssm_a")) else f"{n}.weight": s for n, s in shapes.items()}
    write_random_tensors(writer, named, "Q4_K_M", config["num_hidden_layers"])


def _feed_forward(config: dict[str, Any]) -> Shapes:
    width = config["hidden_size"]

    def block(suffix: str, inner: int, *stacked: int) -> Shapes:
        sides = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        return {f"ffn_{part}{suffix}": (*stacked, *shape) for part, shape in sides.items()}

    if not (experts := config.get("num_experts")):
        return block("", config["intermediate_size"])
    shapes: Shapes = {"ffn_gate_inp": (experts, width), "ffn_gate_inp_shexp": (width,)}
    shapes |= block("_exps", config["moe_intermediate_size"], experts)
    return shapes | block("_shexp", config["shared_expert_intermediate_size"])


def _layer(config: dict[str, Any], head_size: int | None, gated: bool = False) -> Shapes:
    width = config["hidden_size"]
    shapes: Shapes = {"attn_norm": (width,), "post_attention_norm": (width,)}
    shapes |= _feed_forward(config)
    if head_size:
        queries, keys = (config[f"num_{n}_heads"] * head_size for n in ("attention", "key_value"))
        shapes |= {"attn_q": (queries * (1 + gated), width), "attn_output": (width, queries)}
        shapes |= {"attn_k": (keys, width), "attn_v": (keys, width)}
        shapes |= {"attn_q_norm": (head_size,), "attn_k_norm": (head_size,)}
    return shapes


def _qwen(config: dict[str, Any]) -> Shapes:
    width, heads, size = config["hidden_size"], config["linear_num_value_heads"], 128
    channels = (2 * config["linear_num_key_heads"] + heads) * size
    recurrent = _layer(config, None) | {
        "attn_qkv": (channels, width),
        "attn_gate": (heads * size, width),
        "ssm_conv1d": (channels, config["linear_conv_kernel_dim"]),
        "ssm_alpha": (heads, width),
        "ssm_beta": (heads, width),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads,),
        "ssm_norm": (size,),
        "ssm_out": (width, heads * size),
    }
    full = _layer(config, config["head_dim"], gated=True)
    head = full | {"nextn.eh_proj": (width, 2 * width)}
    head |= {f"nextn.{name}": (width,) for name in ("enorm", "hnorm", "shared_head_norm")}
    layers = [full if kind == "full_attention" else recurrent for kind in config["layer_types"]]
    return _numbered([*layers, head])


def _gemma(config: dict[str, Any]) -> Shapes:
    width, own = config["hidden_size"], config["hidden_size_per_layer_input"]
    more: Shapes = {"inp_gate": (own, width), "proj": (width, own), "layer_output_scale": (1,)}
    more |= dict.fromkeys(("ffn_norm", "post_ffw_norm", "post_norm"), (width,))
    sizes = {"full_attention": config["global_head_dim"], "sliding_attention": config["head_dim"]}
    layers = [_layer(config, sizes[kind]) | more for kind in config["layer_types"]]
    return _numbered(layers) | {
        "per_layer_token_embd": (config["vocab_size"], own * len(layers)),
        "per_layer_model_proj": (own * len(layers), width),
        "per_layer_proj_norm": (own,),
        "rope_freqs": (config["global_head_dim"] // 2,),
    }


def _numbered(layers: list[Shapes]) -> Shapes:
    return {
        f"blk.{n}.{name}": shape for n, each in enumerate(layers) for name, shape in each.items()
    }
