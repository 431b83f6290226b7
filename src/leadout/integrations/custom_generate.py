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
    stop_strings: Any = None,
    **model_kwargs: Any,
) -> Any:
    """Use as `model.generate(**inputs, custom_generate=leadout.custom_generate)`.

    It returns what `generate` would. Drafts come from lookup and from `assistant_model`, if there
    is one. `draft_length` fixes their number a step; by default the planner decides.
    """
    from leadout.integrations.generate_loop import generate

    # `generate` passes these three arguments to no custom function, whatever its signature.
    given = _arguments_of_generate()
    streamer, assistant, synced = (
        model_kwargs.pop(name, given.get(name))
        for name in ("streamer", "assistant_model", "synced_gpus")
    )
    try:
        if synced:
            raise LeadoutError("leadout.custom_generate cannot take synced_gpus; leave it out")
        # Naming `stop_strings` in the signature brings it here. Otherwise `generate` would ask for
        # the `tokenizer` that the caller did pass, and that it dropped itself.
        if stop_strings:
            raise LeadoutError(
                "leadout.custom_generate cannot take stop_strings, because transformers withholds "
                "the tokenizer; pass stopping_criteria=[transformers.StopStringCriteria(tokenizer, "
                f"{stop_strings!r})] in place of stop_strings and tokenizer"
            )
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
    """A copy of the public arguments of the `generate` call that is running."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_qualname != "GenerationMixin.generate":
        frame = frame.f_back
    if frame is None:
        return {}
    call = inspect.getargvalues(frame)
    return {name: call.locals[name] for name in call.args}
