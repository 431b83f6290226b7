"""A GGUF file, whole or split, presented as if it were a Hugging Face model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.files import damaged, quoted
from leadout.checkpoints.gguf_config import GgufTranslator
from leadout.checkpoints.gguf_header import GgufHeader, read_header
from leadout.checkpoints.gguf_search import part_names
from leadout.checkpoints.tensors import StoredTensor, TensorEntry
from leadout.errors import LeadoutError

if TYPE_CHECKING:
    from leadout.text import Tokenizer


class GgufCheckpoint(Checkpoint):
    def __init__(self, name: str, path: Path, *, is_local: bool = True) -> None:
        self.name = name
        self.is_local = is_local
        self._listing = path
        header = _read_all_parts(path)
        translator = GgufTranslator(path, header.metadata)
        self._metadata = header.metadata
        self._architecture = translator.architecture
        self._table: dict[str, TensorEntry] = {}
        for entry in header.entries:
            if entry.name.startswith(self._architecture.vision_prefixes):
                continue
            ours = translator.tensor_name(entry.name)
            if ours in self._table:
                raise damaged(entry.file, f"tensor {quoted(entry.name)} appears twice")
            self._table[ours] = replace(entry, name=ours)
        self.config = translator.config(self._table)
        self.generation_config = translator.generation_config()

    def tokenizer(self) -> "Tokenizer":
        from leadout.text import Tokenizer

        return Tokenizer.from_gguf(self._metadata, str(self._listing))

    def tensor(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        stored = super().tensor(name, shape)
        if self._architecture.interleaves_rotary_pairs and (
            ".q_proj." in name or ".k_proj." in name
        ):
            return _separate_rotary_pairs(stored, self.config["head_dim"])
        if self._architecture.adds_one_to_norms and name.endswith("norm.weight"):
            offsets = stored.to_float32().reshape(1, -1) - 1
            offsets.flags.writeable = False
            return replace(stored, type="F32", data=offsets.view("u1"))
        return stored

    def _entries(self) -> Mapping[str, TensorEntry]:
        return self._table


def _separate_rotary_pairs(stored: StoredTensor, head_dim: int) -> StoredTensor:
    """Reorder each head's rows from x0 y0 x1 y1 ... to x0 x1 ... y0 y1 ..."""
    rows = stored.shape[0]
    if len(stored.shape) == 1:
        stored.to_float32()  # refuses a quantized bias, whose values cannot be moved singly
    if head_dim % 2 or rows % head_dim:
        raise damaged(stored.file, f"tensor {stored.name} is not whole heads of rotary pairs")
    pairs = stored.data.reshape(rows // head_dim, head_dim // 2, 2, -1)
    data = pairs.swapaxes(1, 2).copy().reshape(stored.data.shape)
    data.flags.writeable = False
    return replace(stored, data=data)


def _read_all_parts(path: Path) -> GgufHeader:
    given = read_header(path)
    count = given.metadata.get("split.count", 1)
    if count in (0, 1):  # merging parts leaves a count of 0
        return given
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) != count:
        raise LeadoutError(
            f"{path} is one of {quoted(count)} parts, but is not named as one; "
            "restore the parts' names, such as model-00001-of-00003.gguf"
        )
    parts = [given if part == path else read_header(part) for part in paths]
    for number, (part, header) in enumerate(zip(paths, parts, strict=True)):
        if header.metadata.get("split.no") != number:
            raise damaged(part, f"it is not part {number + 1} of {count}")
    return GgufHeader(parts[0].metadata, [entry for part in parts for entry in part.entries])
