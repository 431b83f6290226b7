"""A loaded model."""

import time
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, overload

from leadout.engine.inputs import Messages, Prompt
from leadout.engine.inputs import Target as Target
from leadout.engine.llm_engine import LLMEngine
from leadout.engine.results import Completion
from leadout.engine.sequence import Sequence
from leadout.engine.streams import Progress, Stream, chunks_of, complete_all
from leadout.errors import LeadoutError
from leadout.settings import BatchLimits, Settings, from_keywords
from leadout.speculation.drafters.protocol import Drafts


class LLM:
    """Made by `leadout.load`. Threads may share it, and their answers then share its passes."""

    def __init__(
        self, target: Target, drafts: Drafts, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._target, self._drafts = target, drafts
        self._engine = LLMEngine(target, drafts, BatchLimits(prefix_memory=None), clock)

    @property
    def draft(self) -> str:
        """What drafts for this model, in words."""
        return self._drafts.description

    @property
    def context(self) -> int:
        return self._target.model.context_length

    def encode(self, text: str) -> list[int]:
        """The tokens that `generate` would prefill for this text."""
        return self._target.tokenizer.encode(text)

    def decode(self, token_ids: abc.Sequence[int]) -> str:
        checked = self._engine.inputs.token_ids(token_ids, "the text to decode")
        return self._target.tokenizer.decode(checked)

    def clear_cache(self) -> None:
        """Drop the keys and values that are kept from the last answer for the next to reuse."""
        self._engine.scheduler.prefixes.clear()

    @overload
    def generate(self, prompt: Prompt, *, stream: Literal[True], **settings: Any) -> Stream: ...
    @overload
    def generate(
        self, prompt: Prompt, *, stream: Literal[False] = False, **settings: Any
    ) -> Completion: ...
    def generate(
        self,
        prompt: Prompt,
        *,
        stream: bool = False,
        progress: Progress | None = None,
        **settings: Any,
    ) -> Completion | Stream:
        """Continue raw text or token ids. The settings are those of `leadout.settings.Settings`.

        `progress(read, total)` is called between the chunks of a long prompt.
        """
        sequence = self._engine.inputs.for_text(prompt, from_keywords(Settings, settings))
        return self._deliver(sequence, stream, progress)

    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **settings: Any) -> Stream: ...
    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[False] = False, **settings: Any
    ) -> Completion: ...
    def chat(
        self,
        messages: Messages,
        *,
        stream: bool = False,
        progress: Progress | None = None,
        tools: abc.Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        **settings: Any,
    ) -> Completion | Stream:
        """Write the assistant's next turn, through the model's chat template.

        With `continue_final_message`, write the rest of the last message, which is the assistant's.
        """
        sequence = self._engine.inputs.for_chat(
            messages,
            from_keywords(Settings, settings),
            tools=tools,
            chat_template=chat_template,
            template_kwargs=template_kwargs,
            continue_final_message=continue_final_message,
        )
        return self._deliver(sequence, stream, progress)

    def generate_many(self, prompts: Iterable[Prompt], **settings: Any) -> list[Completion]:
        """What `generate` gives for each prompt, generated as one batch."""
        checked = from_keywords(Settings, settings)
        return self._many(prompts, lambda prompt: self._engine.inputs.for_text(prompt, checked))

    def chat_many(self, conversations: Iterable[Messages], **settings: Any) -> list[Completion]:
        """What `chat` gives for each conversation, generated as one batch."""
        names = "tools", "chat_template", "template_kwargs", "continue_final_message"
        template = {name: settings.pop(name, None) for name in names}
        checked, inputs = from_keywords(Settings, settings), self._engine.inputs
        return self._many(conversations, lambda item: inputs.for_chat(item, checked, **template))

    def _many(self, items: Iterable[Any], start: Callable[[Any], Sequence]) -> list[Completion]:
        if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
            raise LeadoutError(f"the prompts cannot be one {type(items).__name__}; pass a list")
        sequences = []
        for index, item in enumerate(items):
            try:
                sequences.append(start(item))
            except LeadoutError as error:
                raise type(error)(f"item {index}: {error}") from None
        return complete_all(self._engine, sequences)

    def _deliver(self, sequence: Sequence, stream: object, progress: object) -> Completion | Stream:
        if not isinstance(stream, bool | None):
            raise LeadoutError(f"stream must be True or False, not {repr(stream)[:80]}")
        if not (progress is None or callable(progress)):
            raise LeadoutError("progress must be a function of (read, total), or None")
        answer = Stream(chunks_of(self._engine, sequence, progress))
        return answer if stream else answer.result()
