"""What each token id stands for."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

SPACE_MARK = "▁"  # SentencePiece's stand-in for a space

# Byte-level BPE spells a visible Latin-1 byte as itself, and the others as U+0100 onwards.
_VISIBLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
_BYTE_OF = MappingProxyType(
    {chr(byte): byte for byte in _VISIBLE} | {chr(256 + n): byte for n, byte in enumerate(_HIDDEN)}
)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True)
class Vocabulary:
    tokens: Mapping[int, str]
    added: frozenset[int]  # matched whole in the text, before the rest is split
    special: frozenset[int]  # left out of decoded text
    byte_level: bool  # otherwise spelled as SentencePiece does
    byte_fallback: bool = False
    space_prefix: bool = False  # encoding puts a space first, so decoding takes it off

    def spelling(self, token_id: int) -> bytes:
        """The UTF-8 bytes of a token, which may be part of a character."""
        token = self.tokens.get(token_id, "")
        if token_id in self.special:
            return token.encode()
        if self.byte_level:
            if token_id not in self.added and all(char in _BYTE_OF for char in token):
                return bytes(_BYTE_OF[char] for char in token)
            return token.encode()
        if self.byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        return token.replace(SPACE_MARK, " ").encode()

    def output(self, token_id: int) -> bytes:
        """What a token adds to decoded text."""
        return b"" if token_id in self.special else self.spelling(token_id)


@dataclass(frozen=True)
class TokenizerParts:
    """What a checkpoint format must supply."""

    vocabulary: Vocabulary
    encode: Callable[[str, bool], list[int]]  # (text, whether to add start and end tokens)
    named_ids: Mapping[str, int]  # "bos_token", "eos_token", ...
    chat_templates: Mapping[str, str] = field(default_factory=dict)  # "default", "tool_use", ...
    # From an ollama Modelfile: the default system prompt, and messages that open every chat.
    system: str = ""
    opening: tuple[Mapping[str, Any], ...] = ()
