import json
import random
import struct

import gguf
import numpy as np
import pytest

from leadout.checkpoints import open_checkpoint
from leadout.checkpoints.gguf_header import read_header
from leadout.checkpoints.tensors import BLOCKS
from leadout.errors import LeadoutError
from tests.support.gguf_files import EMBEDDING, write_bare, write_gguf

Type = gguf.GGMLQuantizationType


@pytest.fixture
def model(folder, tmp_path):
    write_gguf(folder, tmp_path / "tiny.gguf")
    return tmp_path / "tiny.gguf"


@pytest.mark.parametrize(("theta", "expected"), [(1e4, ("mistral", 4096)), (1e6, ("llama", None))])
def test_the_first_mistral_gets_the_window_that_its_file_omits(tmp_path, theta, expected):
    keys = {"embedding_length": 4096, "feed_forward_length": 14336, "block_count": 32}
    keys |= {"context_length": 32768, "rope.freq_base": theta}
    config = open_checkpoint(write_bare(tmp_path / "m.gguf", keys=keys)).config
    assert (config["model_type"], config.get("sliding_window")) == expected


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"])
def test_tensors_come_back_under_their_own_names_and_row_order(folder, weights, tmp_path, kind):
    write_gguf(folder, tmp_path / "no-suffix", kind)
    checkpoint = open_checkpoint(tmp_path / "no-suffix")
    assert set(checkpoint.tensor_names) == set(weights)
    for name, values in weights.items():
        stored = checkpoint.tensor(name, values.shape)
        assert stored.type == (kind if values.ndim == 2 else "F32")
        expected = gguf.quants.quantize(np.atleast_2d(values), Type[stored.type])
        np.testing.assert_array_equal(stored.data, expected.view(np.uint8))
        assert stored.data.flags.c_contiguous
        assert not stored.data.flags.writeable


def test_the_config_is_the_one_converted(folder, model):
    checkpoint = open_checkpoint(model)
    assert checkpoint.config == json.loads((folder / "config.json").read_text())
    assert checkpoint.generation_config["eos_token_id"] == [257, 258]


def test_the_tokenizer_is_the_one_converted(folder, model):
    text = "a cab, née"
    ids = open_checkpoint(model).tokenizer().encode(text)
    assert ids == open_checkpoint(folder).tokenizer().encode(text)
    assert 256 in ids


def test_the_header_agrees_with_the_reference_reader(model):
    fields = gguf.GGUFReader(model).fields
    expected = {key: field.contents() for key, field in fields.items() if "GGUF." not in key}
    assert read_header(model).metadata == expected


