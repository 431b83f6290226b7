"""What every checkpoint format offers."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from leadout.checkpoints.digest import ModelFile, digest_of
from leadout.checkpoints.files import quoted
from leadout.checkpoints.multimodal import unwrapped
from leadout.checkpoints.spellings import published_config
from leadout.checkpoints.tensors import BLOCKS, StoredTensor, TensorEntry
from leadout.errors import LeadoutError

if TYPE_CHECKING:
    from leadout.text import Tokenizer

_COMPARED_ROWS = 1024  # at a time, so that two large tables are never in memory


class Checkpoint(ABC):
    """A model's config, tokenizer and tensors, under Hugging Face's names.

    `tensor`, `tensor_names`, `weight_files`, `digest` and `in` download uncached weights.
    """

    name: str
    is_local: bool
    config: Mapping[str, Any]
    generation_config: Mapping[str, Any]
    tokenizer_files: Sequence[ModelFile]  # all that the tokenizer and chat templates come from
    _listing: Path  # the file that an error names if a tensor is missing

    @abstractmethod
    def tokenizer(self) -> "Tokenizer": ...

    @abstractmethod
    def model_files(self) -> Sequence[ModelFile]:
        """The files that hold the weights, the config and the token rules."""

    @abstractmethod
    def _entries(self) -> Mapping[str, TensorEntry]: ...

    @property
    def path(self) -> Path:
        """The file that lists the tensors."""
        return self._listing

    def weights_on_disk(self) -> bool:
        return True

    @property
    def text_config(self) -> Mapping[str, Any]:
        """The text model's config, out of any multimodal wrapper, with its keys as published."""
        return published_config(unwrapped(self.config))

    @property
    def sampling_config(self) -> Mapping[str, Any]:
        """The publisher's recommended sampling, unvalidated, with generation_config.json's keys."""
        return self.generation_config

    @property
    def stored_bytes(self) -> int:
        return sum(entry.size for entry in self._entries().values())

    @property
    @abstractmethod
    def is_quantized(self) -> bool:
        """Whether any weights are stored quantized. Nothing is downloaded to find out."""

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(entry.shape) for entry in self._entries().values())

    @property
    def parameters_by_type(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for entry in self._entries().values():
            counts[entry.type] += math.prod(entry.shape)
        return counts

    @property
    def tensor_names(self) -> tuple[str, ...]:
        return tuple(self._entries())

    @property
    def vector_sizes(self) -> dict[str, int]:
        """The length of each one-dimensional tensor that can be read as floats."""
        entries = (entry for entry in self._entries().values() if len(entry.shape) == 1)
        return {entry.name: entry.shape[0] for entry in entries if entry.type in BLOCKS}

    @property
    def weight_files(self) -> tuple[Path, ...]:
        return tuple(sorted({entry.file for entry in self._entries().values()}))

    @property
    def digest(self) -> str:
        """Identifies the model by the contents of its files. The first use reads them all."""
        return self.compute_digest()

    def compute_digest(self, afresh: bool = False) -> str:
        """With `afresh`, every file is read again, even if its hash is cached."""
        return digest_of([*self.model_files(), *self.tokenizer_files], afresh)

    def __contains__(self, name: object) -> bool:
        return name in self._entries()

    def tensor(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        """Map the tensor `name`, which the config says has `shape`."""
        return self._entry(name, shape).load()

    def has_own_head(self, head: str, embeddings: str) -> bool:
        """Whether the output layer `head` is stored, with other values than `embeddings`.

        transformers then uses it, even if the config ties the two.
        """
        entries = self._entries()
        if head not in entries or embeddings not in entries:
            return head in entries
        first, second = entries[head].load(), entries[embeddings].load()
        if (first.type, first.shape) != (second.type, second.shape):
            return True
        for start in range(0, len(first.data), _COMPARED_ROWS):
            rows = slice(start, start + _COMPARED_ROWS)
            if not np.array_equal(first.data[rows], second.data[rows]):
                return True
            first.release()
            second.release()
        return False

    def integers(self, name: str, size: int) -> NDArray[np.int64]:
        return self._entry(name, (size,)).integers()

    def _entry(self, name: str, shape: tuple[int, ...]) -> TensorEntry:
        entry = self._entries().get(name)
        if entry is None:
            raise LeadoutError(
                f"{self._listing} has no tensor {name}, which the config calls for; "
                "use the config and weights of one and the same model"
            )
        if entry.shape != tuple(shape):
            raise LeadoutError(
                f"{entry.file}: tensor {name} has shape {quoted(list(entry.shape))}, but the config"
                f" calls for {list(shape)}; use the config and weights of one and the same model"
            )
        return entry
