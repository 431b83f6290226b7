"""Builds a tokenizer from a GGUF file's metadata, giving the ids that llama.cpp gives."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from leadout.errors import LeadoutError
from leadout.text.gguf_pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from leadout.text.sentencepiece_bpe import merge_by_score
from leadout.text.vocabulary import SPACE_MARK, TokenizerParts, Vocabulary

_MODELS = ("gpt2", "llama", "gemma4")  # byte-level BPE, SentencePiece, and BPE over characters
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
# Converters often mislabel these, and llama.cpp treats them as control tokens regardless.
_END_MARKERS = frozenset({"<|endoftext|>", "<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>"})
# If Gemma's marker is mislabelled, llama.cpp tokenizes it letter by letter, which spoils every
# prompt.
_MARKERS = _END_MARKERS | {"<start_of_turn>"}
_SENTENCEPIECE_IDS = MappingProxyType({"unk": 0, "bos": 1, "eos": 2})
_ID_KEYS = (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding"))


@dataclass(frozen=True)
class _Keys:
    """The tokenizer.ggml.* keys, with their types checked."""

    metadata: Mapping[str, Any]
    source: str

    def value(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.metadata.get(f"tokenizer.ggml.{key}", default)
        if not isinstance(value, kind):
            raise self.damaged(key)
        return value

    def array(self, key: str, kind: Any, default: list[Any] | None = None) -> list[Any]:
        values = self.metadata.get(f"tokenizer.ggml.{key}", default)
        if not isinstance(values, list | tuple) or not all(isinstance(v, kind) for v in values):
            raise self.damaged(key)
        if default is not None and len(values) != len(default):
            raise self.damaged(key)
        return list(values)

    def damaged(self, key: str) -> LeadoutError:
        return LeadoutError(
            f"{self.source}: tokenizer.ggml.{key} is missing or damaged; download the file again"
        )


def read_gguf(metadata: Mapping[str, Any], source: str) -> TokenizerParts:
    keys = _Keys(metadata, source)
    model = require_supported(metadata, source)
    byte_level = model == "gpt2"
    tokens = keys.array("tokens", str)
    if not tokens:
        raise keys.damaged("tokens")
    vocabulary = _vocabulary(keys, tokens, model)
    named_ids = _named_ids(keys, len(tokens), _SENTENCEPIECE_IDS if model == "llama" else {})
    if byte_level:
        pre_tokenizer = PRE_TOKENIZERS[keys.value("pre", str)]
        encode_plain, add_bos = _byte_level(keys, tokens, pre_tokenizer), pre_tokenizer.add_bos
    elif model == "gemma4":
        encode_plain, add_bos = _gemma4(keys, tokens), True
    else:
        encode_plain = _sentencepiece(keys, tokens, vocabulary.space_prefix, named_ids["unk_token"])
        add_bos = True

    def added_if_asked(name: str, default: bool) -> list[int]:
        # Gemma 4 needs a start token, even where its file says otherwise. llama.cpp adds it too.
        if not keys.value(f"add_{name}_token", int, default) and (model, name) != ("gemma4", "bos"):
            return []
        if f"{name}_token" not in named_ids:
            raise keys.damaged(f"{name}_token_id")
        return [named_ids[f"{name}_token"]]

    first, last = added_if_asked("bos", add_bos), added_if_asked("eos", False)
    split = _added_token_splitter(vocabulary, str(metadata.get("general.name", "")).lower())

    def encode(text: str, special_tokens: bool) -> list[int]:
        ids = []
        for part in split(text):
            ids += [part] if isinstance(part, int) else encode_plain(part)
        return first + ids + last if special_tokens else ids

    prefix = "tokenizer.chat_template"
    templates = {
        key.removeprefix(prefix)[1:] or "default": value
        for key, value in metadata.items()
        if (key == prefix or key.startswith(f"{prefix}.")) and isinstance(value, str)
    }
    return TokenizerParts(vocabulary, encode, named_ids, templates)


def require_supported(metadata: Mapping[str, Any], source: str) -> str:
    """The kind of tokenizer, if it is one that `read_gguf` can build."""
    keys = _Keys(metadata, source)
    model: str = keys.value("model", str)
    if model not in _MODELS:
        raise _unsupported(source, f"tokenizer {model[:40]!r}", ", ".join(_MODELS))
    if model == "gpt2" and not keys.value("pre", str, ""):
        raise LeadoutError(
            f"{source} is too old to name its pre-tokenizer, so prompts would be split wrongly; "
            "download a newer conversion, or pass the original model as tokenizer="
        )
    if model == "gpt2" and (name := keys.value("pre", str)) not in PRE_TOKENIZERS:
        raise _unsupported(source, f"pre-tokenizer {name[:40]!r}", ", ".join(PRE_TOKENIZERS))
    return model


def _vocabulary(keys: _Keys, tokens: list[str], model: str) -> Vocabulary:
    types = keys.array("token_type", int, [_NORMAL] * len(tokens))
    special = frozenset(
        n for n, kind in enumerate(types) if kind in (_UNKNOWN, _CONTROL) or tokens[n] in _MARKERS
    )
    # llama.cpp matches "</s>" whole even in Qwen, where it is plain HTML and must still print.
    whole = () if model == "gemma4" else ("</s>",)
    return Vocabulary(
        # Unused entries only pad the list to the embedding's size.
        tokens={n: token for n, token in enumerate(tokens) if types[n] != _UNUSED or n in special},
        added=special
        | {n for n, kind in enumerate(types) if kind == _USER_DEFINED or tokens[n] in whole},
        special=special,
        byte_level=model == "gpt2",
        byte_fallback=model != "gpt2",
        space_prefix=model == "llama" and bool(keys.value("add_space_prefix", int, True)),
    )


def _named_ids(keys: _Keys, size: int, defaults: Mapping[str, int]) -> dict[str, int]:
    ids = {
        name: keys.value(f"{key}_token_id", int, defaults.get(name, -1)) for name, key in _ID_KEYS
    }
    if defaults and not 0 <= ids["unk"] < size:
        ids["unk"] = defaults["unk"]
    return {f"{name}_token": token_id for name, token_id in ids.items() if 0 <= token_id < size}


def _added_token_splitter(vocabulary: Vocabulary, name: str) -> Callable[[str], list[str | int]]:
    """Cuts text into added tokens' ids and the plain text between them, longest token first."""
    added = [(vocabulary.tokens[n], n) for n in sorted(vocabulary.added) if vocabulary.tokens[n]]
    added.sort(key=lambda entry: -len(entry[0].encode()))
    # GGUF has no key for it, but Phi-3's markers swallow the white space after them.
    is_phi3 = "phi-3" in name or "phi3" in name

    def split(text: str) -> list[str | int]:
        parts: list[str | int] = [text] if text else []
        for token, token_id in (entry for entry in added if entry[0] in text):
            strips = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
            finer: list[str | int] = []
            for part in parts:
                if isinstance(part, int):
                    finer.append(part)
                    continue
                head, *tails = part.split(token)
                finer.append(head)
                for tail in tails:
                    finer += [token_id, tail.lstrip(" \t\n\r\v\f") if strips else tail]
            parts = [part for part in finer if part != ""]
        return parts

    return split


