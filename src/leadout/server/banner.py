"""The lines that tell the operator what is being served, and with which defaults."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from leadout.engine.inputs import Target
from leadout.engine.llm_engine import LLMEngine
from leadout.machine import format_bytes
from leadout.model import describe
from leadout.server.defaults import Defaults
from leadout.settings import MEGABYTE


def model_line(target: Target) -> str:
    model = describe(target.model)
    weights = format_bytes(model.weight_bytes)
    return f"model: {target.name} on {model.device} ({model.backend}, {weights} of weights)"


def setting_lines(engine: LLMEngine, defaults: Defaults) -> Iterator[str]:
    settings = defaults.settings
    yield from _memory(engine, settings.batch.prefix_memory)
    yield _sampling(defaults)
    if settings.max_tokens:
        yield f"max_tokens: {settings.max_tokens:,} for a chat that sets no limit"
    if not settings.thinking:
        yield "thinking: off, unless a request asks for it"
    if settings.template_kwargs:
        yield f"template variables: {json.dumps(settings.template_kwargs, ensure_ascii=False)}"


def _memory(engine: LLMEngine, prefix_memory: int | None) -> Iterator[str]:
    context, caches = engine.inputs.context, engine.caches
    size = format_bytes(caches.cache_bytes(context))
    line = f"context: {context:,} tokens, whose cache takes {size}"
    if context < (most := engine.target.model.context_length):
        line += f"; the model allows {most:,}, but the memory for caches does not"
    yield line
    prefixes = "prefixes use what they leave"
    if prefix_memory is not None:
        prefixes = f"{format_bytes(prefix_memory * MEGABYTE)} for prefixes"
    yield f"cache memory: {format_bytes(caches.budget)} for running requests, and {prefixes}"


def _sampling(defaults: Defaults) -> str:
    line = f"sampling: {_in_words(defaults.sampling)}"
    if defaults.chat_sampling != defaults.sampling:
        line += (
            f"; a chat that sets no sampling field gets {_in_words(defaults.chat_sampling)}, "
            "as the model recommends"
        )
    return line


def _in_words(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value:g}" for name, value in values.items())
