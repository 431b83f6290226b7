"""Lists the models in the hub's cache, without the network."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from leadout.checkpoints.folder import CONFIG
from leadout.checkpoints.gguf_search import first_parts, part_names, pick_quantization, stem_of
from leadout.checkpoints.hub import HubRepo


def cached_models() -> Iterator[tuple[str, int]]:
    """Each model's name, as `open_checkpoint` takes it, and its bytes on disk."""
    from huggingface_hub import constants

    for home in sorted(Path(constants.HF_HUB_CACHE).glob("models--*")):
        repo_id = home.name.removeprefix("models--").replace("--", "/", 1)
        if (folder := HubRepo(repo_id, download=False).snapshot) is None:
            continue
        files = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
        ggufs = first_parts(files)
        others = [file for file in files if not file.endswith(".gguf")]
        if CONFIG in others and (not ggufs or any(f.endswith(".safetensors") for f in others)):
            yield repo_id, _size(folder, others)
        for file in ggufs:
            short = re.split(r"[-./]", stem_of(file))[-1]
            spelling = short if short and pick_quantization(ggufs, short) == file else file
            yield f"{repo_id}:{spelling}", _size(folder, part_names(file))


def _size(folder: Path, files: Iterable[str]) -> int:
    return sum((folder / file).stat().st_size for file in files if (folder / file).exists())
