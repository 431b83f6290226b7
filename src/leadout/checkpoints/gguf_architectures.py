"""How the converters of llama.cpp and ollama name and rewrite each architecture's tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

from leadout.checkpoints import gguf_config as configs
from leadout.checkpoints.files import adapter_refusal, quoted
from leadout.checkpoints.gguf_keys import GgufKeys
from leadout.errors import LeadoutError

# llama.cpp treats these as end tokens whatever the metadata says, since many files name only one.
_END_OF_TURN = frozenset({
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>",
    "<end_of_turn>", "<end_of_utterance>", "<EOT>",
})  # fmt: skip
# Keys that change the arithmetic unless they are zero, and the feature that each turns on.
_FEATURES = MappingProxyType(
    {
        "expert_count": "a mixture of experts",
        "expert_shared_feed_forward_length": "a shared expert",
        "expert_group_count": "groups of experts",
        "expert_weights_scale": "scaled expert weights",
        "attention.max_alibi_bias": "ALiBi",
        "attention.clamp_kqv": "clamped attention",
        "attention.scale": "a custom attention scale",
        "attention.sliding_window": "a sliding window",
        "attention.temperature_scale": "queries that grow with the position",
        "attn_logit_softcapping": "capped attention scores",
        "rope.scaling.yarn_log_multiplier": "a YaRN multiplier",
        "nextn_predict_layers": "multi-token prediction layers",
    }
)


@dataclass(frozen=True)
class Architecture:
    model_type: str
    config: Callable[[GgufKeys, configs.Tensors], configs.Config]
    # From GGUF's name to Hugging Face's: of a module, to which .weight or .bias is added, or of a
    # whole tensor. {} stands for the layer.
    names: Mapping[str, str]
    features: tuple[str, ...] = ()  # the keys of _FEATURES that its config expresses
    interleaves_rotary_pairs: bool = False  # the rows of q and k were reordered
    adds_one_to_norms: bool = False
    unused_prefixes: tuple[str, ...] = ()  # ollama keeps image and sound encoders in the same file
    end_tokens: frozenset[str] = _END_OF_TURN


def _in_layers(names: Mapping[str, str]) -> dict[str, str]:
    return {f"blk.{{}}.{theirs}": f"model.layers.{{}}.{ours}" for theirs, ours in names.items()}


# Fused tensors (qkv_proj, in_proj_qkvz, in_proj_ba) and stacks of experts are split after renaming.
_ATTENTION = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_ATTENTION |= _in_layers(
    {
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_qkv": "self_attn.qkv_proj",
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
    }
)
_MLP = _in_layers({f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")})
_EXPERTS = _in_layers(
    {f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in ("gate", "up", "down", "gate_up")}
)
_HEAD_NORMS = _in_layers({"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"})
_POST_ATTENTION = _in_layers({"post_attention_norm": "post_attention_layernorm"})
_ROPE_FREQS = {"rope_freqs": "rope_freqs"}
_DENSE = _ATTENTION | _MLP
_QWEN_ROUTER = _in_layers({"ffn_gate_inp": "mlp.gate"})

_GEMMA3 = _DENSE | _HEAD_NORMS | _POST_ATTENTION
_GEMMA3 |= _in_layers(
    {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
)
_GEMMA4 = _GEMMA3 | _EXPERTS | _ROPE_FREQS
_GEMMA4 |= {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_GEMMA4 |= _in_layers(
    {
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "ffn_gate_inp.per_expert_scale": "router.per_expert_scale",  # ollama's
    }
)

_QWEN35 = _ATTENTION | _HEAD_NORMS | _POST_ATTENTION
_QWEN35 |= _in_layers(
    {
        "attn_gate": "linear_attn.in_proj_z",
        "attn_qkv_gate": "linear_attn.in_proj_qkvz",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_beta_alpha": "linear_attn.in_proj_ba",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_dt": "linear_attn.dt_bias",  # ollama's
    }
)
_QWEN35 |= {
    "blk.{}.nextn.eh_proj": "mtp.fc",
    "blk.{}.nextn.enorm": "mtp.pre_fc_norm_embedding",
    "blk.{}.nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "blk.{}.nextn.shared_head_norm": "mtp.norm",
    "blk.{}.nextn.embed_tokens": "mtp.embed_tokens",
    "blk.{}.nextn.shared_head_head": "mtp.lm_head",
}
_SHARED_EXPERT = _in_layers(
    {f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")}
    | {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"}
)

_GPT_OSS = _ATTENTION | _EXPERTS | _POST_ATTENTION
_GPT_OSS |= _in_layers({"ffn_gate_inp": "mlp.router", "attn_sinks.weight": "self_attn.sinks"})
# In ollama's files a fused stack alternates gate and up, so it must not be read as llama.cpp's.
_OLLAMA_GPT_OSS = {name: ours for name, ours in _GPT_OSS.items() if "gate_up" not in name}
_OLLAMA_GPT_OSS |= _in_layers({"attn_out": "self_attn.o_proj", "attn_sinks": "self_attn.sinks"})

_VISION = ("v.", "mm.")
_qwen35 = Architecture(
    "qwen3_5_text",
    configs.qwen35,
    _QWEN35 | _MLP,
    features=("nextn_predict_layers",),
    adds_one_to_norms=True,
    unused_prefixes=(*_VISION, "mtp."),  # ollama's own form of the head is read separately
)
_gpt_oss = Architecture(
    "gpt_oss",
    configs.gpt_oss,
    _GPT_OSS,
    features=("expert_count", "attention.sliding_window"),
    # In the Harmony format, <|end|> closes one message of several in the assistant's turn.
    end_tokens=frozenset({"<|return|>", "<|call|>", "<|endoftext|>"}),
)

# Keyed on general.architecture. Mistral is written as llama.
ARCHITECTURES = MappingProxyType(
    {
        "llama": Architecture(
            "llama", configs.llama_or_mistral, _DENSE | _ROPE_FREQS, interleaves_rotary_pairs=True
        ),
        "mistral3": Architecture(
            "ministral3",
            configs.mistral3,
            _DENSE | _ROPE_FREQS,
            features=("attention.temperature_scale", "rope.scaling.yarn_log_multiplier"),
            interleaves_rotary_pairs=True,
            unused_prefixes=_VISION,
        ),
        "smollm3": Architecture("smollm3", configs.smollm3, _DENSE, interleaves_rotary_pairs=True),
        "granite": Architecture(
            "granite",
            configs.granite,
            _DENSE,
            features=("attention.scale",),
            interleaves_rotary_pairs=True,
        ),
        "granitemoe": Architecture(
            "granitemoe",
            configs.granitemoe,
            _ATTENTION | _EXPERTS | _in_layers({"ffn_gate_inp": "block_sparse_moe.router.layer"}),
            features=("attention.scale", "expert_count"),
            interleaves_rotary_pairs=True,
        ),
        "qwen2": Architecture("qwen2", configs.llama, _DENSE),
        "qwen3": Architecture("qwen3", configs.llama, _DENSE | _HEAD_NORMS),
        "qwen3moe": Architecture(
            "qwen3_moe",
            configs.qwen3moe,
            _ATTENTION | _HEAD_NORMS | _EXPERTS | _QWEN_ROUTER,
            features=("expert_count",),
        ),
        "qwen35": _qwen35,
        "qwen35moe": replace(
            _qwen35,
            model_type="qwen3_5_moe_text",
            config=configs.qwen35moe,
            names=_QWEN35 | _EXPERTS | _QWEN_ROUTER | _SHARED_EXPERT,
            features=("nextn_predict_layers", "expert_count", "expert_shared_feed_forward_length"),
        ),
        "gemma3": Architecture(
            "gemma3_text",
            configs.gemma3,
            _GEMMA3,
            features=("attention.sliding_window",),
            adds_one_to_norms=True,
            unused_prefixes=_VISION,
        ),
        "gemma4": Architecture(
            "gemma4_text",
            configs.gemma4,
            _GEMMA4,
            features=("attention.sliding_window", "expert_count"),
            unused_prefixes=(*_VISION, "a.", "model.vision_tower."),
            end_tokens=frozenset({"<eos>", "<turn|>", "<|tool_response>"}),
        ),
        "gpt-oss": _gpt_oss,
        "gptoss": replace(_gpt_oss, names=_OLLAMA_GPT_OSS),
    }
)


def architecture_of(keys: GgufKeys, heads: Mapping[str, Architecture]) -> Architecture:
    """Refuses a file whose architecture, or a feature of it, is not supported."""
    if keys.metadata.get("general.type") == "adapter":
        raise adapter_refusal(keys.path)
    if (architecture := {**ARCHITECTURES, **heads}.get(keys.architecture)) is None:
        raise LeadoutError(
            f"{keys.path} has the unsupported GGUF architecture {quoted(keys.architecture)}; "
            f"use one of {', '.join(ARCHITECTURES)}, or the model's safetensors version"
        )
    for key, feature in _FEATURES.items():
        if keys.get(key) and key not in architecture.features:
            raise keys.unsupported(f"{feature} ({keys.architecture}.{key})")
    if not keys.get("attention.causal", True) and keys.architecture not in heads:
        raise keys.unsupported(f"bidirectional attention ({keys.architecture}.attention.causal)")
    return architecture
