"""Find the GGUF file of a model that ollama has installed."""

import os
import re
from pathlib import Path

from leadout.checkpoints.files import damaged, read_json
from leadout.errors import LeadoutError

_DEFAULT_PREFIX = ("registry.ollama.ai", "library")
_LAYER = "application/vnd.ollama.image."


def find_ollama_model(reference: str) -> Path:
    """`reference` is `[[host/]owner/]name[:tag]`, as `ollama list` prints it."""
    found = re.fullmatch(r"(?a)((?:\w[\w.-]*/){0,2}\w[\w.-]*)(?::(\w[\w.-]*))?", reference)
    if found is None:
        raise LeadoutError(f"{reference!r} is not an ollama model's name; write ollama:name:tag")
    parts = found[1].split("/")
    manifest = Path("manifests", *_DEFAULT_PREFIX[: 3 - len(parts)], *parts, found[2] or "latest")
    stores = _stores()
    for store in stores:
        if (store / manifest).exists():
            return store / "blobs" / _model_blob(store / manifest)
    raise LeadoutError(
        f"ollama has no model {reference} in {' or '.join(map(str, stores))}; "
        f"run `ollama pull {reference}`, or set OLLAMA_MODELS to its folder of models"
    )


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen)]
    # The second is where the Linux service keeps them.
    return [Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models")]


def _model_blob(manifest: Path) -> str:
    layers = read_json(manifest).get("layers")
    digests = {
        str(layer.get("mediaType")): str(layer.get("digest"))
        for layer in (layers if isinstance(layers, list) else ())
        if isinstance(layer, dict)
    }
    if _LAYER + "adapter" in digests:
        raise LeadoutError(f"{manifest} has a LoRA adapter, which is not supported; merge it first")
    if _LAYER + "model" not in digests:
        raise LeadoutError(f"{manifest} lists no GGUF weights; choose a model that runs locally")
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", digest := digests[_LAYER + "model"]):
        raise damaged(manifest, "the digest of its weights is invalid")
    return digest.replace(":", "-")
