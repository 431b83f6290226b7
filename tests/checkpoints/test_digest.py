import hashlib
import json
import os
import shutil

import pytest

from leadout import LeadoutError
from leadout.checkpoints import digest, open_checkpoint
from leadout.loading.load import load_target
from leadout.settings import LoadSettings
from tests.support.gguf_files import write_gguf
from tests.support.tiny_models import write_llama


@pytest.fixture
def model(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.fixture
def reads(tmp_path, monkeypatch):
    """Remembers the hashes of small and new files too. Lists the files that are hashed."""
    monkeypatch.setenv("LEADOUT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(digest, "MIN_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(digest, "_TICK_NS", 0)
    names, real = [], digest._hash_in_pieces
    monkeypatch.setattr(digest, "_hash_in_pieces", lambda p: names.append(p.name) or real(p))
    return names


def target_of(model, tokenizer=None):
    return load_target(model, LoadSettings(threads=1), tokenizer)[0]


def edit(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def sha256(data):
    return hashlib.sha256(data).digest()


def test_a_file_is_hashed_in_pieces_of_four_mebibytes(tmp_path, reads):
    data = bytes(range(251)) * 20_000
    (path := tmp_path / "file").write_bytes(data)
    pieces = sha256(data[: 4 << 20]) + sha256(data[4 << 20 :])
    assert digest.ModelFile("weights", path).hash() == sha256(pieces).hex()
    assert digest.file_sha256(path) == digest.file_sha256(path) == sha256(data)


def test_the_digest_keeps_the_definition_that_receipts_rely_on(model, tmp_path):
    def line(role, path):
        return f"{role} {sha256(sha256(path.read_bytes())).hex()}\n"

    edit(model / "generation_config.json")
    names = "config", "generation_config", "config", "tokenizer_config", "tokenizer"
    lines = line("weights", model / "model.safetensors")
    lines += "".join(line(f"{name}.json", model / f"{name}.json") for name in names)
    assert open_checkpoint(model).digest == sha256(lines.encode()).hex()
    write_gguf(model, file := tmp_path / "model.gguf")
    assert open_checkpoint(file).digest == sha256(2 * line("gguf", file).encode()).hex()


def test_any_copy_has_the_same_digest(model, tiny_llama):
    (model / "README.md").write_text("notes")
    (model / "model.safetensors").rename(model / "renamed.safetensors")
    os.utime(model / "renamed.safetensors", (1, 1))
    assert open_checkpoint(model).digest == open_checkpoint(tiny_llama).digest
    assert target_of(model).digest == open_checkpoint(tiny_llama).digest


def test_all_that_decides_the_text_changes_the_digest(model, tmp_path):
    (model / "additional_chat_templates").mkdir()
    other = write_llama(tmp_path / "other", seed=1)
    changes = [
        lambda: None,
        lambda: shutil.copy(other / "model.safetensors", model),
        lambda: edit(model / "config.json", rope_theta=7),
        lambda: edit(model / "generation_config.json", suppress_tokens=[9]),
        lambda: edit(model / "tokenizer.json", normalizer={"type": "Lowercase"}),
        lambda: edit(model / "tokenizer_config.json", eos_token="a"),
        lambda: (model / "chat_template.jinja").write_text("{{ messages }}"),
        lambda: (model / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}"),
    ]
    seen = set()
    for change in changes:
        change()
        seen.add(open_checkpoint(model).digest)
    assert len(seen) == len(changes)


def test_a_separate_tokenizer_counts_in_place_of_the_models_own(model, tiny_llama):
    own = target_of(tiny_llama).digest
    assert target_of(tiny_llama, model).digest == own
    (model / "chat_template.jinja").write_text("{{ messages }}")
    assert target_of(tiny_llama, model).digest == target_of(model).digest != own


def test_loading_hashes_nothing_and_a_second_start_reads_no_file(model, reads):
    target = target_of(model)
    assert reads == []
    first = target.digest
    assert "model.safetensors" in reads
    reads.clear()
    assert (target_of(model).digest, reads) == (first, [])
    assert target_of(model).fresh_digest() == first
    assert reads.count("model.safetensors") == 1


def test_a_replacement_with_the_same_inode_size_and_time_is_noticed(model, tmp_path, reads):
    other = write_llama(tmp_path / "other", seed=1)
    for folder in model, other:
        os.utime(folder / "model.safetensors", (1, 1))
    old = open_checkpoint(model).digest
    shutil.copy2(other / "model.safetensors", model)
    assert open_checkpoint(model).digest == open_checkpoint(other).digest != old


def test_a_file_that_was_written_within_the_clocks_tick_is_hashed_again(model, reads, monkeypatch):
    monkeypatch.setattr(digest, "_TICK_NS", 10**12)
    assert open_checkpoint(model).digest == open_checkpoint(model).digest
    assert reads.count("model.safetensors") == 2


def test_a_fresh_digest_trusts_no_record_and_mends_it(model, tmp_path, reads):
    right = open_checkpoint(model).digest
    for record in (tmp_path / "cache/digests").iterdir():
        record.write_text(record.read_text()[:-64] + "0" * 64)
    assert open_checkpoint(model).digest != right
    assert open_checkpoint(model).compute_digest(afresh=True) == right
    assert open_checkpoint(model).digest == right


@pytest.mark.parametrize("damage", [b"", b"\xff\xfe", b"1 2 3 4 zz"])
def test_a_damaged_record_is_ignored(model, tmp_path, reads, damage):
    right = open_checkpoint(model).digest
    for record in (tmp_path / "cache/digests").iterdir():
        record.write_bytes(damage)
    assert open_checkpoint(model).digest == right


def test_a_loaded_model_never_takes_the_digest_of_its_replacement(model, tmp_path, caplog):
    target, checkpoint = target_of(model), open_checkpoint(model)
    other = write_llama(tmp_path / "other", seed=1)
    (other / "model.safetensors").replace(model / "model.safetensors")
    assert target.digest is None
    assert "has changed since it was opened" in caplog.text
    for compute in target.fresh_digest, checkpoint.compute_digest:
        with pytest.raises(LeadoutError, match="has changed"):
            compute()
