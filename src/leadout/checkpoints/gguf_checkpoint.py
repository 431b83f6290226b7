"""A GGUF file, whole or split, presented as if it were a Hugging Face model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.digest import ModelFile
from leadout.checkpoints.files import damaged, quoted
from leadout.checkpoints.gguf_architectures import Architecture, architecture_of
from leadout.checkpoints.gguf_header import GgufHeader, read_header
from leadout.checkpoints.gguf_heads import HEADS
from leadout.checkpoints.gguf_keys import GgufKeys
from leadout.checkpoints.gguf_rope import rope_scaling
from leadout.checkpoints.gguf_search import part_names
from leadout.checkpoints.gguf_tensors import ollamas_mtp_head, renamed, restored
from leadout.checkpoints.ollama import Modelfile
from leadout.checkpoints.tensors import INTEGERS, TensorEntry
from leadout.errors import LeadoutError
from leadout.text.gguf_repairs import completed_metadata

if TYPE_CHECKING:
    from leadout.text import Tokenizer

# Each sampling setting's name in a GGUF file and among ollama's parameters.
_SAMPLING_KEYS = {
    "temperature": ("temp", "temperature"),
    "top_k": ("top_k", "top_k"),
    "top_p": ("top_p", "top_p"),
    "min_p": ("min_p", "min_p"),
    "repetition_penalty": ("penalty_repeat", "repeat_penalty"),
    "presence_penalty": ("presence_penalty", "presence_penalty"),
}


class GgufCheckpoint(Checkpoint):
    def __init__(
        self, name: str, path: Path, *, is_local: bool = True, modelfile: Modelfile | None = None
    ) -> None:
        self.name = name
        self.is_local = is_local
        self._listing = path
        self._parts, header = _read_all_parts(path)
        self.modelfile = modelfile or Modelfile(path)
        self.tokenizer_files = [self._parts[0], *self.modelfile.prompt_files]
        self.metadata = header.metadata
        keys = GgufKeys(path, header.metadata)
        architecture = architecture_of(keys, HEADS)
        stored = renamed(header.entries, keys, architecture)
        self.config = {"model_type": architecture.model_type, **architecture.config(keys, stored)}
        rules = {
            "suppress_tokens": self.metadata.get("tokenizer.ggml.suppress_tokens"),
            "stop_strings": self.modelfile.parameters.get("stop"),
        }
        self.generation_config = {
            "bos_token_id": keys.token_id("bos"),
            "eos_token_id": _end_tokens(keys, architecture),
            **{name: value for name, value in rules.items() if value},
        }
        self._table = restored(stored, self.config, architecture)
        if "mtp.fc.weight" not in self._table:
            self._table |= ollamas_mtp_head(header.entries, keys, self.config, architecture)

    def tokenizer(self) -> "Tokenizer":
        from leadout.text import Tokenizer

        return Tokenizer.from_gguf(self.metadata, str(self._listing), self.modelfile.prompt)

    def model_files(self) -> Sequence[ModelFile]:
        return [*self._parts, *self.modelfile.parameter_files]

    @property
    def is_quantized(self) -> bool:
        exact = "F32", "F16", "BF16", *INTEGERS
        return any(entry.type not in exact for entry in self._table.values())

    @property
    def sampling_config(self) -> Mapping[str, Any]:
        ollamas, found = self.modelfile.parameters, {}
        for name, (key, ollama_key) in _SAMPLING_KEYS.items():
            value = ollamas.get(ollama_key, self.metadata.get(f"general.sampling.{key}"))
            # The file's floats have 32 bits, so 0.6 would come back as 0.6000000238.
            found[name] = float(f"{value:.6g}") if isinstance(value, float) else value
        return {name: value for name, value in found.items() if value is not None}

    def _entries(self) -> Mapping[str, TensorEntry]:
        return self._table


def check_header(path: Path, header: GgufHeader, *, with_tokenizer: bool) -> None:
    """Refuses an unsupported file from its header alone."""
    keys = GgufKeys(path, header.metadata)
    renamed(header.entries, keys, architecture_of(keys, HEADS))
    rope_scaling(keys)
    if with_tokenizer:
        from leadout.text.gguf_metadata import require_supported

        require_supported(completed_metadata(header.metadata), str(path))


def _end_tokens(keys: GgufKeys, architecture: Architecture) -> list[int]:
    ends = [keys.token_id(role) for role in ("eos", "eot", "eom")]
    tokens = keys.metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list):
        ends += [index for index, token in enumerate(tokens) if token in architecture.end_tokens]
        listed = keys.metadata.get("tokenizer.ggml.eos_token_ids")  # ollama's key
        if isinstance(listed, list):
            ends += [index for index in listed if type(index) is int and 0 <= index < len(tokens)]
    return [index for index in dict.fromkeys(ends) if index is not None]


def _read_all_parts(path: Path) -> tuple[list[ModelFile], GgufHeader]:
    whole, given = ModelFile("gguf", path), read_header(path)
    count = given.metadata.get("split.count", 1)
    if count in (0, 1):  # merging parts leaves a count of 0
        return [whole], given
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) != count:
        raise LeadoutError(
            f"{path} is one of {quoted(count)} parts, but is not named as one; "
            "restore the parts' names, such as model-00001-of-00003.gguf"
        )
    files = [whole if part == path else ModelFile("gguf", part) for part in paths]
    parts = [given if part == path else read_header(part) for part in paths]
    for number, (part, header) in enumerate(zip(paths, parts, strict=True)):
        if header.metadata.get("split.no") != number:
            raise damaged(part, f"it is not part {number + 1} of {count}")
    entries = [entry for part in parts for entry in part.entries]
    return files, GgufHeader(parts[0].metadata, entries)
