import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import leadout
from leadout.checkpoints.folder import FolderCheckpoint
from tests.support.tiny_models import write_llama
from tests.support.tiny_recent_models import RECENT, wrap_as_multimodal


def answers(folder):
    """On the native backend, and on torch."""
    models = (leadout.load(folder, None, backend=b, threads=1) for b in ("native", "torch"))
    return [llm.generate([5, 6, 7], max_tokens=4, min_tokens=4).token_ids for llm in models]


def test_ministral_3_runs_out_of_its_published_wrapper(tmp_path):
    native, on_torch = answers(wrap_as_multimodal(RECENT["ministral3"](tmp_path)))
    assert on_torch == native


def test_unquantized_gpt_oss_runs(tmp_path):
    native, on_torch = answers(RECENT["gpt_oss"](tmp_path))
    assert on_torch == native


def test_quantized_gpt_oss_is_refused_before_its_weights_are_fetched(offline_hub, monkeypatch):
    RECENT["gpt_oss_mxfp4"](offline_hub("me/oss"))
    monkeypatch.setattr(FolderCheckpoint, "weights_on_disk", lambda _: False)
    monkeypatch.setattr(FolderCheckpoint, "_entries", lambda _: pytest.fail("it was fetched"))
    with pytest.raises(leadout.LeadoutError, match="torch runs only unquantized"):
        leadout.load("me/oss", None, backend="torch")


def test_the_index_decides_between_shards_on_torch_too(tmp_path):
    folder, name = write_llama(tmp_path), "model.norm.weight"
    before = leadout.load(folder, None).generate([5, 6, 7], max_tokens=4, min_tokens=4).token_ids
    (folder / "model.safetensors").rename(folder / "old.safetensors")
    save_file({name: np.full(64, -1, np.float32)}, folder / "added.safetensors")
    places = {name: "added.safetensors", "model.embed_tokens.weight": "old.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    native, on_torch = answers(folder)
    assert on_torch == native != before
