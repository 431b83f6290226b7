"""The models that are on disk, what would run each, and what would draft for it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from leadout.backends.native.packed_store import store_folder, store_path
from leadout.backends.native.weights import estimate_bytes
from leadout.checkpoints import Checkpoint, open_checkpoint
from leadout.checkpoints.heads import is_head
from leadout.checkpoints.hub_cache import cached_models
from leadout.checkpoints.ollama import find_ollama_model, installed_ollama_models
from leadout.errors import LeadoutError
from leadout.loading.automatic import OWN_HEAD, heads_for
from leadout.loading.backends import is_native
from leadout.loading.families import general_draft_for, sibling_for
from leadout.settings import WEIGHTS, LoadSettings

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


@dataclass(frozen=True)
class PackedWeights:
    path: Path
    bytes: int
    weights: str
    model: str | None = None  # known only for a model that is listed too


def take_inventory() -> tuple[list[StoredModel], list[PackedWeights]]:
    """It reads only configs and headers, and never uses the network."""
    models = []
    owners: dict[Path | None, str] = {}  # of packed files
    for model in _on_disk():
        try:
            checkpoint = open_checkpoint(model.name, download=False)
            owners |= {store_path(checkpoint, weights): model.name for weights in WEIGHTS}
            models.append(_judged(model, checkpoint))
        except LeadoutError as error:
            is_partial = "downloads are off" in str(error)
            problem = f"not all of it is there; run `leadout models pull {model.name}`"
            models.append(replace(model, problem=problem if is_partial else str(error)))
    usable = {OWN_HEAD, *(model.name for model in models if model.runs != "no")}
    return (
        [replace(model, drafter_on_disk=_is_on_disk(model.drafter, usable)) for model in models],
        [replace(item, model=owners.get(item.path)) for item in packed_weights()],
    )


def drafter_of(
    checkpoint: Checkpoint, weights: str | None = None, *, download: bool = False
) -> str | None:
    """What draft="auto" would try first for this model: OWN_HEAD, or a checkpoint's name."""
    heads = heads_for(checkpoint, download)
    if (native := is_native(checkpoint, LoadSettings())) and (head := next(heads, None)):
        return head
    config, parameters = checkpoint.config, checkpoint.parameter_count
    sibling = sibling_for(config, parameters, estimate_bytes(checkpoint, weights))
    return sibling or (general_draft_for(config, parameters) if native else None)


def packed_weights() -> Iterator[PackedWeights]:
    folder = store_folder()
    for path in sorted(folder.glob("*.packed")) if folder else ():
        with suppress(FileNotFoundError):  # another process has just removed it
            yield PackedWeights(path, path.stat().st_size, path.stem.rpartition(".")[2])


def _is_on_disk(drafter: str | None, usable: set[str]) -> bool:
    """A side file is named by its path or as repo:file, and is found only if it is there."""
    return drafter in usable or str(drafter).endswith((".gguf", ".safetensors"))


def _on_disk() -> Iterator[StoredModel]:
    for name, size in cached_models():
        yield StoredModel(name, "hub", size)
    for reference in installed_ollama_models():
        size = 0
        with suppress(LeadoutError, OSError):  # opening the model will name the cause
            size = find_ollama_model(reference).weights.stat().st_size
        yield StoredModel(f"ollama:{reference}", "ollama", size)


def _judged(model: StoredModel, checkpoint: Checkpoint) -> StoredModel:
    if is_head(checkpoint):
        return replace(model, runs="head")
    if is_native(checkpoint, LoadSettings()):
        return replace(model, runs="native", drafter=drafter_of(checkpoint))
    # Only transformers can tell for sure, and it takes seconds to import.
    classes = checkpoint.config.get("architectures")
    if isinstance(classes, list) and not any(str(name).endswith(_GENERATORS) for name in classes):
        return replace(model, problem="it does not write text")
    return replace(model, runs="torch", drafter=drafter_of(checkpoint))
