"""Reads the tokenizer of a Hugging Face checkpoint folder."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from leadout.errors import LeadoutError
from leadout.text.vocabulary import SPACE_MARK, TokenizerParts, Vocabulary

MAX_FILE_BYTES = 2**28  # the largest real tokenizer.json is about a seventh of this
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_folder(folder: Path) -> TokenizerParts:
    backend = _backend(folder / "tokenizer.json")
    config_path = folder / "tokenizer_config.json"
    config = _optional_json(config_path)
    legacy_names = _optional_json(folder / "special_tokens_map.json")
    # As in transformers, the older file counts only beside a config of the older kind.
    config = legacy_names | config if "added_tokens_decoder" in config else config | legacy_names
    try:
        named_ids = _register_tokens(backend, config)
        templates = _chat_templates(folder, config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _damaged(config_path, repr(error)) from None

    if str(config.get("tokenizer_class")).startswith("T5Tokenizer"):
        # Some T5 files keep a trailing space, which SentencePiece and transformers drop.
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        )
    vocabulary = _vocabulary(backend, folder / "tokenizer.json")
    for name in ("bos_token", "eos_token"):
        if name not in config:  # GPT-2 names them only in the model's config
            token_id = _optional_json(folder / "config.json").get(f"{name}_id")
            if isinstance(token_id, int) and token_id in vocabulary.tokens:
                named_ids[name] = token_id

    def encode(text: str, special_tokens: bool) -> list[int]:
        try:
            return list(backend.encode(text, add_special_tokens=special_tokens).ids)
        except Exception as error:  # tokenizers raises nothing narrower
            raise _damaged(folder / "tokenizer.json", error) from None

    return TokenizerParts(vocabulary, encode, named_ids, templates)


def _backend(path: Path) -> Any:
    text = _read(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises nothing narrower
        raise _damaged(path, error) from None
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    return backend


def _register_tokens(backend: Any, config: dict[str, Any]) -> dict[str, int]:
    """Add the tokens that only the config lists. Return the ids of bos_token and its like."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    listed = config.get("added_tokens_decoder") or {}
    for token in (listed[key] for key in sorted(listed, key=int)):
        if token["content"] not in known:
            known.add(token["content"])
            flags = {flag: token[flag] for flag in _ADDED_TOKEN_FLAGS if flag in token}
            backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])

    named = {
        name: _content(value)
        for name, value in config.items()
        if name.endswith("_token") and value and isinstance(value, str | dict)
    }
    others = map(_content, config.get("additional_special_tokens") or ())
    backend.add_special_tokens([text for text in (*named.values(), *others) if text not in known])
    return {name: backend.token_to_id(text) for name, text in named.items() if text}


def _content(token: str | dict[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]


def _vocabulary(backend: Any, path: Path) -> Vocabulary:
    decoder = json.loads(backend.decoder.__getstate__()) if backend.decoder else {"type": "none"}
    steps = {step["type"]: step for step in decoder.get("decoders", [decoder])}
    understood = {"ByteLevel", "Metaspace", "ByteFallback", "Fuse", "Strip"}
    if steps.get("Replace", {}).get("pattern") == {"String": SPACE_MARK}:
        understood.add("Replace")
    if unknown := sorted(steps.keys() - understood):
        raise LeadoutError(
            f"{path} has the decoder {unknown[0]!r}; "
            "only byte-level BPE and SentencePiece tokenizers are supported"
        )
    added = backend.get_added_tokens_decoder()
    return Vocabulary(
        tokens={token_id: token for token, token_id in backend.get_vocab().items()},
        added=frozenset(added),
        special=frozenset(token_id for token_id, token in added.items() if token.special),
        byte_level="ByteLevel" in steps,
        byte_fallback="ByteFallback" in steps,
        space_prefix=steps.get("Strip", {}).get("start", 0) > 0
        or steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never",
    )


def _chat_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    if files:
        return {name: _read(path) for name, path in files.items()}
    path, stored = folder / "tokenizer_config.json", config.get("chat_template")
    if not stored:
        path = folder / "chat_template.json"
        stored = _optional_json(path).get("chat_template") or []
    if isinstance(stored, str):
        return {"default": stored}
    try:
        if isinstance(stored, list):
            stored = {entry["name"]: entry["template"] for entry in stored}
        if all(isinstance(text, str) for pair in stored.items() for text in pair):
            return dict(stored)
    except (AttributeError, KeyError, TypeError):
        pass
    raise _damaged(path, "chat_template is neither a string nor a list of named templates")


def _optional_json(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        value = json.loads(_read(path))
    except (ValueError, RecursionError) as error:
        raise _damaged(path, error) from None
    if not isinstance(value, dict):
        raise _damaged(path, "not a JSON object")
    return value


def _read(path: Path) -> str:
    try:
        if not path.is_file():
            raise LeadoutError(f"{path} is missing; copy it from the model's repository")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise _damaged(path, f"larger than {MAX_FILE_BYTES >> 20} MiB")
        text = path.read_text(encoding="utf-8-sig")  # editors on Windows add a byte-order mark
    except OSError as error:
        raise LeadoutError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise _damaged(path, "not UTF-8") from None
    if text.startswith("version https://git-lfs"):
        raise LeadoutError(f"{path} is a Git LFS pointer; run `git lfs pull` in its folder")
    return text


def _damaged(path: Path, cause: object) -> LeadoutError:
    detail = "".join(char if char.isprintable() else " " for char in str(cause)[:200])
    return LeadoutError(f"{path} is damaged ({detail}); download it again")
