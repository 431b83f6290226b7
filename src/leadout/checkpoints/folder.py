"""A Hugging Face model folder: config.json, tokenizer files and safetensors weights."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.digest import ModelFile
from leadout.checkpoints.files import adapter_refusal, damaged, quoted, read_json
from leadout.checkpoints.heads import kind_in_config
from leadout.checkpoints.hub import HubRepo
from leadout.checkpoints.multimodal import text_entries, vision_parameters
from leadout.checkpoints.safetensors_header import read_entries
from leadout.checkpoints.spellings import published_entries
from leadout.checkpoints.tensors import TensorEntry
from leadout.errors import LeadoutError

if TYPE_CHECKING:
    from leadout.text import Tokenizer

CONFIG = "config.json"
_GENERATION_CONFIG = "generation_config.json"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_ADAPTER_CONFIG = "adapter_config.json"
_TOKENIZER = "tokenizer.json"
_MORE_TEMPLATES = "additional_chat_templates/*.jinja"
_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    _TOKENIZER,
)
_OPTIONAL_FILES = (_GENERATION_CONFIG, *_TOKENIZER_FILES)


class FolderCheckpoint(Checkpoint):
    """`listing` is the weights file or the shard index; `repo` supplies what is not on disk."""

    def __init__(self, name: str, listing: Path, repo: HubRepo | None = None) -> None:
        self.name = name
        self.is_local = repo is None
        self._listing = listing
        self._folder = listing.parent
        self._repo = repo
        self._config_files = self._present(CONFIG, _GENERATION_CONFIG)
        if listing.name == _INDEX:
            self._config_files += self._present(_INDEX)
        templates = sorted(self._folder.glob(_MORE_TEMPLATES))
        # The model's config names the start and end tokens where the tokenizer's does not.
        self.tokenizer_files = self._present(
            CONFIG, *_TOKENIZER_FILES, *(f"{path.parent.name}/{path.name}" for path in templates)
        )
        self._index = _read_index(listing)
        self._shards = sorted({*self._index.values()}) or [listing.name]
        self._stored: Mapping[str, TensorEntry] = {}
        self._shard_files: list[ModelFile] = []
        self._table: Mapping[str, TensorEntry] | None = None
        self._download_bytes: int | None = None
        self.config = _read_config(self._folder / CONFIG)
        generation = self._folder / _GENERATION_CONFIG
        self.generation_config = read_json(generation) if generation.exists() else {}
        if self.is_local:
            self._entries()

    def tokenizer(self) -> "Tokenizer":
        from leadout.text import Tokenizer

        return Tokenizer.from_folder(self._folder)

    def model_files(self) -> Sequence[ModelFile]:
        self._entries()
        return [*self._shard_files, *self._config_files]

    @property
    def stored_bytes(self) -> int:
        if self._repo is None or self.weights_on_disk():
            return super().stored_bytes
        if self._download_bytes is None:
            self._download_bytes = sum(map(self._repo.size, self._shards))
        unused = vision_parameters(self.config) * self._value_bytes()
        return self._download_bytes - (unused if unused < self._download_bytes else 0)

    @property
    def is_quantized(self) -> bool:
        return bool(self.config.get("quantization_config"))

    @property
    def parameter_count(self) -> int:
        if self.weights_on_disk():
            return super().parameter_count
        return self.stored_bytes // self._value_bytes()

    @property
    def weight_files(self) -> tuple[Path, ...]:
        self._entries()  # downloads and checks them
        return tuple(self._folder / shard for shard in self._shards)

    @property
    def stored_entries(self) -> Mapping[str, TensorEntry]:
        """Every tensor, under the name that it has in its file."""
        self._entries()
        return self._stored

    @property
    def other_files(self) -> list[Path]:
        """The tokenizer's and other small files that a copy of the model needs."""
        return [path for name in _OPTIONAL_FILES if (path := self._folder / name).exists()]

    def weights_on_disk(self) -> bool:
        return all((self._folder / shard).exists() for shard in self._shards)

    def _present(self, *names: str) -> list[ModelFile]:
        return [ModelFile(name, path) for name in names if (path := self._folder / name).exists()]

    def _value_bytes(self) -> int:
        # Assuming two bytes when the config is silent overestimates the memory, which is safer.
        return 4 if (self.config.get("dtype") or self.config.get("torch_dtype")) == "float32" else 2

    def _entries(self) -> Mapping[str, TensorEntry]:
        if self._table is None:
            if self._repo is not None:
                self._repo.fetch_large(self._shards)
            self._shard_files = [ModelFile("weights", self._folder / s) for s in self._shards]
            holders: dict[str, dict[str, TensorEntry]] = {}  # by tensor, then by shard
            for shard in self._shards:
                for name, entry in read_entries(self._folder / shard).items():
                    holders.setdefault(name, {})[shard] = entry
            table = {name: self._chosen(name, found) for name, found in holders.items()}
            self._stored = table
            self._table = published_entries(self.text_config, text_entries(self.config, table))
        return self._table

    def _chosen(self, name: str, by_shard: Mapping[str, TensorEntry]) -> TensorEntry:
        """If several shards hold a tensor, the shard index says which one counts."""
        shard = self._index.get(name, "") if len(by_shard) > 1 else next(iter(by_shard))
        if shard not in by_shard:
            raise damaged(self._listing, f"two shards hold {quoted(name)}, and it names neither")
        return by_shard[shard]


