"""Find the GGUF file of a model that ollama has installed, and complete what such files omit."""

import itertools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from leadout.checkpoints.files import damaged, read_json
from leadout.errors import LeadoutError

# The folder of manifests, and the name there of ollama's own registry. The newer comes first.
_LAYOUTS = (("manifests-v2", "ollama.com"), ("manifests", "registry.ollama.ai"))
_REFERENCE = re.compile(r"(?a)((?:\w[\w.-]*/){0,2}\w[\w.-]*)(?::(\w[\w.-]*))?")
_LAYER = "application/vnd.ollama.image."

# Gemma 3 has no system role: that text goes before the first user message.
_GEMMA3_TEMPLATE = (
    "{{ bos_token }}"
    "{% set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}"
    "{% for turn in (messages[1:] if system else messages) %}"
    "{% set role = 'model' if turn.role == 'assistant' else 'user' %}"
    "{{ '<start_of_turn>' + role + '\\n' + (system if loop.first else '') }}"
    "{{ turn.content | trim + '<end_of_turn>\\n' }}"
    "{% endfor %}"
    "{{ '<start_of_turn>model\\n' if add_generation_prompt else '' }}"
)


def find_ollama_model(reference: str) -> Path:
    """`reference` is `[[host/]owner/]name[:tag]`, as `ollama list` prints it, in any case."""
    store, manifest = _find_manifest(reference)
    digests = _layers(store, manifest)
    if _LAYER + "adapter" in digests:
        raise LeadoutError(f"{manifest} has a LoRA adapter, which is not supported; merge it first")
    if _LAYER + "model" not in digests:
        raise LeadoutError(f"{manifest} lists no GGUF weights; choose a model that runs locally")
    return _blob(store, manifest, digests[_LAYER + "model"])


def ollama_parameters(reference: str) -> Mapping[str, Any]:
    """The PARAMETER lines of the model's Modelfile, such as its temperature."""
    store, manifest = _find_manifest(reference)
    digest = _layers(store, manifest).get(_LAYER + "params")
    return {} if digest is None else read_json(_blob(store, manifest, digest))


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


def completed_metadata(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    """ollama builds some models' tokenizers into its code, and their files say less or otherwise.

    Files from llama.cpp's converter are returned as they are.
    """
    pre, space_prefix = "tokenizer.ggml.pre", "tokenizer.ggml.add_space_prefix"
    is_sentencepiece = metadata.get("tokenizer.ggml.model") == "llama"
    match metadata.get("general.architecture"):
        case "gemma3" if is_sentencepiece and space_prefix not in metadata:
            return {space_prefix: False, "tokenizer.chat_template": _GEMMA3_TEMPLATE, **metadata}
        case "gemma4" if is_sentencepiece:
            return {**metadata, "tokenizer.ggml.model": "gemma4"}
        case "gptoss":
            return {**metadata, pre: "gpt-4o"}
        case "mistral3" if metadata.get(pre, "default") == "default":
            return {**metadata, pre: "tekken"}
    return metadata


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
    """The digest of each layer, by its media type."""
    document = read_json(manifest)
    # A tag may list one manifest for each of ollama's runners, of which only some are installed.
    variants = [item for item in _objects(document, "manifests") if item.get("format") == "gguf"]
    children = (_blob(store, manifest, variant.get("digest")) for variant in variants)
    if child := next(filter(Path.exists, children), None):
        document = read_json(child)
    return {
        str(layer.get("mediaType")): layer.get("digest") for layer in _objects(document, "layers")
    }


def _objects(document: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    items = document.get(key)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _blob(store: Path, manifest: Path, digest: object) -> Path:
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", str(digest)):
        raise damaged(manifest, "the digest of its weights is invalid")
    return store / "blobs" / str(digest).replace(":", "-")
