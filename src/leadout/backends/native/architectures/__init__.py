"""The native architectures, by the `model_type` of their text model."""

from types import MappingProxyType

from leadout.backends.native.architectures import (
    gemma3,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    llama,
    ministral3,
    mistral,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
    t5,
)
from leadout.backends.native.blocks import Architecture

ARCHITECTURES: MappingProxyType[str, type[Architecture]] = MappingProxyType(
    {
        "gemma3_text": gemma3.Gemma3,
        "gemma4_text": gemma4.Gemma4,
        "gpt2": gpt2.Gpt2,
        "gpt_oss": gpt_oss.GptOss,
        "granite": granite.Granite,
        "granitemoe": granite.GraniteMoe,
        "llama": llama.Llama,
        "ministral3": ministral3.Ministral3,
        "mistral": mistral.Mistral,
        "qwen2": qwen2.Qwen2,
        "qwen3": qwen3.Qwen3,
        "qwen3_5_moe_text": qwen3_5.Qwen35Moe,
        "qwen3_5_text": qwen3_5.Qwen35,
        "qwen3_moe": qwen3_moe.Qwen3Moe,
        "smollm3": smollm3.SmolLM3,
        "t5": t5.T5,
    }
)