def open_folder(name: str, folder: Path) -> Checkpoint:
    listing = _find_listing(folder)
    if (folder / _ADAPTER_CONFIG).exists():
        if listing is None:
            raise adapter_refusal(name)
        if any(folder.glob("adapter_model.*")):  # transformers would apply it
            weights = folder / _shard_names(listing)[0]
            raise LeadoutError(
                f"{name} holds a LoRA adapter beside its weights, and adapters are not supported; "
                f"merge it first, or give {weights} to run without it"
            )
    if listing is None:
        others = sorted(folder.glob("*.safetensors"))
        if len(others) > 1:
            raise LeadoutError(f"{folder} has several safetensors files but no {_INDEX}; add it")
        if not others:
            raise _no_weights(name, lambda file: (folder / file).exists())
        listing = others[0]
    return FolderCheckpoint(name, listing)


def open_safetensors_file(name: str, path: Path) -> Checkpoint:
    """One weights file, or any shard, with the config and tokenizer beside it."""
    if path.stem == "adapter_model":
        raise adapter_refusal(name)
    index = path.with_name(_INDEX)
    is_shard = index.exists() and path.name in _shard_names(index)
    return FolderCheckpoint(name, index if is_shard else path)


def open_repo(name: str, repo: HubRepo) -> Checkpoint:
    for folder in repo.snapshots():
        if (listing := _find_listing(folder)) is None:
            continue
        if all((folder / shard).exists() for shard in _shard_names(listing)):
            repo.stay_at(folder)
            if (folder / CONFIG).exists():
                cached = FolderCheckpoint(name, listing, repo)
                # A head uses its target's tokenizer.
                if (folder / _TOKENIZER).exists() or kind_in_config(cached.config):
                    return cached
            break
    config = repo.fetch(CONFIG)
    if config is None and repo.has(_ADAPTER_CONFIG):
        raise adapter_refusal(name)
    if config is None:
        raise LeadoutError(
            f"{name} is neither a local path nor a hub model with a {CONFIG}; check the spelling, "
            f"or for a repository of GGUF files add the quantization, as in {name}:Q4_K_M"
        )
    _read_config(config)
    listing = config.with_name(_WEIGHTS) if repo.has(_WEIGHTS) else repo.fetch(_INDEX)
    if listing is None:
        raise adapter_refusal(name) if repo.has(_ADAPTER_CONFIG) else _no_weights(name, repo.has)
    listed = (file for file in repo.list_files() if PurePosixPath(file).match(_MORE_TEMPLATES))
    for file in {*_OPTIONAL_FILES, *listed, _MORE_TEMPLATES.replace("*", "tool_use")}:
        repo.fetch(file)
    return FolderCheckpoint(name, listing, repo)


def _find_listing(folder: Path) -> Path | None:
    return next((folder / file for file in (_WEIGHTS, _INDEX) if (folder / file).exists()), None)


def _no_weights(name: str, has: Callable[[str], bool]) -> LeadoutError:
    if pickle := next(filter(has, _PICKLES), None):
        return LeadoutError(
            f"{name} has only pickled weights ({pickle}), which can run code when loaded; "
            "convert them to safetensors"
        )
    return LeadoutError(f"{name} has no {_WEIGHTS} or {_INDEX}; give a model that has weights")


def _read_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    # A head's repository often includes its trainer's code, which leadout does not need.
    if config.get("auto_map") and not kind_in_config(config):
        raise LeadoutError(
            f"{path} asks for remote code (auto_map), which is never run; "
            "use a version of the model without it, or load it with transformers yourself and "
            "pass it to leadout.load"
        )
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        if (method, config.get("model_type")) == ("mxfp4", "gpt_oss"):
            return config
        raise LeadoutError(
            f"{path} has a quantization_config ({quoted(method or quantization)}), which is not "
            "supported; use the unquantized model or a GGUF file"
        )
    return config


def _shard_names(listing: Path) -> list[str]:
    return sorted({*_read_index(listing).values()}) or [listing.name]


def _read_index(listing: Path) -> dict[str, str]:
    """Each tensor's shard. Empty if `listing` is a file of weights."""
    if listing.name != _INDEX:
        return {}
    weight_map = read_json(listing).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise damaged(listing, "it has no weight_map")
    for shard in weight_map.values():
        if not isinstance(shard, str) or not shard.isprintable():
            raise damaged(listing, f"the shard path {quoted(shard)} is not a file name")
    for shard in sorted(set(weight_map.values())):
        # Judged by name, not by resolving it: the hub's cache is made of symbolic links.
        if shard.startswith("/") or ".." in PurePosixPath(shard).parts:
            raise damaged(listing, f"the shard path {quoted(shard)} leaves its folder")
    return weight_map
