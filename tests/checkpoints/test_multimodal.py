import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from leadout.checkpoints import open_checkpoint
from leadout.checkpoints.folder import FolderCheckpoint
from tests.support.gguf_comparison import all_values
from tests.support.tiny_models import write_gemma3, write_multimodal_gemma3
from tests.support.tiny_recent_models import RECENT, wrap_as_multimodal


def test_the_vision_tower_is_neither_listed_nor_counted(tmp_path):
    text = open_checkpoint(write_gemma3(tmp_path / "text"))
    folder = write_multimodal_gemma3(tmp_path / "both")
    file = folder / "model.safetensors"
    published = {name: np.array(values) for name, values in load_file(file).items()}
    newer = {
        "model." + name.replace("language_model.model.", "language_model."): values
        for name, values in published.items()
    }
    for tensors in (published, newer):
        save_file(tensors, file)
        both = open_checkpoint(folder)
        assert sorted(both.tensor_names) == sorted(text.tensor_names)
        assert (both.stored_bytes, both.parameter_count) == (
            text.stored_bytes,
            text.parameter_count,
        )


def test_before_a_download_the_config_gives_the_towers_size(tmp_path):
    class Repo:
        def size(self, file):
            return 1_000_000

    file = write_multimodal_gemma3(tmp_path) / "model.safetensors"
    file.unlink()
    tower = 4 * 64 * 64 + 2 * 64 * 96
    assert FolderCheckpoint("a/b", file, Repo()).parameter_count == 500_000 - tower


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "gemma4_moe", "ministral3"])
def test_a_wrapper_presents_its_text_model(tmp_path, name):
    text = open_checkpoint(RECENT[name](tmp_path / "text"))
    wrapped = open_checkpoint(wrap_as_multimodal(RECENT[name](tmp_path / "wrapped")))
    assert wrapped.config["model_type"] != text.config["model_type"]
    assert {**wrapped.text_config, "architectures": text.config["architectures"]} == text.config
    np.testing.assert_equal(all_values(wrapped), all_values(text))
