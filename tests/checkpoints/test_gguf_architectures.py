"""Each recent architecture's GGUF file presents the config and tensors that were published."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

import leadout
from leadout.checkpoints import gguf_checkpoint, open_checkpoint
from leadout.checkpoints.gguf_header import GgufHeader, read_header
from leadout.errors import LeadoutError
from tests.support.gguf_comparison import assert_same_model
from tests.support.gguf_recent_files import write_recent_gguf
from tests.support.tiny_recent_models import RECENT

UNQUANTIZED = [name for name in RECENT if "mxfp4" not in name]


@pytest.fixture
def converted(tmp_path):
    def convert(name, *edit, **options):
        folder = RECENT[name](tmp_path / name)
        return write_recent_gguf(folder, tmp_path / "m.gguf", *edit, **options), folder

    return convert


def rename(table, old, new):
    found = [name for name in table if old in name]
    assert found
    table |= {name.replace(old, new): table.pop(name) for name in found}


def fuse(tensors, fused, *parts, axis=0):
    firsts = [name for name in tensors if f".{parts[0]}." in name]
    assert firsts
    for first in firsts:
        pieces = [tensors.pop(first.replace(parts[0], part)) for part in parts]
        tensors[first.replace(parts[0], fused)] = np.concatenate(pieces, axis)


@pytest.mark.parametrize("name", UNQUANTIZED)
def test_a_file_presents_the_published_model(converted, name):
    assert_same_model(*converted(name))


@pytest.mark.parametrize("name", ["granitemoe", "qwen3_5_moe", "gpt_oss"])
def test_fused_projections_are_split(converted, name):
    def edit(keys, tensors):
        if name == "qwen3_5_moe":
            fuse(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
            fuse(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
        fuse(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")
        fuse(tensors, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1)

    assert_same_model(*converted(name, edit))


def test_ollamas_gpt_oss(converted):
    def edit(keys, tensors):
        del keys["rope.scaling.type"], keys["rope.scaling.yarn_truncate"]
        del keys["feed_forward_length"]
        rename(tensors, "attn_output", "attn_out")
        rename(tensors, "attn_sinks.weight", "attn_sinks")
        rename(tensors, "post_attention_norm", "ffn_norm")

    assert_same_model(*converted("gpt_oss", edit, architecture="gptoss"))


def test_ollamas_qwen3_5(converted):
    def edit(keys, tensors):
        keys["attention.head_count_kv"] = [0, 0, 2, 0, 2]
        keys["full_attention_interval"] = 3
        del keys["attention.recurrent_layers"]
        rename(tensors, "ssm_dt.bias", "ssm_dt")
        tensors["v.blk.0.attn_qkv.weight"] = np.ones(4)

    assert_same_model(*converted("qwen3_5", edit))


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_the_head_in_ollamas_older_qwen3_5_drafts_as_the_published_one(tmp_path, kind):
    folder = RECENT[kind](tmp_path / kind, mtp_num_hidden_layers=1)
    published = load_file(folder / "model.safetensors")

    def edit(keys, tensors):
        keys["block_count"] -= keys.pop("nextn_predict_layers")
        block = f"blk.{keys['block_count']}."
        for name in [name for name in tensors if name.startswith(block)]:
            values = tensors.pop(name)
            if "nextn" not in name and "_exps" not in name:
                tensors[name.replace(block, "mtp.layers.0.")] = values - ("norm" in name)
        for name, values in published.items():
            if name.startswith("mtp.") and (".layers." not in name or ".experts." in name):
                tensors[name] = values

    file = write_recent_gguf(folder, tmp_path / "old.gguf", edit)
    ours, theirs = open_checkpoint(file), open_checkpoint(folder)
    names = [name for name in theirs.tensor_names if name.startswith("mtp.")]
    assert sorted(names) == sorted(name for name in ours.tensor_names if name.startswith("mtp."))
    for name in names:
        expected = theirs._entries()[name].load().to_float32()
        assert np.allclose(ours.tensor(name, expected.shape).to_float32(), expected, atol=1e-6)
    llm = leadout.load(file, threads=1)
    assert "its own MTP head" in llm.draft
    assert llm.generate([5, 6], max_tokens=6, draft_length=2).stats.drafted > 0


def test_suppressed_tokens_are_never_written(converted):
    def first_token(**keys):
        file, _ = converted("gemma4", lambda written, _: written.update(keys))
        return leadout.load(file, None, threads=1).generate([5, 6], max_tokens=1).token_ids[0]

    usual = first_token()
    assert first_token(**{"tokenizer.ggml.suppress_tokens": [usual, 10**6]}) != usual


def test_ollamas_gemma_4(converted):
    def edit(keys, tensors):
        rename(tensors, "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
        tensors["a.blk.0.ln1.weight"] = np.ones(4)

    assert_same_model(*converted("gemma4_moe", edit))


def test_ollamas_ministral_3(converted):
    def edit(keys, tensors):
        rename(keys, "yarn_beta", "beta")
        rename(keys, "yarn_log_multiplier", "mscale_all_dim")
        rename(keys, "attention.temperature_scale", "rope.scaling_beta")

    assert_same_model(*converted("ministral3", edit))


def test_mistral_small_is_a_plain_mistral(converted):
    def edit(keys, tensors):
        for key in [key for key in keys if "scaling" in key or "temperature" in key]:
            del keys[key]

    config = open_checkpoint(converted("ministral3", edit)[0]).config
    assert (config["model_type"], config["sliding_window"]) == ("mistral", None)


@pytest.mark.parametrize(
    ("name", "tokens", "ends"),
    [
        ("gpt_oss", ["<|end|>", "<|return|>", "<|call|>"], [2, 4, 5, 9]),
        ("gemma4", ["<eos>", "<turn|>", "<|tool_response>"], [2, 3, 4, 5, 9]),
        ("granite", ["<|end|>", "<eos>", "<|call|>"], [2, 3, 9]),
    ],
)
def test_each_family_has_its_own_end_tokens(converted, name, tokens, ends):
    def edit(keys, tensors):
        keys["tokenizer.ggml.tokens"] = [*"abc", *tokens, *"defg"]
        keys["tokenizer.ggml.eos_token_ids"] = [2, 9, 500]

    assert open_checkpoint(converted(name, edit)[0]).generation_config["eos_token_id"] == ends


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("granitemoe", {"expert_shared_feed_forward_length": 8}, ["shared expert", "safetensors"]),
        ("granitemoe", {"expert_used_count": None}, ["expert_used_count is missing"]),
        ("granitemoe", {"blk.1.ffn_up_exps.weight": np.ones((6, 64))}, ["up_proj", "[6, 64]"]),
        ("granite", {"rope.scaling.finetuned": False}, ["finetuned"]),
        ("smollm3", {"attention.rope_pattern": [True]}, ["rope_pattern is [True]"]),
        ("qwen3_5", {"nextn_predict_layers": 9}, ["block_count is 5"]),
        ("qwen3_5", {"attention.head_count_kv": [1, 0, 2, 0]}, ["head_count_kv for each layer"]),
        ("qwen3_5", {"attention.causal": False}, ["bidirectional"]),
        ("qwen3_5", {"blk.0.ssm_in.weight": np.ones(2)}, ["blk.0.ssm_in.weight"]),
        ("gemma4", {"rope_freqs.weight": np.full(32, 2)}, ["rope_freqs.weight", "safetensors"]),
        ("gemma4", {"rope_freqs.weight": None}, ["no rope_freqs.weight"]),
        ("gemma4", {"feed_forward_length": [96, 32, 96, 96, 96]}, ["feed_forward_length"]),
        ("gemma4", {"attention.sliding_window_pattern": None}, ["sliding_window_pattern"]),
        ("gemma4", {"attention.sliding_window_pattern": [True] * 5}, ["sliding_window_pattern"]),
        ("gpt_oss", {"rope.scaling.factor": 0.5}, ["rope.scaling.factor is 0.5"]),
    ],
)
def test_a_bad_file_is_refused_by_its_key_or_tensor(converted, refused, name, changes, words):
    def edit(keys, tensors):
        for key, value in changes.items():
            table = tensors if key.endswith(".weight") else keys
            table[key] = value
            if value is None:
                del table[key]

    refused(converted(name, edit)[0], "m.gguf", *words)


@pytest.mark.parametrize("name", ["granitemoe", "qwen3_5_moe", "gemma4", "gpt_oss", "ministral3"])
def test_any_wrong_key_or_shape_is_read_or_refused_in_one_line(converted, monkeypatch, name):
    file = converted(name)[0]
    header, rng, refusals = read_header(file), random.Random(0), 0
    values = [None, 0, -1, 2**40, 0.5, math.nan, True, "yarn", [], [0] * 9, ["a"] * 9]
    keys = [key for key in header.metadata if not key.startswith(("general.", "tokenizer."))]
    for _ in range(150):
        metadata, entries = dict(header.metadata), list(header.entries)
        if rng.random() < 0.6:
            metadata[rng.choice(keys)] = rng.choice(values)
        else:
            index = rng.randrange(len(entries))
            shape = rng.choice([(), (0,), (1,), (0, 4), (3, 0), (2, 2), (1, 1, 3), (1, 1, 1, 2)])
            entries[index] = replace(entries[index], shape=shape, size=4 * math.prod(shape))
        changed = GgufHeader(metadata, entries)
        monkeypatch.setattr(gguf_checkpoint, "read_header", lambda _, header=changed: header)
        try:
            open_checkpoint(file)
        except LeadoutError as error:
            assert str(error).isprintable()  # noqa: PT017 - opening may also succeed
            refusals += 1
    assert refusals > 40