def _merges(keys: _Keys, ids: Mapping[str, int]) -> list[tuple[str, str]]:
    merges = [tuple(merge.split(" ")) for merge in keys.array("merges", str)]
    if not all(len(m) == 2 and m[0] in ids and m[1] in ids and m[0] + m[1] in ids for m in merges):
        raise keys.damaged("merges")
    return merges


def _gemma4(keys: _Keys, tokens: list[str]) -> Callable[[str], list[int]]:
    """Merges run over whole lines, and a character that is no token is spelled in bytes."""
    ids = {token: n for n, token in enumerate(tokens)}
    model = tokenizers.models.BPE(ids, _merges(keys, ids), byte_fallback=True)
    backend = tokenizers.Tokenizer(model)

    def encode(text: str) -> list[int]:
        encoded = []
        for run in re.findall(r"[^\n]+|\n+", text.replace(" ", SPACE_MARK)):
            encoded += [ids[run]] if run[0] == "\n" and run in ids else backend.encode(run).ids
        return encoded

    return encode


def _byte_level(keys: _Keys, tokens: list[str], pre: PreTokenizer) -> Callable[[str], list[int]]:
    ids = {token: n for n, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, _merges(keys, ids), ignore_merges=pre.whole_words)
    )
    splits = [pre_tokenizers.Split(tokenizers.Regex(p), "isolated") for p in pre.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    return lambda text: list(backend.encode(text).ids)


def _sentencepiece(
    keys: _Keys, tokens: list[str], space_prefix: bool, unknown_id: int
) -> Callable[[str], list[int]]:
    ids = {token: n for n, token in enumerate(tokens)}
    scores = dict(zip(tokens, keys.array("scores", float | int, [0.0] * len(tokens)), strict=True))
    byte_ids = [ids.get(f"<0x{byte:02X}>", unknown_id) for byte in range(256)]

    def encode(text: str) -> list[int]:
        marked = (" " + text if space_prefix else text).replace(" ", SPACE_MARK)
        encoded = []
        for piece in merge_by_score(marked, scores):
            encoded += [ids[piece]] if piece in ids else [byte_ids[b] for b in piece.encode()]
        return encoded

    return encode


def _unsupported(source: str, what: str, supported: str) -> LeadoutError:
    return LeadoutError(
        f"{source} uses the {what}, which is not supported (only {supported}); "
        "load the model's safetensors version"
    )
