"""Small models that draft well for their larger relatives."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    marks: Mapping[str, object]  # config values, so that fine-tunes and local copies are known too
    sibling: str
    sibling_parameters: int


FAMILIES = (
    Family(
        {"model_type": "llama", "vocab_size": 49152},
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        135_000_000,
    ),
    # A base model is known by its end token, and a base sibling guesses it better.
    Family(
        {"model_type": "llama", "vocab_size": 128256, "eos_token_id": 128001},
        "meta-llama/Llama-3.2-1B",
        1_236_000_000,
    ),
    Family(
        {"model_type": "llama", "vocab_size": 128256},
        "meta-llama/Llama-3.2-1B-Instruct",
        1_236_000_000,
    ),
    # Qwen and Gemma pad one vocabulary to different sizes, so its size is no mark.
    Family({"model_type": "qwen2", "eos_token_id": 151643}, "Qwen/Qwen2.5-0.5B", 494_000_000),
    Family(
        {"model_type": "qwen2", "eos_token_id": 151645}, "Qwen/Qwen2.5-0.5B-Instruct", 494_000_000
    ),
    Family({"model_type": "qwen3", "eos_token_id": 151643}, "Qwen/Qwen3-0.6B-Base", 596_000_000),
    # Its file holds the tied table twice. Counted once, it would be chosen to draft for itself.
    Family({"model_type": "qwen3", "eos_token_id": 151645}, "Qwen/Qwen3-0.6B", 752_000_000),
    Family({"model_type": "qwen3_moe", "eos_token_id": 151645}, "Qwen/Qwen3-0.6B", 752_000_000),
    Family({"model_type": "gemma3_text"}, "google/gemma-3-270m-it", 268_000_000),
    Family({"model_type": "gemma3"}, "google/gemma-3-270m-it", 268_000_000),
    Family({"model_type": "gpt2", "vocab_size": 50257}, "distilbert/distilgpt2", 82_000_000),
    Family(
        {"model_type": "t5", "vocab_size": 32128, "feed_forward_proj": "gated-gelu"},
        "google/flan-t5-small",
        77_000_000,
    ),
    Family({"model_type": "t5", "vocab_size": 32128}, "google-t5/t5-small", 61_000_000),
)


def sibling_for(config: Mapping[str, Any], parameters: int, weight_bytes: int) -> str | None:
    """A relative that is smaller than the model, and in int8 much cheaper to run."""
    for family in FAMILIES:
        if all(config.get(key) == value for key, value in family.marks.items()):
            small = family.sibling_parameters < min(0.8 * parameters, 0.4 * weight_bytes)
            return family.sibling if small else None
    return None
