import numpy as np
from safetensors.numpy import load_file, save_file

from leadout.checkpoints import open_checkpoint
from leadout.checkpoints.folder import FolderCheckpoint
from tests.tiny_models import write_gemma3, write_multimodal_gemma3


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