@pytest.mark.parametrize("kind", Type, ids=lambda kind: kind.name)
def test_every_type_is_mapped_whole_or_refused_by_name(tmp_path, refused, kind):
    values, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(0, 256, (2, 256 // values * size), np.uint8)
    path = write_bare(tmp_path / "m.gguf", {"token_embd.weight": (data, kind)})
    if kind.name in BLOCKS:
        stored = open_checkpoint(path).tensor("model.embed_tokens.weight", (2, 256))
        np.testing.assert_array_equal(stored.data, data)
    else:
        refused(path, repr(kind.name) if kind <= 41 else "unsupported type", "token_embd")


def test_rope_scaling_is_carried_over(tmp_path):
    tensors = EMBEDDING | {"rope_freqs.weight": (np.ones(32, np.float32), None)}
    keys = {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}
    checkpoint = open_checkpoint(write_bare(tmp_path / "m.gguf", tensors, keys))
    assert checkpoint.config["rope_scaling"] == {"rope_type": "linear", "factor": 4.0}
    assert "rope_freqs.weight" in checkpoint


@pytest.mark.parametrize(
    ("keys", "gain"),
    [
        ({}, None),
        ({"attn_factor": 1.0}, None),
        ({"attn_factor": 0.5}, 0.5 * (1 + 0.1 * np.log(4))),
        ({"yarn_attn_factor": 1.0}, 1),
        ({"yarn_attn_factor": 1.5, "attn_factor": 0.5}, 0.75),
    ],
)
def test_yarns_attention_factors_are_applied(tmp_path, keys, gain):
    keys = {f"rope.scaling.{k}": v for k, v in (keys | {"type": "yarn", "factor": 4.0}).items()}
    scaling = open_checkpoint(write_bare(tmp_path / "m.gguf", keys=keys)).config["rope_scaling"]
    assert scaling.get("attention_factor") == pytest.approx(gain)


def test_ollamas_gemma_3_gets_what_its_file_leaves_out_and_loses_its_vision(tmp_path):
    vision = dict.fromkeys(
        ["v.blk.0.attn_q.weight", "mm.mm_soft_emb_norm.weight"], (np.ones(64, np.float32), None)
    )
    keys = {
        "attention.sliding_window": 1024,
        "attention.key_length": 128,
        "rope.local.freq_base": 500.0,
    }

    def opened(layers):
        path = tmp_path / f"{layers}.gguf"
        return open_checkpoint(
            write_bare(path, EMBEDDING | vision, keys | {"block_count": layers}, "gemma3")
        )

    small, large = opened(26), opened(62)
    assert (small.tensor_names, small.stored_bytes) == (("model.embed_tokens.weight",), 2048)
    assert (small.config["rope_theta"], small.config["rope_local_base_freq"]) == (1e6, 500)
    assert (small.config["query_pre_attn_scalar"], small.config["rope_scaling"]) == (128, None)
    assert large.config["query_pre_attn_scalar"] == 256 // 4
    assert large.config["rope_scaling"] == {"rope_type": "linear", "factor": 8}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keys": {"expert_count": 8}}, "experts"),
        ({"keys": {"rope.dimension_count": 16}}, "partial rotary"),
        ({"keys": {"rope.scaling.type": "longrope"}}, "longrope"),
        ({"keys": {"rope.scaling.yarn_ext_factor": 0.5}}, "yarn_ext_factor"),
        ({"keys": {"attention.sliding_window": 8}}, "sliding window"),
        ({"keys": {"attention.head_count": 0}}, "head_count"),
        ({"keys": {"attention.head_count_kv": [2, 4]}}, "each layer"),
        ({"architecture": "mamba"}, "mamba"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
        ({"tensors": {"blk.0.novel.weight": (np.ones(2, np.float32), None)}}, "blk.0.novel"),
    ],
)
def test_what_cannot_be_expressed_is_refused_by_name(tmp_path, refused, options, cause):
    refused(write_bare(tmp_path / "m.gguf", **options), "m.gguf", cause)


def test_a_split_model_opens_from_any_part(tmp_path, refused):
    tensors = EMBEDDING | {"output.weight": (np.full((2, 256), 7, np.float32), None)}
    write_bare(tmp_path / "m.gguf", tensors, split_max_tensors=1)
    first, second = sorted(tmp_path.glob("*.gguf"))
    for given in (first, second, tmp_path):
        checkpoint = open_checkpoint(given)
        assert not checkpoint.config["tie_word_embeddings"]
        assert (checkpoint.tensor("lm_head.weight", (2, 256)).to_float32() == 7).all()
    refused(second.rename(tmp_path / "renamed.gguf"), "one of 2 parts")
    refused(first, second.name, "missing")


def test_a_file_cut_anywhere_is_refused(model, refused):
    contents = model.read_bytes()
    for size in (*range(4, 6000, 37), len(contents) - 1):
        model.write_bytes(contents[:size])
        refused(model, "truncated")


@pytest.mark.parametrize(
    "body",
    [
        struct.pack("<QQ", 2**60, 0),
        struct.pack("<QQQ", 0, 1, 2**63),
        struct.pack("<QQQIIQ", 0, 1, 0, 9, 8, 2**62),
        struct.pack("<QQQIIQ", 0, 1, 0, 9, 9, 1),
        struct.pack("<QQQI", 1, 0, 0, 2**31),
    ],
    ids=["tensors", "string", "array", "nesting", "rank"],
)
def test_absurd_sizes_are_refused(tmp_path, refused, body):
    (tmp_path / "m.gguf").write_bytes(b"GGUF\3\0\0\0" + body + bytes(100))
    refused(tmp_path / "m.gguf", "absurd")


def test_a_corrupted_header_raises_only_our_error(tmp_path):
    path = write_bare(tmp_path / "m.gguf")
    contents, generator, refusals = path.read_bytes(), random.Random(0), 0
    for _ in range(500):
        corrupted = bytearray(contents)
        corrupted[generator.randrange(400)] = generator.choice([0, 1, 8, 9, 255])
        path.write_bytes(corrupted)
        try:
            open_checkpoint(path).tensor("model.embed_tokens.weight", (2, 256))
        except LeadoutError:
            refusals += 1
    assert refusals > 250
