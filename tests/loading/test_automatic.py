"""Where draft="auto" finds a head, and what it does when one cannot be used."""

import logging

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import leadout
from leadout import LeadoutError
from leadout.loading import families
from leadout.loading.inventory import take_inventory
from tests.support.gguf_recent_files import write_recent_gguf
from tests.support.tiny_heads import move_mtp_head, write_assistant, write_head
from tests.support.tiny_models import write_llama
from tests.support.tiny_recent_models import write_gemma4, write_qwen3_5

ASSISTANT = "google/gemma-4-tiny-it-assistant"
HEAD_BLOCK = "blk.4."


@pytest.fixture(autouse=True)
def hub(offline_hub, monkeypatch):
    monkeypatch.setattr(families, "GEMMA4_SIZES", {64: "tiny"})
    return offline_hub


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_qwen3_5(tmp_path_factory.mktemp("qwen"))


def without_head(qwen, out):
    def edit(keys, tensors):
        keys["block_count"] -= keys.pop("nextn_predict_layers")
        keys["attention.recurrent_layers"].pop()
        for name in [name for name in tensors if name.startswith(HEAD_BLOCK)]:
            del tensors[name]

    return write_recent_gguf(qwen, out, edit)


def head_alone(qwen, out):
    def edit(keys, tensors):
        for name in [n for n in tensors if n.startswith("blk.") and not n.startswith(HEAD_BLOCK)]:
            del tensors[name]

    return write_recent_gguf(qwen, out, edit)


def chosen(model, *draft, **options):
    """The description of the draft, once it has drafted."""
    llm = leadout.load(model, *draft, threads=1, **options)
    out = llm.generate("the rain", max_tokens=4, min_tokens=4, draft_length=2)
    assert out.stats.drafted or "head" not in llm.draft
    return llm.draft


def test_the_head_inside_comes_before_a_side_file_and_one_line_says_so(qwen, tmp_path, caplog):
    head_alone(qwen, tmp_path / "mtp-model-F32.gguf")
    with caplog.at_level(logging.INFO, "leadout"):
        chosen(write_recent_gguf(qwen, tmp_path / "model-F32.gguf"))
    assert caplog.messages == ["draft: its own MTP head (Q8_0) and lookup"]


def test_a_side_file_is_found_beside_a_gguf_file_and_in_its_folder(qwen, tmp_path):
    model = without_head(qwen, tmp_path / "model-F32.gguf")
    assert "head" not in chosen(model)
    head_alone(qwen, tmp_path / "mtp-model-Q8_0.gguf")
    head_alone(qwen, tmp_path / "mtp-model-F32.gguf")
    (tmp_path / "eagle3-model-F32.gguf").write_bytes(b"never opened")
    for name in model, tmp_path:
        assert "mtp-model-F32.gguf" in chosen(name)


def test_another_models_side_file_is_left_alone(qwen, tmp_path, caplog):
    without_head(qwen, tmp_path / "other-F32.gguf")
    head_alone(qwen, tmp_path / "mtp-other-F32.gguf")
    assert "head" not in chosen(without_head(qwen, tmp_path / "model-F32.gguf"))
    assert not caplog.text


def test_a_side_file_is_found_beside_safetensors(tmp_path):
    assert str(move_mtp_head(write_qwen3_5(tmp_path))) in chosen(tmp_path)


def test_a_damaged_side_file_gets_a_note_and_is_an_error_once_named(qwen, tmp_path, caplog):
    model, head = without_head(qwen, tmp_path / "m.gguf"), head_alone(qwen, tmp_path / "mtp-m.gguf")
    head.write_bytes(head.read_bytes()[:-5000])
    assert "head" not in chosen(model)
    (note,) = caplog.messages
    assert note.startswith(f"drafting without {head}")
    with pytest.raises(LeadoutError, match=r"mtp-m\.gguf"):
        leadout.load(model, head, threads=1)


@pytest.mark.parametrize("damage", [np.nan, None])
def test_a_damaged_head_inside_gets_a_note(tmp_path, caplog, damage):
    file = write_qwen3_5(tmp_path) / "model.safetensors"
    tensors, name = load_file(file), "mtp.layers.0.mlp.up_proj.weight"
    weight = tensors.pop(name)
    save_file(tensors | ({name: weight * damage} if damage else {}), file)
    assert "head" not in chosen(tmp_path)
    (note,) = caplog.messages
    assert note.startswith("drafting without its own head")
    assert name in note


def test_a_fine_tune_that_kept_only_the_key_has_no_head(tmp_path, caplog):
    move_mtp_head(write_qwen3_5(tmp_path)).unlink()
    assert "head" not in chosen(tmp_path)
    assert not caplog.text


def test_a_head_that_cannot_run_gets_a_note(tmp_path, caplog):
    file = write_llama(tmp_path) / "model.safetensors"
    save_file(load_file(file) | {"mtp.fc.weight": np.ones((4, 4), np.float32)}, file)
    assert "head" not in chosen(tmp_path)
    assert "multi-token head, which goes unused" in caplog.text


def test_an_assistant_is_found_by_its_publishers_name(hub, tmp_path, caplog):
    local, cached = write_gemma4(tmp_path / "local"), write_gemma4(hub("me/gemma"))
    assert "head" not in chosen(local) + chosen("me/gemma")
    advice, note = caplog.messages
    assert f"--draft {ASSISTANT}" in advice
    assert note.startswith(f"drafting without {ASSISTANT}")
    write_assistant(hub(ASSISTANT), cached)
    assert ASSISTANT in chosen(local)
    assert ASSISTANT in chosen("me/gemma")


def test_a_named_head_in_the_cache_needs_no_network(hub, tmp_path):
    write_head(hub("me/head"))
    assert "me/head" in chosen(write_llama(tmp_path / "model", num_hidden_layers=8), "me/head")


def test_so_does_one_in_a_repository_of_gguf_files(hub, qwen):
    head_alone(qwen, hub("me/heads") / "mtp-qwen-F32.gguf")
    assert "me/heads:F32" in chosen(qwen, "me/heads:F32")


def test_the_list_of_models_shows_the_head_that_loads(hub, qwen):
    write_qwen3_5(hub("me/qwen"))
    without_head(qwen, (repo := hub("me/qwen-GGUF")) / "qwen-F32.gguf")
    head_alone(qwen, repo / "mtp-qwen-F32.gguf")
    write_gemma4(hub("me/gemma"))
    side = "me/qwen-GGUF:mtp-qwen-F32.gguf"
    listed = {m.name: (m.runs, m.drafter, m.drafter_on_disk) for m in take_inventory()[0]}
    assert listed == {
        "me/gemma": ("native", ASSISTANT, False),
        "me/qwen": ("native", "its own head", True),
        "me/qwen-GGUF:F32": ("native", side, True),
        side: ("head", None, False),
    }
    assert side in chosen("me/qwen-GGUF:F32")
