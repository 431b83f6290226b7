"""Lists the models in the hub's cache, without the network."""

from collections.abc import Iterator
from pathlib import Path

from leadout.checkpoints.folder import CONFIG
from leadout.checkpoints.gguf_search import (
    first_parts,
    part_names,
    pick_quantization,
    quantization_of,
)
from leadout.checkpoints.hub import HubRepo


def cached_models() -> Iterator[tuple[str, int]]:
    """Each model's name, as `open_checkpoint` takes it, and its bytes on disk."""
    from huggingface_hub import constants

    for home in sorted(Path(constants.HF_HUB_CACHE).glob("models--*")):
        repo_id = home.name.removeprefix("models--").replace("--", "/", 1)
        files = HubRepo(repo_id, download=False).cached_files()
        names = first_parts(files)
        others = [file for file in files if not file.endswith(".gguf")]
        if CONFIG in others and (not names or any(f.endswith(".safetensors") for f in others)):
            yield repo_id, sum((files[file] / file).stat().st_size for file in others)
        for file in names:
            short = quantization_of(file)
            spelling = short if short and pick_quantization(names, short) == file else file
            parts = (files[part] / part for part in part_names(file) if part in files)
            yield f"{repo_id}:{spelling}", sum(path.stat().st_size for path in parts)
