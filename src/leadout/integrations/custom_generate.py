"""Speculation for transformers' `generate`, as its `custom_generate=`."""

import inspect
from collections.abc import Mapping
from typing import Any

from leadout.errors import LeadoutError


def custom_generate(
    model: Any,
    input_ids: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    *,
    draft_length: int | None = None,
    inputs_tensor: Any = None,
    **model_kwargs: Any,
) -> Any:
    """Use as `model.generate(**inputs, custom_generate=leadout.custom_generate)`.

    It returns what `generate` would. Drafts come from lookup and from `assistant_model`, if there
    is one. `draft_length` fixes their number a step; by default the planner decides.
    """
    from leadout.integrations.generate_loop import generate

    withheld = _arguments_of_generate()
    streamer, assistant, synced = (
        model_kwargs.pop(name, withheld.get(name))
        for name in ("streamer", "assistant_model", "synced_gpus")
    )
    try:
        if synced:
            raise LeadoutError("leadout.custom_generate cannot take synced_gpus; leave it out")
        return generate(
            model,
            assistant,
            input_ids,
            inputs_tensor,
            logits_processor,
            stopping_criteria,
            generation_config,
            streamer,
            draft_length,
            model_kwargs,
        )
    finally:
        if streamer is not None:  # after an error too, or its reader would wait for ever
            streamer.end()


def _arguments_of_generate() -> Mapping[str, Any]:
    """`generate` hands a custom function neither its streamer nor its assistant, whatever that
    function's signature. They can only be read from the call itself."""
    from transformers import GenerationMixin

    code, frame = inspect.unwrap(GenerationMixin.generate).__code__, inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return {} if frame is None else dict(frame.f_locals)
