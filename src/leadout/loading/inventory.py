"""The models that are on disk, what would run each, and what would draft for it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from leadout.backends.native.packed_store import owner_of, store_folder
from leadout.backends.native.weights import estimate_bytes
from leadout.checkpoints import Checkpoint, open_checkpoint
from leadout.checkpoints.heads import is_head
from leadout.checkpoints.hub import NotCachedError
from leadout.checkpoints.locate import cached_models
from leadout.checkpoints.ollama import find_ollama_model, installed_ollama_models
from leadout.errors import GpuError, LeadoutError, OutOfMemoryError
from leadout.kernels import cuda, open_cpu
from leadout.loading.automatic import OWN_HEAD, candidates
from leadout.loading.backends import is_native
from leadout.loading.devices import tries_gpu
from leadout.loading.gpu_room import Fit, fit_of
from leadout.settings import LoadSettings

# How transformers names the classes that write text.
_GENERATORS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


@dataclass(frozen=True)
class StoredModel:
    name: str  # as --model takes it
    source: Literal["hub", "ollama"]
    bytes: int
    runs: Literal["native", "torch", "head", "no"] = "no"
    problem: str | None = None  # why it does not run
    drafter: str | None = None  # what draft="auto" adds to lookup
    drafter_on_disk: bool = False
    fit: Fit | None = None  # of a native model, unless it is too large


@dataclass(frozen=True)
class PackedWeights:
    path: Path
    bytes: int
    weights: str
    model: str | None  # as --model takes it; None if the file does not say


def take_inventory() -> tuple[list[StoredModel], list[PackedWeights]]:
    """It reads only configs and headers, and never uses the network."""
    models, gpu_free = [], _free_on_gpu()
    for model in _on_disk():
        try:
            checkpoint = open_checkpoint(model.name, download=False)
            models.append(_judged(model, checkpoint, gpu_free))
        except LeadoutError as error:
            is_partial = isinstance(error, NotCachedError)
            problem = f"not all of it is there; run `leadout models pull {model.name}`"
            models.append(replace(model, problem=problem if is_partial else str(error)))
    usable = {OWN_HEAD, *(model.name for model in models if model.runs != "no")}
    return (
        [replace(model, drafter_on_disk=_is_on_disk(model.drafter, usable)) for model in models],
        [*packed_weights()],
    )


def drafter_of(
    checkpoint: Checkpoint, weights: str | None = None, *, download: bool = False
) -> str | None:
    """What draft="auto" would try first for this model: OWN_HEAD, or a checkpoint's name."""
    sizes = checkpoint.parameter_count, estimate_bytes(checkpoint, weights)
    native = checkpoint if is_native(checkpoint, LoadSettings()) else None
    found = candidates(checkpoint.config, *sizes, native, lambda: download)
    return next((candidate.name for candidate in found), None)


def packed_weights() -> Iterator[PackedWeights]:
    folder = store_folder()
    for path in sorted(folder.glob("*.packed")) if folder else ():
        with suppress(FileNotFoundError):  # another process has just removed it
            yield PackedWeights(
                path, path.stat().st_size, path.stem.rpartition(".")[2], owner_of(path)
            )


def _free_on_gpu() -> int | None:
    with suppress(GpuError, OutOfMemoryError):
        if tries_gpu(LoadSettings()):
            return cuda.open_gpu(open_cpu(1)).free_memory()
    return None


def _is_on_disk(drafter: str | None, usable: set[str]) -> bool:
    """A side file is named by its path or as repo:file, and is found only if it is there."""
    name = drafter or ""
    return name in usable or name.endswith((".gguf", ".safetensors")) or Path(name).is_absolute()


def _on_disk() -> Iterator[StoredModel]:
    for name, size in cached_models():
        yield StoredModel(name, "hub", size)
    for reference in installed_ollama_models():
        size = 0
        with suppress(LeadoutError, OSError):  # opening the model will name the cause
            size = find_ollama_model(reference).weights.stat().st_size
        yield StoredModel(f"ollama:{reference}", "ollama", size)


def _judged(model: StoredModel, checkpoint: Checkpoint, gpu_free: int | None) -> StoredModel:
    if is_head(checkpoint):
        return replace(model, runs="head")
    if is_native(checkpoint, LoadSettings()):
        return replace(
            model, runs="native", drafter=drafter_of(checkpoint), fit=fit_of(checkpoint, gpu_free)
        )
    # Only transformers can tell for sure, and it takes seconds to import.
    classes = checkpoint.config.get("architectures")
    if isinstance(classes, list) and not any(str(name).endswith(_GENERATORS) for name in classes):
        return replace(model, problem="it does not write text")
    return replace(model, runs="torch", drafter=drafter_of(checkpoint))
