"""Tells a head from a whole model, and finds the heads that lie in a checkpoint or beside it."""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Literal

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.digest import ModelFile
from leadout.checkpoints.gguf_checkpoint import GgufCheckpoint
from leadout.checkpoints.gguf_search import (
    HEAD_PREFIXES,
    cached_ggufs,
    first_parts,
    is_side_file,
    quantization_of,
    without_quantization,
)
from leadout.checkpoints.hub import HubRepo, repo_id_of
from leadout.checkpoints.tensors import TensorEntry
from leadout.machine import cache_folder

if TYPE_CHECKING:
    from leadout.text import Tokenizer

HeadKind = Literal["mtp", "assistant", "block", "eagle3"]

# A pattern in the names that a config gives itself, and keys that only such a head's config has.
# EAGLE-3 comes last, because its only marks are keys that the other kinds have too.
_MARKS: tuple[tuple[HeadKind, str, tuple[str, ...]], ...] = (
    ("assistant", "gemma4_?(unified_?)?assistant", ("backbone_hidden_size",)),
    ("block", "dflash|dspark", ("dflash_config",)),
    ("eagle3", "eagle3", ("draft_vocab_size", "speculators_model_type")),
)
_RELIST_SECONDS = 7 * 24 * 3600


def head_kind(checkpoint: Checkpoint) -> HeadKind | None:
    """None for a whole model, even one that also holds a head."""
    # A multi-token prediction head by itself has the whole model's config.
    is_mtp = checkpoint.weights_on_disk() and has_mtp_head(checkpoint)
    if is_mtp and "model.layers.0.input_layernorm.weight" not in checkpoint:
        return "mtp"
    return kind_in_config(checkpoint.config)


def is_head(checkpoint: Checkpoint) -> bool:
    return head_kind(checkpoint) is not None


def kind_in_config(config: Mapping[str, Any]) -> HeadKind | None:
    keys = "architectures", "model_type", "speculators_model_type"
    names = " ".join(str(config.get(key)) for key in keys).lower()
    for kind, pattern, own_keys in _MARKS:
        if re.search(pattern, names) or any(key in config for key in own_keys):
            return kind
    return None


def has_mtp_head(checkpoint: Checkpoint) -> bool:
    """Without a download, only the config can tell. Fine-tunes often keep the key alone."""
    config = checkpoint.text_config
    if not str(config.get("model_type")).startswith("qwen3_5"):
        return False
    if checkpoint.weights_on_disk():
        return "mtp.fc.weight" in checkpoint
    return bool(config.get("mtp_num_hidden_layers"))


class MtpPart(Checkpoint):
    """A checkpoint's multi-token prediction head, with a size and a packed store of its own."""

    def __init__(self, whole: Checkpoint) -> None:
        self._whole, self._listing, self.is_local = whole, whole._listing, whole.is_local
        self.name = whole.name if is_head(whole) else f"{whole.name}'s own head"
        self.config, self.generation_config = whole.config, whole.generation_config
        self.tokenizer_files = whole.tokenizer_files
        self._table = {n: entry for n, entry in whole._entries().items() if n.startswith("mtp.")}

    def tokenizer(self) -> "Tokenizer":
        return self._whole.tokenizer()

    def model_files(self) -> Sequence[ModelFile]:
        return self._whole.model_files()

    @property
    def is_quantized(self) -> bool:
        return self._whole.is_quantized

    def _entries(self) -> Mapping[str, TensorEntry]:
        return self._table


def heads_beside(checkpoint: Checkpoint, ask_hub: Callable[[], bool]) -> list[str]:
    """Side files for a model, best first, as names that `open_checkpoint` takes. If none is cached,
    a repository of GGUF files is listed, provided that `ask_hub()` is true."""
    path = checkpoint.path
    if isinstance(checkpoint, GgufCheckpoint) and checkpoint.modelfile.draft:
        return [str(checkpoint.modelfile.draft)]
    if path.suffix != ".gguf":
        files = () if isinstance(checkpoint, GgufCheckpoint) else path.parent.glob("*.safetensors")
        own = [file for file in files if "mtp" in re.split(r"[-._]", file.name.lower())]
        return [str(file) for file in sorted(own) if file not in checkpoint.weight_files]
    if checkpoint.is_local:
        names = _side_files((file.name for file in path.parent.glob("*.gguf")), path.name)
        return [str(path.with_name(name)) for name in names]
    repo_id = repo_id_of(checkpoint.name)
    repo = HubRepo(repo_id, download=True)
    names = _side_files(cached_ggufs(repo), path.name) or _listed_side_files(repo, path, ask_hub)
    return [f"{repo_id}:{name}" for name in names]


def _listed_side_files(repo: HubRepo, model: Path, ask_hub: Callable[[], bool]) -> list[str]:
    """List a repository's head files. An empty result is cached for a week, so that most starts use
    no network."""
    folder = cache_folder("no-side-files")
    mark = folder and folder / hashlib.sha256(os.fsencode(model)).hexdigest()[:32]
    with suppress(OSError):
        if mark and time.time() - mark.stat().st_mtime < _RELIST_SECONDS:
            return []
    if not ask_hub():
        return []
    names = _side_files(files := repo.list_files(), model.name)
    with suppress(OSError):
        if mark and files and not names:
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
    return names


def _side_files(files: Iterable[str], model: str) -> list[str]:
    """The best file of each kind. Where several models share a folder, a side file must be named
    after its own."""
    names = first_parts(files)
    alone = {_family(name) for name in names if not is_side_file(name)} <= {_family(model)}
    chosen = []
    for prefix in HEAD_PREFIXES:
        own = [
            name
            for name in names
            if PurePosixPath(name).name.lower().startswith(prefix)
            and (alone or _family(name).removeprefix(prefix) == _family(model))
        ]
        # The model's own quantization, or else one that is small and still accurate.
        wanted = [_quantization(model), "q4_0", "q8_0"]
        chosen += sorted(own, key=lambda n: [_quantization(n) != each for each in wanted])[:1]
    return chosen


def _family(name: str) -> str:
    return without_quantization(PurePosixPath(name).name).lower()


def _quantization(name: str) -> str:
    return quantization_of(name).lower()
