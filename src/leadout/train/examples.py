"""Texts with the target's likeliest tokens at each place, a file for each."""

from dataclasses import dataclass, fields
from pathlib import Path

from torch import Tensor

from leadout.train.workshop import read_tensors, write_tensors

HOLD_OUT_EVERY, MOST_HELD_OUT = 16, 64


@dataclass(frozen=True)
class Example:
    source: Tensor  # an encoder-decoder's prompt; otherwise empty
    tokens: Tensor
    top_ids: Tensor  # [place, rank], for the places of the last tokens
    top_logprobs: Tensor
    hidden: Tensor  # for a head: [every token but the last, the tapped layers side by side]

    @property
    def first(self) -> int:
        """The first place that the target scored."""
        return len(self.tokens) - len(self.top_ids)


class Examples:
    """Each is known by its number among the prompts. Training never sees the held-out ones."""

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
        return sorted(self._numbers)[::HOLD_OUT_EVERY][:MOST_HELD_OUT]

    @property
    def for_training(self) -> list[int]:
        return sorted(self._numbers - set(self.held_out))

    def __len__(self) -> int:
        return len(self._numbers)

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:07}.safetensors"
