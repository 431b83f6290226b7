"""The training data: texts with the target's top tokens at each position, one file per text."""

from dataclasses import dataclass, fields
from pathlib import Path

from torch import Tensor

from leadout.train.run_folder import read_tensors, write_tensors

HOLD_OUT_EVERY, MAX_HELD_OUT = 16, 64


@dataclass(frozen=True)
class Example:
    source: Tensor  # an encoder-decoder's prompt; otherwise empty
    tokens: Tensor
    top_ids: Tensor  # [position, rank], for the last len(top_ids) tokens
    top_logprobs: Tensor
    hidden: Tensor  # for a head: [every token but the last, the tapped layers side by side]

    @property
    def first(self) -> int:
        """The first position that the target scored."""
        return len(self.tokens) - len(self.top_ids)


class Dataset:
    """Examples on disk, indexed by their prompt's number. Held-out ones only evaluate."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(exist_ok=True)
        stems = (path.stem for path in folder.glob("*.safetensors"))
        self._numbers = {int(stem) for stem in stems if stem.isdecimal()}

    def __contains__(self, number: int) -> bool:
        return number in self._numbers

    def __getitem__(self, number: int) -> Example:
        return Example(**read_tensors(self._path(number)))

    def __setitem__(self, number: int, example: Example) -> None:
        tensors = {item.name: getattr(example, item.name) for item in fields(example)}
        write_tensors(self._path(number), tensors)
        self._numbers.add(number)

    @property
    def held_out(self) -> list[int]:
        return sorted(self._numbers)[::HOLD_OUT_EVERY][:MAX_HELD_OUT]

    @property
    def for_training(self) -> list[int]:
        return sorted(self._numbers - set(self.held_out))

    def __len__(self) -> int:
        return len(self._numbers)

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:07}.safetensors"
