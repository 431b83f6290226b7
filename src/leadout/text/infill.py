"""Fill-in-the-middle prompts, for models that were trained on them."""

from dataclasses import dataclass

from leadout.errors import LeadoutError
from leadout.text.markers import Escaper, marker_tokens
from leadout.text.tokenizer import Tokenizer

PREFIX, SUFFIX = "prefix", "suffix"
LAYOUTS = (
    ("<|fim_prefix|>", PREFIX, "<|fim_suffix|>", SUFFIX, "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", PREFIX, "<fim_suffix>", SUFFIX, "<fim_middle>"),  # StarCoder, Granite
    ("<｜fim▁begin｜>", PREFIX, "<｜fim▁hole｜>", SUFFIX, "<｜fim▁end｜>"),  # DeepSeek
    ("▁<PRE>", PREFIX, "▁<SUF>", SUFFIX, "▁<MID>"),  # Code Llama
    ("[SUFFIX]", SUFFIX, "[PREFIX]", PREFIX),  # Codestral
)
# A chat model's usual end token ends a turn. An infill ends with one of these end-of-file tokens.
ENDS = (
    *("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|file_separator|>"),
    *("<fim_pad>", "<file_sep>", "▁<EOT>"),
)


@dataclass(frozen=True)
class InfillPrompt:
    tokens: list[int]
    end: frozenset[int]  # tokens that end the middle, besides the model's own


def infill_prompt(tokenizer: Tokenizer, prefix: str, suffix: str, limit: int) -> InfillPrompt:
    """Markers in the code stay text."""
    markers, escaper = marker_tokens(tokenizer.vocabulary), Escaper(tokenizer)
    texts = {PREFIX: prefix, SUFFIX: suffix}
    layout = next((parts for parts in LAYOUTS if {*parts} - {*texts} <= markers.keys()), None)
    if layout is None:
        raise LeadoutError("this model has no fill-in-the-middle tokens; leave out suffix")
    special = tokenizer.vocabulary.special
    control = frozenset(m for m, n in markers.items() if n in special or m in layout or m in ENDS)
    tokens = [token for token in tokenizer.encode("") if token == tokenizer.bos_id][:1]
    for part in layout:
        if part not in texts:
            tokens.append(markers[part])
            continue
        text = escaper.escape(texts[part], control)
        tokens += escaper.encode(text, special_tokens=False, limit=limit, starts=part == PREFIX)
    ends = (*ENDS, *(part for part in layout if part not in texts))
    return InfillPrompt(tokens, frozenset(markers[end] for end in ends if end in markers))
