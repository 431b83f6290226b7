"""Heads in GGUF files, as llama.cpp's converter writes them. test_converted.py runs that itself."""

import re

import numpy as np
import pytest

import leadout
from tests.support.gguf_recent_files import start_gguf
from tests.support.tiny_heads import (
    BLOCK,
    BLOCK_READS,
    DFLASH2,
    LAYER,
    MASK,
    write_block_head,
    write_head,
)
from tests.support.watched_heads import Watch, assert_same_drafts

_NAMES = {
    r"^midlayer\.hidden_norm": "blk.0.attn_norm_2",
    r"^midlayer": "blk.0",
    r"^layers": "blk",
    r"^hidden_norm": "enc.output_norm",
    r"^norm": "output_norm",
    r"^lm_head": "output",
    r"^embed_tokens": "token_embd",
    r"^markov_head\.": "",
    r"^confidence_head\.proj": "conf_proj",
    r"^candidate_selector\.(\w+)_codebook": r"selector_\1.weight",
    r"^candidate_selector\.hidden_projection": "selector_hidden",
    r"attention_conv\.": "attn_conv_",
    r"mlp_conv\.": "ffn_conv_",
    "base_kernel": "base",
    "kernel_projection": "proj",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.(.)(_proj)?": r"attn_\1",
    r"mlp\.(\w+)_proj": r"ffn_\1",
}
_KEYS = {
    "context_length": 512,
    "embedding_length": 64,
    "feed_forward_length": 72,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.freq_base": 1e4,
}
_DSPARK = {
    "block_count": 2,
    "attention.key_length": 32,
    "attention.value_length": 32,
    "target_layers": [layer + 1 for layer in BLOCK_READS],
    "block_size": BLOCK,
    "sample_from_anchor": False,
    "tokenizer.ggml.mask_token_id": MASK,
}


def write_gguf_head(target, out, architecture, keys, tensors):
    writer = start_gguf(target, out, LAYER, architecture, _KEYS | keys)
    for name, values in tensors.items():
        if name == "d2t":
            values = values + np.arange(len(values))
        if architecture == "eagle3" and re.search(r"\.[qk]_proj", name):
            values = values.reshape(-1, 2, 8, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        for pattern, replacement in _NAMES.items():
            name = re.sub(pattern, replacement, name)
        if name != "t2d":
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def test_eagle3(deep, tmp_path):
    keys = {"block_count": 1, "target_layers": [2, 4, 5], "target_hidden_size": 64}
    file = write_gguf_head(deep, tmp_path / "head.gguf", "eagle3", keys, write_head(tmp_path))
    assert_same_drafts(Watch(deep, tmp_path), Watch(deep, file))


def test_dspark(deep, tmp_path):
    tensors = write_block_head(tmp_path, "speculators")
    file = write_gguf_head(deep, tmp_path / "head.gguf", "dflash", _DSPARK, tensors)
    assert_same_drafts(Watch(deep, tmp_path), Watch(deep, file))


def test_dflash2(deep, tmp_path):
    tensors = write_block_head(tmp_path, "DFlash2")
    file = write_gguf_head(deep, tmp_path / "head.gguf", "dflash", _DSPARK | DFLASH2, tensors)
    assert_same_drafts(Watch(deep, tmp_path), Watch(deep, file))


def test_a_variant_is_refused_by_name(deep, tmp_path):
    keys, tensors = _DSPARK | {"attention.value_scale": 0.5}, write_block_head(tmp_path)
    file = write_gguf_head(deep, tmp_path / "head.gguf", "dflash", keys, tensors)
    with pytest.raises(leadout.LeadoutError, match="scaled attention values"):
        leadout.load(deep, file, threads=1)
