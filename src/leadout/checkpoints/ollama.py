"""Finds a model that ollama has installed, and reads its Modelfile."""

import itertools
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from leadout.checkpoints.digest import ModelFile
from leadout.checkpoints.files import MAX_JSON_BYTES, adapter_refusal, damaged, read_json, reading
from leadout.errors import LeadoutError
from leadout.text.gguf_repairs import ModelfilePrompt
from leadout.text.messages import checked_messages

# The folder of manifests, and the name there of ollama's own registry. The newer comes first.
_LAYOUTS = (("manifests-v2", "ollama.com"), ("manifests", "registry.ollama.ai"))
_REFERENCE = re.compile(r"(?a)((?:\w[\w.-]*/){0,2}\w[\w.-]*)(?::(\w[\w.-]*))?")
_LAYER = "application/vnd.ollama.image."


@dataclass(frozen=True)
class Modelfile:
    """What ollama keeps beside a model's GGUF file."""

    weights: Path
    draft: Path | None = None
    prompt: ModelfilePrompt = field(default_factory=ModelfilePrompt)
    parameters: Mapping[str, Any] = field(default_factory=dict)  # such as temperature and stop
    parameter_files: tuple[ModelFile, ...] = ()
    prompt_files: tuple[ModelFile, ...] = ()


def find_ollama_model(reference: str) -> Modelfile:
    """`reference` is `[[host/]owner/]name[:tag]`, as `ollama list` prints it, in any case."""
    store, manifest = _find_manifest(reference)
    blobs = {kind: _blob(store, manifest, name) for kind, name in _layers(store, manifest).items()}
    if "adapter" in blobs:
        raise adapter_refusal(f"a layer of ollama:{reference}")
    if "model" not in blobs:
        raise LeadoutError(f"{manifest} lists no GGUF weights; choose a model that runs locally")
    config = blobs.get("config")
    renderer = str((config and config.exists() and read_json(config).get("renderer")) or "")
    of_prompt = ["template", "system", "messages", *["config"] * bool(renderer)]
    files = {kind: ModelFile(f"ollama {kind}", path) for kind, path in blobs.items()}
    return Modelfile(
        weights=blobs["model"],
        draft=blobs.get("draft"),
        prompt=ModelfilePrompt(
            template=_text(blobs.get("template")),
            renderer=renderer,
            system=_text(blobs.get("system")),
            messages=_messages(blobs["messages"]) if "messages" in blobs else (),
        ),
        parameters=read_json(blobs["params"]) if "params" in blobs else {},
        parameter_files=(files["params"],) if "params" in files else (),
        prompt_files=tuple(files[kind] for kind in of_prompt if kind in files),
    )


def is_installed(reference: str) -> bool:
    try:
        _find_manifest(reference)
    except (LeadoutError, OSError):
        return False
    return True


def _text(path: Path | None) -> str:
    if path is None:
        return ""
    with reading(path) as file:
        return file.read(MAX_JSON_BYTES).decode(errors="replace")


def _messages(path: Path) -> tuple[Mapping[str, Any], ...]:
    text = _text(path)
    try:
        messages = json.loads(text)
        return tuple(checked_messages(messages)) if messages else ()
    except (ValueError, RecursionError, LeadoutError):
        raise damaged(path, "it is not a list of messages") from None


def _find_manifest(reference: str) -> tuple[Path, Path]:
    """The store that has the model, and its manifest there."""
    found = _REFERENCE.fullmatch(reference)
    if found is None:
        raise LeadoutError(f"{reference!r} is not an ollama model's name; write ollama:name:tag")
    *prefix, name = found[1].split("/")
    owner, host = prefix[-1] if prefix else "library", prefix[0] if len(prefix) == 2 else ""
    is_own = not host or host.lower() in dict(_LAYOUTS).values()
    stores = _stores()
    for store in stores:
        for folder, registry in _LAYOUTS:
            parts = registry if is_own else host, owner, name, found[2] or "latest"
            if manifest := _in_any_case(store / folder, *parts):
                return store, manifest
    raise LeadoutError(
        f"ollama has no model {reference} in {' or '.join(map(str, stores))}; "
        f"run `ollama pull {reference}`, or set OLLAMA_MODELS to its folder of models"
    )


def installed_ollama_models() -> list[str]:
    """The shortest reference to each installed model that `find_ollama_model` accepts."""
    references = set()
    for store, (folder, registry) in itertools.product(_stores(), _LAYOUTS):
        for manifest in (store / folder).glob("*/*/*/*"):
            *names, tag = manifest.parts[-4:]
            if names[0] == registry:
                names = names[2:] if names[1] == "library" else names[1:]
            if _REFERENCE.fullmatch(reference := f"{'/'.join(names)}:{tag}"):
                references.add(reference)
    return sorted(references)


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen)]
    # The second is where the Linux service keeps them.
    return [Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models")]


def _in_any_case(path: Path, *parts: str) -> Path | None:
    for part in parts:
        if not path.is_dir():
            return None
        alike = (child for child in sorted(path.iterdir()) if child.name.lower() == part.lower())
        path = path / part if (path / part).exists() else next(alike, path / part)
    return path if path.exists() else None


def _layers(store: Path, manifest: Path) -> dict[str, object]:
    """The digest of the config and of each layer, by kind: "model", "system" and so on."""
    document = read_json(manifest)
    # A tag may list one manifest for each of ollama's runners, of which only some are installed.
    variants = [item for item in _objects(document, "manifests") if item.get("format") == "gguf"]
    children = (_blob(store, manifest, variant.get("digest")) for variant in variants)
    if child := next(filter(Path.exists, children), None):
        document = read_json(child)
    layers = {
        str(layer.get("mediaType")).removeprefix(_LAYER): layer.get("digest")
        for layer in _objects(document, "layers")
    }
    if "prompt" in layers:  # the template's older name
        layers.setdefault("template", layers["prompt"])
    if isinstance(config := document.get("config"), dict) and config.get("digest"):
        layers["config"] = config["digest"]
    return layers


def _objects(document: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    items = document.get(key)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _blob(store: Path, manifest: Path, digest: object) -> Path:
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", str(digest)):
        raise damaged(manifest, "the digest of one of its layers is invalid")
    return store / "blobs" / str(digest).replace(":", "-")
