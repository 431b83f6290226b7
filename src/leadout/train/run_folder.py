"""The output folder of a training run. Its `training/` holds what a killed run needs to resume."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from filelock import lock_descriptor
from torch import Tensor

from leadout.atomic import atomic_write, remove_abandoned
from leadout.errors import LeadoutError

FORMAT_VERSION = 2

Tensors = dict[str, Tensor]


@dataclass
class TrainerState:
    """Stored as `journal.json`, with these field names."""

    job: str  # a hash of all that the examples and the weights depend on
    minutes: float
    format_version: int = FORMAT_VERSION
    seconds: float = 0  # spent, over all runs
    collected: bool = False
    progress: float = 0  # through the training, from 0 to 1
    tokens: int = 0  # trained on, counting repeats
    curve: list[list[float]] = field(default_factory=list)  # seconds, tokens and held-out α
    finished: bool = False


class RunFolder:
    def __init__(
        self, out: Path, job: str, minutes: float, version1_job: Callable[[], str]
    ) -> None:
        """`version1_job` gives the same job's hash as a journal of version 1 has it."""
        self.out, self.work = out, out / "training"
        self.state = self._read_state() or TrainerState(job, minutes)
        if self.state.format_version == 1 and self.state.job == version1_job():
            self.state.job, self.state.format_version = job, FORMAT_VERSION
        if self.state.job != job:
            raise LeadoutError(
                f"{out} holds a run with another model, data or flags; repeat those, or choose "
                "another --out"
            )
        if self.state.finished and minutes != self.state.minutes:
            self.state = TrainerState(job, minutes)  # train afresh, but keep the dataset
        self.state.minutes = minutes
        self._began = time.monotonic() - self.state.seconds
        self.save_state()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def seconds_left(self, share: float) -> float:
        """Seconds until this share of the time is spent."""
        return share * self.state.minutes * 60 - self.seconds

    def save_state(self) -> None:
        self.state.seconds = self.seconds
        write_json(self.work / "journal.json", asdict(self.state))

    def _read_state(self) -> TrainerState | None:
        path = self.work / "journal.json"
        try:
            values = json.loads(path.read_bytes())
            if values["format_version"] not in (1, FORMAT_VERSION):
                raise LeadoutError(f"{path} is of another format; upgrade leadout")
            return TrainerState(**values)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError, KeyError):
            raise LeadoutError(f"{path} is damaged; delete it, and run again") from None


@contextmanager
def lock_run_folder(out: Path) -> Iterator[None]:
    """Create the folder, or reuse an earlier run's, and lock it against other runs."""
    work = out / "training"
    try:
        if out.exists() and not (work / "lock").exists() and any(p != work for p in out.iterdir()):
            raise LeadoutError(f"{out} holds other files; choose an empty or new --out")
        work.mkdir(parents=True, exist_ok=True)
        lock = (work / "lock").open("a")
    except OSError as error:
        raise LeadoutError(f"cannot write {out}: {error.strerror}; choose another --out") from None
    with lock:
        if not lock_descriptor(lock.fileno(), blocking=False):
            raise LeadoutError(f"another run is training in {out}; wait for it")
        for folder in (out, work, work / "examples"):
            remove_abandoned(folder)
        yield


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(values, indent=2).encode() + b"\n")


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(plain, {"format": "pt"}))


def read_tensors(path: Path) -> Tensors:
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError):
        raise LeadoutError(f"{path} is damaged or gone; choose a new --out") from None
