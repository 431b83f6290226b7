import json
import os
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from leadout.checkpoints import open_checkpoint
from leadout.errors import LeadoutError

NORM = "model.norm.weight"


def write_raw(folder, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_tensors_keep_their_bytes_and_values(folder, weights, dtype):
    weights = {name: values.astype(dtype) for name, values in weights.items()}
    save_file(weights, folder / "model.safetensors")
    checkpoint = open_checkpoint(folder)
    assert checkpoint.is_local
    assert checkpoint.stored_bytes == sum(values.nbytes for values in weights.values())
    assert checkpoint.parameter_count == sum(values.size for values in weights.values())
    assert "lm_head.weight" not in checkpoint
    for name, values in weights.items():
        stored = checkpoint.tensor(name, values.shape)
        np.testing.assert_array_equal(stored.data, np.atleast_2d(values).view(np.uint8))
        np.testing.assert_array_equal(stored.to_float32(), values.astype(np.float32))
        assert not stored.data.flags.writeable


@pytest.mark.parametrize("given", ["", "part1.safetensors"])
def test_a_sharded_model_opens_from_its_folder_or_any_shard(sharded, weights, given):
    checkpoint = open_checkpoint(sharded / given)
    assert set(checkpoint.tensor_names) == set(weights)
    np.testing.assert_array_equal(checkpoint.tensor(NORM, (32,)).to_float32(), weights[NORM])


def test_a_file_is_known_by_its_contents(folder):
    assert NORM in open_checkpoint((folder / "model.safetensors").rename(folder / "weights"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_dropped_tensor_is_unmapped(folder):
    stored = open_checkpoint(folder).tensor(NORM, (32,))
    assert str(folder) in Path("/proc/self/maps").read_text()
    del stored
    assert str(folder) not in Path("/proc/self/maps").read_text()


def test_unaligned_values_are_handed_over_aligned(folder):
    header = json.dumps({"x": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}})
    write_raw(folder, header.ljust(101).encode(), np.float32(3).tobytes())
    stored = open_checkpoint(folder).tensor("x", (1,))
    assert stored.data.ctypes.data % 4 == 0
    assert stored.to_float32() == [3]


def test_bad_tensors_are_refused_by_file_and_name(folder):
    tensors = {"nan": np.float32([1, np.nan]), "inf": np.float16([np.inf, 1]), "int": np.arange(2)}
    save_file(tensors, folder / "model.safetensors")
    checkpoint = open_checkpoint(folder)
    for name, shape, cause in (
        ("nan", (2,), "NaN"),
        ("inf", (2,), "infinite"),
        ("int", (2,), "I64"),
        ("nan", (3,), r"\[2\].*\[3\]"),
        ("absent", (2,), "calls for"),
    ):
        with pytest.raises(LeadoutError, match=f"model.safetensors.*{name}.*{cause}"):
            checkpoint.tensor(name, shape).to_float32()


@pytest.mark.parametrize("size", [0, 5, 100, 20_000])
def test_a_truncated_file_is_refused(folder, refused, size):
    os.truncate(folder / "model.safetensors", size)
    refused(folder, "model.safetensors", "truncated")


def test_a_file_cut_after_opening_is_not_read_past_its_end(folder):
    checkpoint = open_checkpoint(folder)
    os.truncate(folder / "model.safetensors", 2000)
    with pytest.raises(LeadoutError, match="truncated"):
        checkpoint.tensor(NORM, (32,))


@pytest.mark.parametrize(
    ("contents", "cause"),
    [(b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"), (b"\xff" * 20, "absurd")],
)
def test_a_file_without_a_header_is_refused(folder, refused, contents, cause):
    (folder / "model.safetensors").write_bytes(contents)
    refused(folder, "model.safetensors", cause)


@pytest.mark.parametrize(
    "change",
    [
        {"shape": [2**40, 2**40]},
        {"shape": [-1, -1]},
        {"shape": "1"},
        {"dtype": None},
        {"data_offsets": [-4, 0]},
        {"data_offsets": [2**50, 2**50 + 4]},
        {"data_offsets": [2, 6]},
    ],
)
def test_an_impossible_tensor_is_refused(folder, refused, change):
    good = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
    write_raw(folder, {"a": good, "b\n": good | {"data_offsets": [4, 8]} | change}, bytes(8))
    refused(folder, "damaged", r"'b\n'")


@pytest.mark.parametrize("header", [b"[" * 100_000, b"[]", b"\xff{"], ids=["deep", "list", "bytes"])
def test_a_header_that_is_no_json_object_is_refused(folder, refused, header):
    write_raw(folder, header)
    refused(folder, "JSON")


@pytest.mark.parametrize("shard", ["../outside", "a/../../outside", "{parent}/outside"])
def test_a_shard_path_may_not_leave_its_folder(sharded, refused, shard):
    (sharded / "part0.safetensors").rename(sharded.parent / "outside")
    index = {"weight_map": {NORM: shard.format(parent=sharded.parent)}}
    (sharded / "model.safetensors.index.json").write_text(json.dumps(index))
    refused(sharded, "leaves its folder")


@pytest.mark.parametrize("file", ["part1.safetensors", "config.json"])
def test_a_missing_file_is_named(sharded, refused, file):
    (sharded / file).unlink()
    refused(sharded, file, "missing")


def test_pickled_weights_are_refused(folder, refused):
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(b"PK\x03\x04")
    refused(folder, "pickled")
    refused(folder / "pytorch_model.bin", "pickled")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"auto_map": {"AutoModel": "code.Model"}}, "remote code"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
    ],
)
def test_a_config_that_needs_other_code_is_refused(folder, refused, config, cause):
    (folder / "config.json").write_text(json.dumps(config))
    refused(folder, "config.json", cause)


@pytest.mark.parametrize("name", ["./absent", "absent.gguf", "a/b/c", "", "a\0\n", Path("a/b")])
def test_a_mistyped_path_is_not_taken_for_a_hub_id(refused, name):
    refused(name, "no file or folder")


def test_a_pipe_is_refused_without_waiting(tmp_path, refused):
    os.mkfifo(tmp_path / "pipe")
    refused(tmp_path / "pipe", "not a regular file")


def test_a_stored_head_counts_only_where_it_differs_from_the_embeddings(folder, weights):
    names = "lm_head.weight", "model.embed_tokens.weight"
    assert not open_checkpoint(folder).has_own_head(*names)
    table = np.zeros((3000, 2), np.float32)
    for last, differs in ((0, False), (1, True)):
        head = table.copy()
        head[-1, -1] = last
        save_file(dict(zip(names, (head, table), strict=True)), folder / "model.safetensors")
        assert open_checkpoint(folder).has_own_head(*names) == differs


def test_files_with_a_byte_order_mark_read_the_same(folder):
    expected = open_checkpoint(folder).config, open_checkpoint(folder).tokenizer().encode("cab")
    for file in folder.glob("*.json"):
        file.write_text(file.read_text(encoding="utf-8"), encoding="utf-8-sig")
    checkpoint = open_checkpoint(folder)
    assert (checkpoint.config, checkpoint.tokenizer().encode("cab")) == expected


@pytest.mark.parametrize("added", ["added.safetensors", "z.safetensors"])
def test_the_index_decides_between_shards_that_hold_one_tensor(sharded, refused, added):
    index, name = sharded / "model.safetensors.index.json", "model.norm.weight"
    places = json.loads(index.read_text())["weight_map"]
    save_file({name: np.full(32, 7, np.float32)}, sharded / added)
    index.write_text(json.dumps({"weight_map": places | {name: added}}))
    assert (open_checkpoint(sharded).tensor(name, (32,)).to_float32() == 7).all()
    del places[name]
    index.write_text(json.dumps({"weight_map": places | {"other": added}}))
    refused(sharded, "two shards hold", name)


def test_a_lora_adapter_is_refused_with_the_way_to_merge_it(folder, refused):
    (folder / "adapter_config.json").write_text("{}")
    save_file({"lora_A": np.ones(4, np.float32)}, adapter := folder / "adapter_model.safetensors")
    refused(folder, "beside its weights", "model.safetensors to run without it")
    assert "model.norm.weight" in open_checkpoint(folder / "model.safetensors")
    refused(adapter, "merge_and_unload")
    for file in "model.safetensors", "config.json":
        (folder / file).unlink()
        refused(folder, "merge_and_unload")
