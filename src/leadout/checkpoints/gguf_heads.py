"""Heads in GGUF files of their own, under their publishers' names and configs."""

from types import MappingProxyType

from leadout.checkpoints import gguf_config as configs
from leadout.checkpoints.files import damaged
from leadout.checkpoints.gguf_architectures import ARCHITECTURES, Architecture
from leadout.checkpoints.gguf_config import Config, Tensors
from leadout.checkpoints.gguf_keys import GgufKeys
from leadout.checkpoints.tensors import TensorEntry

_DFLASH2_KEYS = "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"


def _assistant(keys: GgufKeys, tensors: Tensors) -> Config:
    """The converter leaves out the clusters of the output layer."""
    text = configs.gemma4(keys, tensors) | {"use_double_wide_mlp": False}
    return {"text_config": text, "backbone_hidden_size": keys.count("embedding_length_out")}


def _eagle3(keys: GgufKeys, tensors: Tensors) -> Config:
    return _layers(keys, tensors) | {
        "eagle_aux_hidden_state_layer_ids": keys.get("target_layers"),
        "target_hidden_size": keys.get("target_hidden_size"),
        "norm_before_residual": keys.get("norm_before_residual"),
        "norm_before_fc": keys.get("norm_before_fc"),
    }


def _dflash(keys: GgufKeys, tensors: Tensors) -> Config:
    if keys.get("attention.value_scale"):
        raise keys.unsupported("scaled attention values (dflash.attention.value_scale)")
    config = _layers(keys, tensors)
    if keys.get("attention.sliding_window"):
        sliding = keys.per_layer("attention.sliding_window_pattern")
        config["sliding_window"] = keys.count("attention.sliding_window")
        config["layer_types"] = ["sliding_attention" if on else "full_attention" for on in sliding]
    rank = _last_side(tensors.get("markov_head.markov_w1.weight"))
    confidence_inputs = _last_side(tensors.get("confidence_head.proj.weight"))
    config["dflash_config"] = {
        "aux_hidden_state_layer_ids": keys.get("target_layers"),
        "block_size": keys.count("block_size"),
        "mask_token_id": keys.token_id("mask"),
        "sample_from_anchor": keys.get("sample_from_anchor", rank > 0),
        "markov_rank": rank,
        "confidence_head_with_markov": confidence_inputs > config["hidden_size"],
        "causal": keys.get("attention.causal"),
        "input_embedding_scale": keys.get("embedding_scale"),
        "output_multiplier": keys.get("logit_scale"),
        "final_logit_softcapping": keys.get("final_logit_softcapping"),
        **{key: keys.get(key) for key in _DFLASH2_KEYS},
    }
    return config


def _layers(keys: GgufKeys, tensors: Tensors) -> Config:
    """A head may borrow its target's embeddings, and then the tokenizer gives their number."""
    if (table := tensors.get("embed_tokens.weight")) is None:
        tokens = keys.metadata.get("tokenizer.ggml.tokens")
        if not isinstance(tokens, list):
            raise damaged(keys.path, "it has neither token_embd.weight nor a tokenizer")
        table = TensorEntry("", keys.path, "", (len(tokens), 0), 0, 0)
    config = configs.llama(keys, {**tensors, "model.embed_tokens.weight": table})
    own_size = _last_side(tensors.get("d2t"))
    return config | {"draft_vocab_size": own_size or config["vocab_size"], "d2t_holds_ids": True}


def _last_side(entry: TensorEntry | None) -> int:
    return entry.shape[-1] if entry and entry.shape else 0


def _without_prefix(architecture: str) -> dict[str, str]:
    names = ARCHITECTURES[architecture].names
    shared = {"fc": "fc", "d2t": "d2t"}
    return {theirs: ours.removeprefix("model.") for theirs, ours in names.items()} | shared


_PROJECTIONS = {f"nextn.{side}_projection": f"{side}_projection" for side in ("pre", "post")}
_DSPARK = {f"markov_w{n}": f"markov_head.markov_w{n}" for n in (1, 2)}
_DSPARK["conf_proj"] = "confidence_head.proj"
_DFLASH2 = {
    "blk.{}.attn_conv_base": "layers.{}.attention_conv.base_kernel",
    "blk.{}.attn_conv_proj": "layers.{}.attention_conv.kernel_projection",
    "blk.{}.ffn_conv_base": "layers.{}.mlp_conv.base_kernel",
    "blk.{}.ffn_conv_proj": "layers.{}.mlp_conv.kernel_projection",
    "selector_predecessor": "candidate_selector.predecessor_codebook",
    "selector_successor": "candidate_selector.successor_codebook",
    "selector_hidden": "candidate_selector.hidden_projection",
}

# Keyed on general.architecture. A multi-token prediction head has that of its model.
HEADS = MappingProxyType(
    {
        "gemma4-assistant": Architecture(
            "gemma4_assistant",
            _assistant,
            {**ARCHITECTURES["gemma4"].names, **_PROJECTIONS},
            features=("attention.sliding_window", "nextn_predict_layers"),
            unused_prefixes=("masked_embd_",),
        ),
        "eagle3": Architecture(
            "llama",
            _eagle3,
            _without_prefix("llama")
            | {"blk.{}.attn_norm_2": "layers.{}.hidden_norm", "enc.output_norm": "input_norm"},
            interleaves_rotary_pairs=True,
        ),
        "dflash": Architecture(
            "qwen3",
            _dflash,
            _without_prefix("qwen3") | _DSPARK | _DFLASH2 | {"enc.output_norm": "hidden_norm"},
            features=("attention.sliding_window",),
        ),
    }
)
