"""Builds a tokenizer from a GGUF file's metadata, giving the ids that llama.cpp gives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from leadout.errors import LeadoutError
from leadout.text.sentencepiece_bpe import merge_by_score
from leadout.text.vocabulary import SPACE_MARK, TokenizerParts, Vocabulary

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
# Converters often mislabel these, and llama.cpp treats them as control tokens regardless.
_END_MARKERS = frozenset({"<|endoftext|>", "<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>"})
# llama.cpp spells Gemma's out letter by letter when it is mislabelled, which spoils every prompt.
_MARKERS = _END_MARKERS | {"<start_of_turn>"}
_ID_KEYS = (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding"))

# The patterns are part of each model's definition, as its tokenizer.json publishes them.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_CONTRACTION = r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_REST = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORD = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_CASED_REST = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
_QWEN35 = (
    rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)


@dataclass(frozen=True)
class _PreTokenizer:
    patterns: tuple[str, ...]  # each splits what the one before left
    whole_words: bool = False  # a word in the vocabulary is taken without merging
    add_bos: bool = False


_LLAMA3 = _PreTokenizer((rf"{_WORD}|\p{{N}}{{1,3}}|{_REST}",), whole_words=True, add_bos=True)
_QWEN2 = _PreTokenizer((rf"{_WORD}|\p{{N}}|{_REST}",))
_SINGLE_DIGITS = _PreTokenizer((r"\p{N}", _GPT2))
_TEKKEN = _PreTokenizer((rf"{_CASED_WORD}|\p{{N}}|{_CASED_REST}",), whole_words=True, add_bos=True)
_PRE_TOKENIZERS = MappingProxyType(
    {
        "default": _PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        "gpt-2": _PreTokenizer((_GPT2,)),
        "gpt-4o": _PreTokenizer(
            (rf"(?:{_CASED_WORD}){_CONTRACTION}?|\p{{N}}{{1,3}}|{_CASED_REST}",)
        ),
        **dict.fromkeys(("llama-bpe", "llama-v3", "llama3", "falcon3"), _LLAMA3),
        **dict.fromkeys(("smaug-bpe", "dbrx"), _PreTokenizer(_LLAMA3.patterns)),
        **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
        "qwen35": _PreTokenizer((_QWEN35,)),
        **dict.fromkeys(("smollm", "refact", "starcoder"), _SINGLE_DIGITS),
        **dict.fromkeys(("tekken", "pixtral"), _TEKKEN),
    }
)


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
    model = keys.value("model", str)
    if model not in ("gpt2", "llama"):
        raise _unsupported(source, f"tokenizer {model[:40]!r}", "gpt2, llama")
    byte_level = model == "gpt2"
    tokens = keys.array("tokens", str)
    if not tokens:
        raise keys.damaged("tokens")
    vocabulary = _vocabulary(keys, tokens, byte_level)
    named_ids = _named_ids(keys, len(tokens), {} if byte_level else {"unk": 0, "bos": 1, "eos": 2})
    if byte_level:
        pre_tokenizer = _pre_tokenizer(keys)
        encode_plain, add_bos = _byte_level(keys, tokens, pre_tokenizer), pre_tokenizer.add_bos
    else:
        encode_plain = _sentencepiece(keys, tokens, vocabulary.space_prefix, named_ids["unk_token"])
        add_bos = True

    def added_if_asked(name: str, default: bool) -> list[int]:
        if not keys.value(f"add_{name}_token", int, default):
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


def _vocabulary(keys: _Keys, tokens: list[str], byte_level: bool) -> Vocabulary:
    types = keys.array("token_type", int, [_NORMAL] * len(tokens))
    special = frozenset(
        n for n, kind in enumerate(types) if kind in (_UNKNOWN, _CONTROL) or tokens[n] in _MARKERS
    )
    return Vocabulary(
        # Unused entries only pad the list to the embedding's size.
        tokens={n: token for n, token in enumerate(tokens) if types[n] != _UNUSED or n in special},
        # llama.cpp matches "</s>" whole even in Qwen, where it is plain HTML and must still print.
        added=special
        | {n for n, kind in enumerate(types) if kind == _USER_DEFINED or tokens[n] == "</s>"},
        special=special,
        byte_level=byte_level,
        byte_fallback=not byte_level,
        space_prefix=not byte_level and bool(keys.value("add_space_prefix", int, True)),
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


def _pre_tokenizer(keys: _Keys) -> _PreTokenizer:
    name = keys.value("pre", str, "") or "default"
    if name not in _PRE_TOKENIZERS:
        raise _unsupported(keys.source, f"pre-tokenizer {name[:40]!r}", ", ".join(_PRE_TOKENIZERS))
    return _PRE_TOKENIZERS[name]


def _byte_level(keys: _Keys, tokens: list[str], pre: _PreTokenizer) -> Callable[[str], list[int]]:
    ids = {token: n for n, token in enumerate(tokens)}
    merges = [tuple(merge.split(" ")) for merge in keys.array("merges", str)]
    if not all(len(m) == 2 and m[0] in ids and m[1] in ids and m[0] + m[1] in ids for m in merges):
        raise keys.damaged("merges")
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, merges, ignore_merges=pre.whole_words)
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
