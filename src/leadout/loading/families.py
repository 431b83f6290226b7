"""Published drafters: small models for the larger models of their family, and heads."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any


@dataclass(frozen=True)
class Family:
    marks: Mapping[str, object]  # config values, which fine-tunes and local copies share
    sibling: str
    sibling_parameters: int


FAMILIES = (
    Family(
        {"model_type": "llama", "vocab_size": 49152},
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        135_000_000,
    ),
    # The end token tells a base model from a chat model. A base draft suits a base target better.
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
    # Qwen and Gemma pad one vocabulary to different sizes, so the size does not identify them.
    Family({"model_type": "qwen2", "eos_token_id": 151643}, "Qwen/Qwen2.5-0.5B", 494_000_000),
    Family(
        {"model_type": "qwen2", "eos_token_id": 151645}, "Qwen/Qwen2.5-0.5B-Instruct", 494_000_000
    ),
    Family({"model_type": "qwen3", "eos_token_id": 151643}, "Qwen/Qwen3-0.6B-Base", 596_000_000),
    # Qwen3-0.6B stores its tied embeddings twice, and this count includes both copies. With the
    # true count, the model would look small enough to be its own draft.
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
# A model with no drafter of its own gets this one, through text. It pays only beside a target that
# is about ten times its size.
GENERAL_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
GENERAL_FROM_PARAMETERS = 1_500_000_000
# By the model's width.
GEMMA4_SIZES = MappingProxyType(
    {1536: "E2B", 2560: "E4B", 3840: "12B", 2816: "26B-A4B", 5376: "31B"}
)


def sibling_for(config: Mapping[str, Any], parameters: int, weight_bytes: int) -> str | None:
    """The family's draft model, if it has fewer parameters and in int8 far fewer bytes."""
    for family in FAMILIES:
        if all(config.get(key) == value for key, value in family.marks.items()):
            small = family.sibling_parameters < min(0.8 * parameters, 0.4 * weight_bytes)
            return family.sibling if small else None
    return None


def general_draft_for(config: Mapping[str, Any], parameters: int) -> str | None:
    is_large = parameters >= GENERAL_FROM_PARAMETERS
    return GENERAL_DRAFT if is_large and not config.get("is_encoder_decoder") else None


def assistant_for(text_config: Mapping[str, Any]) -> str | None:
    """The head that Google publishes for a Gemma 4 of this size."""
    if text_config.get("model_type") != "gemma4_text":
        return None
    size = GEMMA4_SIZES.get(text_config.get("hidden_size", 0))
    return size and f"google/gemma-4-{size}-it-assistant"
