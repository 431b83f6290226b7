import os
import shutil

import pytest

import leadout
from leadout.backends.native import packed_store
from leadout.checkpoints import StoredTensor
from leadout.loading.inventory import packed_weights
from tests.support.tiny_models import write_gpt2, write_llama


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("LEADOUT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(packed_store, "MIN_STORED_BYTES", 0)
    return tmp_path / "cache" / "packed"


@pytest.fixture
def start(monkeypatch):
    """Loads a model. Returns what it writes, and how many slices were read from the checkpoint."""
    read = []

    def run(model, weights="int4"):
        read.clear()
        llm = leadout.load(model, draft=None, weights=weights, threads=1)
        return llm.generate([5, 6], max_tokens=6, logprobs=3).logprobs, len(read)

    monkeypatch.setattr(StoredTensor, "release", lambda tensor: read.append(tensor.name))
    return run


@pytest.mark.parametrize("write", [write_llama, write_gpt2])
def test_a_second_start_gives_the_same_bits_without_quantizing(tmp_path, store, start, write):
    model = write(tmp_path / "model")
    first, read = start(model)
    assert read > 0
    assert start(model) == (first, 0)
    assert start(model, "int8")[0] != first


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: data[:-100] + bytes([data[-100] ^ 1]) + data[-99:],
        lambda data: data[:4128] + b"Q5_0" + data[4132:],
        lambda data: b"",
    ],
)
def test_a_damaged_entry_is_rebuilt(tmp_path, store, start, damage):
    model = write_llama(tmp_path / "model")
    first, _ = start(model)
    (entry,) = store.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert start(model)[0] == first
    assert entry.read_bytes() == whole


def test_new_weights_replace_a_stale_entry(tmp_path, store, start):
    old, _ = start(write_llama(tmp_path / "model"))
    new, _ = start(write_llama(tmp_path / "model", seed=1))
    assert len(list(store.iterdir())) == 1
    assert new == start(write_llama(tmp_path / "elsewhere", seed=1))[0] != old


def test_weights_replaced_with_their_size_and_time_are_quantized_anew(tmp_path, store, start):
    model, other = write_llama(tmp_path / "model"), write_llama(tmp_path / "other", seed=1)
    for folder in model, other:
        os.utime(folder / "model.safetensors", (1, 1))
    old, _ = start(model)
    shutil.copy2(other / "model.safetensors", model)
    assert start(model)[0] == start(other)[0] != old


def test_weights_replaced_during_loading_are_refused_and_not_kept(tmp_path, store, monkeypatch):
    model, other = write_llama(tmp_path / "model"), write_llama(tmp_path / "other", seed=1)

    def replace(_):
        shutil.copy(other / "model.safetensors", tmp_path / "new")
        (tmp_path / "new").replace(model / "model.safetensors")

    monkeypatch.setattr(StoredTensor, "release", replace)
    with pytest.raises(leadout.LeadoutError, match="has changed since it was opened"):
        leadout.load(model, draft=None, weights="int8", threads=1)
    assert not store.exists()


def test_a_packed_file_names_its_local_model(tmp_path, store, start, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start(write_llama(tmp_path / "model").name)
    (store / "older.int8.packed").write_bytes(bytes(5000))
    owners = {item.weights: item.model for item in packed_weights()}
    assert owners == {"int4": str(tmp_path.resolve() / "model"), "int8": None}


def test_an_entry_unused_for_a_month_is_removed(tmp_path, store, start):
    start(write_llama(tmp_path / "old"))
    (entry,) = store.iterdir()
    os.utime(entry, (0, 0))
    start(write_llama(tmp_path / "new"))
    assert not entry.exists()


def test_a_store_that_cannot_be_written_is_no_error(tmp_path, store, start):
    store.parent.write_text("a file in the folder's place")
    model = write_llama(tmp_path / "model")
    assert start(model) == start(model)


def test_the_store_can_be_turned_off(tmp_path, store, start, monkeypatch):
    monkeypatch.setenv("LEADOUT_CACHE", "off")
    model = write_llama(tmp_path / "model")
    start(model)
    assert start(model)[1] > 0
