"""`leadout models`."""

import json
from dataclasses import asdict

from rich.cells import cell_len

from leadout.atomic import remove_abandoned
from leadout.backends.native.packed_store import store_folder
from leadout.checkpoints import Checkpoint, open_checkpoint
from leadout.checkpoints.heads import is_head
from leadout.cli.flags.options import DEFAULT_MODEL
from leadout.cli.output.terminal import note, printable, write
from leadout.errors import LeadoutError
from leadout.loading.automatic import OWN_HEAD
from leadout.loading.backends import choose_backend
from leadout.loading.inventory import (
    PackedWeights,
    StoredModel,
    drafter_of,
    packed_weights,
    take_inventory,
)
from leadout.machine import format_bytes
from leadout.settings import LoadSettings

_RUNS = {"native": "natively", "torch": "on torch", "head": "as a drafter", "no": "no"}


def list_models(as_json: bool) -> None:
    models, packed = take_inventory()
    if as_json:
        lists = {"models": [*map(asdict, models)], "packed": [*map(asdict, packed)]}
        write(json.dumps(lists, default=str) + "\n")
        return
    if models:
        write(_table([("MODEL", "SIZE", "RUNS", "FITS", "DRAFTER"), *map(_model_row, models)]))
    else:
        note(f"there are no models on disk; `leadout models pull` fetches {DEFAULT_MODEL}")
    if packed:
        write("\n" * bool(models))
        write(_table([("PACKED WEIGHTS OF", "SIZE", "FORMAT"), *map(_packed_row, packed)]))
    for model in models:
        if model.problem:
            note(f"{model.name}: {model.problem}")


def pull(model: str = DEFAULT_MODEL, *, draft: str = "auto", weights: str | None = None) -> None:
    """Fetch a model and its drafter now, so that they load without the network.

    Parameters
    ----------
    model
        A hub id or repo:Q4_K_M. For a local or an ollama model, only the drafter is fetched.
    draft
        auto, none, or a model or head on the hub.
    weights
        The quantization that you will run it with, since that decides what fits in memory.
    """
    settings = LoadSettings(weights=weights)
    checkpoint = open_checkpoint(model)
    if is_head(checkpoint):
        if weights or draft not in ("auto", "none"):
            raise LeadoutError(f"{checkpoint.name} is a head; leave out --draft and --weights")
        _fetch(checkpoint)
        return
    # Refuse a model that cannot run before downloading it.
    choose_backend(checkpoint, settings)
    _fetch(checkpoint)
    drafter = drafter_of(checkpoint, weights, download=True) if draft == "auto" else draft
    if drafter == OWN_HEAD:
        note("the model drafts with its own head, which came with it")
        return
    if drafter is None or drafter in ("none", "lookup"):
        note("there is no drafter to fetch; lookup needs no files")
        return
    try:
        _fetch(open_checkpoint(drafter))
    except LeadoutError as error:
        raise LeadoutError(f"the model is ready, but not its drafter: {error}") from None


def clear() -> None:
    """Delete leadout's packed weights, which are made again when needed. Models stay."""
    if (folder := store_folder()) is None:
        raise LeadoutError("LEADOUT_CACHE is off, so there is no cache to clear; unset it first")
    packed = list(packed_weights())
    for item in packed:
        try:
            item.path.unlink(missing_ok=True)
        except OSError as error:
            raise LeadoutError(
                f"cannot delete {item.path}: {error.strerror}; check who owns the folder"
            ) from None
    remove_abandoned(folder)
    freed = format_bytes(sum(item.bytes for item in packed))
    note(f"freed {freed} in {folder}" if packed else f"there are no packed weights in {folder}")


def _fetch(checkpoint: Checkpoint) -> None:
    size = sum(path.stat().st_size for path in checkpoint.weight_files)
    note(f"{checkpoint.name} is on disk ({format_bytes(size)})")


def _model_row(model: StoredModel) -> tuple[str, ...]:
    drafter = {"native": "recycling and lookup", "torch": "lookup"}.get(model.runs, "-")
    if model.drafter:
        drafter = model.drafter + " (not fetched)" * (not model.drafter_on_disk)
    fits = "no" if model.runs == "native" else "-"
    if model.fit:
        fits = f"{model.fit.device}, {model.fit.context:,} tokens"
    return model.name, format_bytes(model.bytes), _RUNS[model.runs], fits, drafter


def _packed_row(packed: PackedWeights) -> tuple[str, ...]:
    return packed.model or "(an earlier release)", format_bytes(packed.bytes), packed.weights


def _table(rows: list[tuple[str, ...]]) -> str:
    """A name is never cut or wrapped, so that it can be copied. The second column is a size."""
    columns = []
    for place, column in enumerate(zip(*rows, strict=True)):
        cells = [" ".join(printable(cell).split()) for cell in column]
        width = max(map(cell_len, cells))
        padded = (cell + " " * (width - cell_len(cell)) for cell in cells)
        columns.append([cell.rjust(width) for cell in cells] if place == 1 else [*padded])
    return "".join("  ".join(row).rstrip() + "\n" for row in zip(*columns, strict=True))
