"""How each BPE tokenizer that a GGUF file can name splits text into words before it merges."""

from dataclasses import dataclass
from types import MappingProxyType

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
class PreTokenizer:
    patterns: tuple[str, ...]  # each splits what the one before left
    whole_words: bool = False  # a word in the vocabulary is taken without merging
    add_bos: bool = False


_LLAMA3 = PreTokenizer((rf"{_WORD}|\p{{N}}{{1,3}}|{_REST}",), whole_words=True, add_bos=True)
_QWEN2 = PreTokenizer((rf"{_WORD}|\p{{N}}|{_REST}",))
_SINGLE_DIGITS = PreTokenizer((r"\p{N}", _GPT2))
_TEKKEN = PreTokenizer((rf"{_CASED_WORD}|\p{{N}}|{_CASED_REST}",), whole_words=True, add_bos=True)
PRE_TOKENIZERS = MappingProxyType(
    {
        "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        "gpt-2": PreTokenizer((_GPT2,)),
        "gpt-4o": PreTokenizer(
            (rf"(?:{_CASED_WORD}){_CONTRACTION}?|\p{{N}}{{1,3}}|{_CASED_REST}",)
        ),
        **dict.fromkeys(("llama-bpe", "llama-v3", "llama3", "falcon3"), _LLAMA3),
        **dict.fromkeys(("smaug-bpe", "dbrx"), PreTokenizer(_LLAMA3.patterns)),
        **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
        "qwen35": PreTokenizer((_QWEN35,)),
        **dict.fromkeys(("smollm", "refact", "starcoder"), _SINGLE_DIGITS),
        **dict.fromkeys(("tekken", "pixtral"), _TEKKEN),
    }
)
