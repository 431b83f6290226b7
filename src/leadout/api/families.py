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
