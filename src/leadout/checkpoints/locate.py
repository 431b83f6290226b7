"""Work out what kind of checkpoint a name stands for."""

import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.files import quoted, reading
from leadout.checkpoints.folder import CONFIG, open_folder, open_repo, open_safetensors_file
from leadout.checkpoints.gguf_checkpoint import GgufCheckpoint, check_header
from leadout.checkpoints.gguf_header import MAGIC
from leadout.checkpoints.gguf_search import (
    fetch_quantization,
    first_parts,
    only_model_in,
    part_names,
    pick_quantization,
    quantization_of,
)
from leadout.checkpoints.hub import HubRepo
from leadout.checkpoints.ollama import find_ollama_model, is_installed
from leadout.errors import LeadoutError

# A repository, perhaps as its address, and then a quantization or the name of a GGUF file in it.
_HUB_NAME = re.compile(
    r"(?a)(?:(?:https://)?(?:hf|huggingface)\.co/)?(?P<repo>(?:\w[\w.-]*/)?\w[\w.-]*)"
    r"(?::(?P<quantization>\w[\w.-]*(?:/\w[\w.-]*)*))?"
)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".json", ".pt", ".pth")
_PICKLE_MAGICS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def open_checkpoint(
    name: str | os.PathLike[str], *, download: bool = True, with_tokenizer: bool = True
) -> Checkpoint:
    """Open a folder, a safetensors or GGUF file, a hub id, `repo:Q4_K_M` or `ollama:name:tag`.

    A cached model opens without the network. With `download=False` no other hub model opens.
    With `with_tokenizer=False`, a GGUF file is downloaded even if its tokenizer is unsupported.
    """
    text = os.fspath(name)
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - Path's raises for an unknown user
    try:
        if text and path.is_dir():
            if not (path / CONFIG).exists() and (file := only_model_in(path)):
                return GgufCheckpoint(text, file)
            return open_folder(text, path)
        if text and path.exists():
            return _open_file(text, path)
        if text.startswith("ollama:"):
            modelfile = find_ollama_model(text.removeprefix("ollama:"))
            return GgufCheckpoint(text, modelfile.weights, modelfile=modelfile)
        hub_name = _HUB_NAME.fullmatch(text) if isinstance(name, str) else None
        if hub_name is None or hub_name["repo"].endswith(_FILE_SUFFIXES):
            raise LeadoutError(
                f"there is no file or folder {text!r}; check the path, or give a hub id"
            )
        return _open_on_hub(
            text, hub_name["repo"], hub_name["quantization"], download, with_tokenizer
        )
    except OSError as error:
        raise LeadoutError(f"cannot open {quoted(text)}: {error.strerror or error}") from error


def _open_on_hub(
    name: str, repo_id: str, quantization: str | None, download: bool, with_tokenizer: bool
) -> Checkpoint:
    as_ollamas = LeadoutError(f"{name} is a model that ollama has installed; write ollama:{name}")
    if quantization and "/" not in repo_id and is_installed(name):  # a GGUF repository has an owner
        raise as_ollamas
    repo = HubRepo(repo_id, download=download)
    try:
        if not quantization:
            return open_repo(name, repo)
        check = partial(check_header, with_tokenizer=with_tokenizer)
        return GgufCheckpoint(name, fetch_quantization(repo, quantization, check), is_local=False)
    except LeadoutError:
        if is_installed(name) and not repo.snapshots():
            raise as_ollamas from None
        if quantization and "/" not in repo_id:
            raise LeadoutError(
                f"{name} is not a path or a hub id; for ollama's model, run `ollama pull {name}` "
                f"and write ollama:{name}"
            ) from None
        raise


def _open_file(name: str, path: Path) -> Checkpoint:
    with reading(path) as file:
        magic = file.read(9)
    if magic.startswith(MAGIC):
        return GgufCheckpoint(name, path)
    if magic[8:] == b"{":
        return open_safetensors_file(name, path)
    if magic.startswith(_PICKLE_MAGICS):
        raise LeadoutError(
            f"{path} looks like pickled weights, which can run code when loaded; "
            "convert them to safetensors"
        )
    raise LeadoutError(f"{path} is not a safetensors or GGUF file; give one, or a model's folder")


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
