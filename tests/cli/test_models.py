import json
import shutil

import pytest

import leadout
from leadout.backends.native import packed_store
from leadout.loading import families
from tests.support.gguf_files import write_gguf
from tests.support.ollama_store import Store, manifest
from tests.support.tiny_models import write_llama


@pytest.fixture
def hub(offline_hub, tmp_path, monkeypatch):
    """Empty stores of every kind. Gives the folder in the hub's cache for a repository."""
    monkeypatch.setenv("LEADOUT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(packed_store, "MIN_STORED_BYTES", 0)
    family = families.Family({"model_type": "llama", "num_hidden_layers": 3}, "me/small", 1)
    monkeypatch.setattr(families, "FAMILIES", (family,))
    return offline_hub


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def test_every_store_is_listed_with_what_runs_and_drafts(command, hub, tmp_path):
    big = write_llama(hub("me/big"), num_hidden_layers=3)
    write_gguf(big, gguf := hub("me/big-GGUF") / "big-F32.gguf")
    store = Store(tmp_path / "ollama")
    tag = "manifests/registry.ollama.ai/library/big/latest"
    store.tag(tag, manifest(store.blob(gguf.read_bytes())))
    (write_llama(hub("me/partial")) / "model.safetensors").unlink()
    change_config(write_llama(hub("me/other")), model_type="opt", architectures=["OPTForCausalLM"])
    change_config(write_llama(hub("me/bert")), model_type="bert", architectures=["BertModel"])
    (hub("me/damaged") / "x-Q8_0.gguf").write_bytes(b"GGUF")
    leadout.load("me/big", None, weights="int8", threads=1)

    listed = json.loads(command("models", "--json").out)
    assert {model["name"]: (model["runs"], model["drafter"]) for model in listed["models"]} == {
        "me/bert": ("no", None),
        "me/big": ("native", "me/small"),
        "me/big-GGUF:F32": ("native", "me/small"),
        "me/damaged:Q8_0": ("no", None),
        "me/other": ("torch", None),
        "me/partial": ("no", None),
        "ollama:big:latest": ("native", "me/small"),
    }
    assert listed["models"][-1]["bytes"] == gguf.stat().st_size
    assert [(item["model"], item["weights"]) for item in listed["packed"]] == [("me/big", "int8")]
    outcome = command("models")
    assert "natively  CPU, 512 tokens  me/small (not fetched)" in outcome.out
    assert "leadout models pull me/partial" in outcome.err
    write_llama(hub("me/small"))
    assert "natively  CPU, 512 tokens  me/small\n" in command("models").out
    assert "me/small" in leadout.load("me/big-GGUF:F32", threads=1).draft


def test_pull_fetches_the_weights_of_a_model_and_its_drafter(command, hub, tmp_path, monkeypatch):
    write_llama(tmp_path / "me/big", num_hidden_layers=3)
    write_llama(tmp_path / "me/small")
    cached = {repo: hub(repo) for repo in ("me/big", "me/small")}

    def size(repo, file):
        path = tmp_path / repo.repo_id / file
        return path.stat().st_size if path.exists() else None

    def fetch(repo, file):
        return size(repo, file) and shutil.copyfile(
            tmp_path / repo.repo_id / file, cached[repo.repo_id] / file
        )

    with monkeypatch.context() as online:
        online.setattr("leadout.checkpoints.hub.HubRepo._size", size)
        online.setattr("leadout.checkpoints.hub.HubRepo.fetch", fetch)
        assert command("models", "pull", "me/big").status == 0
    assert leadout.load("me/big", threads=1).draft.startswith("me/small")
    assert "me/absent" in command("models", "pull", "me/absent").refusal()


def test_clear_deletes_only_the_packed_weights(command, hub, tmp_path):
    model = write_llama(hub("me/small"))
    leadout.load("me/small", None, weights="int4", threads=1)
    (notes := tmp_path / "cache/packed/notes.txt").write_text("mine")
    assert "freed" in command("models", "clear").err
    assert [*notes.parent.iterdir()] == [notes]
    assert (model / "model.safetensors").exists()


def test_an_empty_disk_gets_advice(command, hub):
    outcome = command("models")
    assert (outcome.status, outcome.out) == (0, "")
    assert "models pull" in outcome.err
