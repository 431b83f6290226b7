"""Speculation for transformers' `generate`, as its `custom_generate=`."""

import inspect
from collections.abc import Callable, Mapping
from functools import update_wrapper
from typing import Any, Generic, ParamSpec

from leadout.errors import LeadoutError

P = ParamSpec("P")


class _KeepsTokenizer(Generic[P]):
    """Lets `generate(stop_strings=..., tokenizer=...)` work with the function that it wraps.

    `generate` takes `tokenizer` out of its keywords, and then keeps only those of the remaining
    keywords that a custom function's signature names. So it loses the tokenizer, and fails before
    it calls the function. Its look at the signature is the one moment to put the keyword back.
    """

    def __init__(self, function: Callable[P, Any]) -> None:
        self._function = function
        update_wrapper(self, function)

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> Any:
        return self._function(*arguments, **keywords)

    @property
    def __signature__(self) -> inspect.Signature:
        caller = _locals_of("_extract_generation_mode_kwargs")
        tokenizer = caller.get("generation_mode_kwargs", {}).get("tokenizer")
        if tokenizer is not None and "kwargs" in caller:
            caller["kwargs"]["tokenizer"] = tokenizer
        return inspect.signature(self._function)


@_KeepsTokenizer
def custom_generate(
    model: Any,
    input_ids: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    *,
    draft_length: int | None = None,
    inputs_tensor: Any = None,
    tokenizer: Any = None,  # `generate` builds the criterion for stop_strings with it
    **model_kwargs: Any,
) -> Any:
    """Use as `model.generate(**inputs, custom_generate=leadout.custom_generate)`.

    It returns what `generate` would. Drafts come from lookup and from `assistant_model`, if there
    is one. `draft_length` fixes their number a step; by default the planner decides.
    """
    from leadout.integrations.generate_loop import generate

    # `generate` hands a custom function neither its streamer nor its assistant, whatever that
    # function's signature. They can only be read from the call itself.
    withheld = _locals_of("generate")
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


def _locals_of(method: str) -> Mapping[str, Any]:
    """The variables of the nearest running call of that method of transformers' GenerationMixin."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_qualname != f"GenerationMixin.{method}":
        frame = frame.f_back
    return {} if frame is None else dict(frame.f_locals)
