"""A loaded model."""

import time
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, Literal, overload

from leadout.engine.cache_manager import PrefixReuse
from leadout.engine.inputs import Messages, Prompt
from leadout.engine.inputs import Target as Target
from leadout.engine.llm_engine import LLMEngine
from leadout.engine.results import Completion
from leadout.engine.sequence import Sequence
from leadout.engine.streams import Progress, Stream, chunks_of, complete_all
from leadout.errors import LeadoutError
from leadout.settings import MAX_BATCH, Settings, derived_seed, from_keywords
from leadout.speculation.drafters.protocol import Drafts


class LLM:
    """Made by `leadout.load`. Threads may share it, and their answers then share its passes."""

    def __init__(
        self, target: Target, drafts: Drafts, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._target, self._drafts = target, drafts
        self._engine = LLMEngine(target, drafts, clock=clock, reuse=PrefixReuse(last_only=True))

    @property
    def draft(self) -> str:
        """What drafts for this model, in words."""
        return self._drafts.description

    @property
    def context(self) -> int:
        return self._target.model.context_length

    @property
    def digest(self) -> str | None:
        """Identifies the model by the contents of its files. None if it did not come from files."""
        return self._target.digest

    def encode(self, text: str) -> list[int]:
        """The tokens that `generate` would prefill for this text."""
        return self._target.tokenizer.encode(text)

    def decode(self, token_ids: abc.Sequence[int]) -> str:
        checked = self._engine.inputs.token_ids(token_ids, "the text to decode")
        return self._target.tokenizer.decode(checked)

    def clear_cache(self) -> None:
        """Drop the keys and values that are kept from the last answer for the next to reuse."""
        self._engine.caches.prefixes.clear()

    @overload
    def generate(self, prompt: Prompt, *, stream: Literal[True], **settings: Any) -> Stream: ...
    @overload
    def generate(
        self, prompt: Prompt, *, n: int, stream: Literal[False] = False, **settings: Any
    ) -> list[Completion]: ...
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
        n: int | None = None,
        **settings: Any,
    ) -> Completion | list[Completion] | Stream:
        """Continue raw text or token ids. The settings are those of `leadout.settings.Settings`.

        With `n`, return a list of that many answers. `seed` may then be a list, with one for each.
        `progress(read, total)` is called between the chunks of a long prompt.
        """
        start = partial(self._engine.inputs.for_text, prompt)
        return self._answer(start, settings, n, stream, progress)

    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **settings: Any) -> Stream: ...
    @overload
    def chat(
        self, messages: Messages, *, n: int, stream: Literal[False] = False, **settings: Any
    ) -> list[Completion]: ...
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
        n: int | None = None,
        tools: abc.Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        **settings: Any,
    ) -> Completion | list[Completion] | Stream:
        """Write the assistant's next turn, through the model's chat template.

        With `continue_final_message`, write the rest of the last message, which is the assistant's.
        """
        start = partial(
            self._engine.inputs.for_chat,
            messages,
            tools=tools,
            chat_template=chat_template,
            template_kwargs=template_kwargs,
            continue_final_message=continue_final_message,
        )
        return self._answer(start, settings, n, stream, progress)

    @overload
    def generate_many(
        self, prompts: Iterable[Prompt], *, n: int, **settings: Any
    ) -> list[list[Completion]]: ...
    @overload
    def generate_many(self, prompts: Iterable[Prompt], **settings: Any) -> list[Completion]: ...
    def generate_many(
        self, prompts: Iterable[Prompt], *, n: int | None = None, **settings: Any
    ) -> list[Completion] | list[list[Completion]]:
        """What `generate` gives for each prompt, generated as one batch.

        Each prompt gets a seed of its own: one derived from `seed`, or its entry in a list.
        """
        return self._answer_many(prompts, self._engine.inputs.for_text, settings, n)

    @overload
    def chat_many(
        self, conversations: Iterable[Messages], *, n: int, **settings: Any
    ) -> list[list[Completion]]: ...
    @overload
    def chat_many(self, conversations: Iterable[Messages], **settings: Any) -> list[Completion]: ...
    def chat_many(
        self, conversations: Iterable[Messages], *, n: int | None = None, **settings: Any
    ) -> list[Completion] | list[list[Completion]]:
        """What `chat` gives for each conversation, with seeds as in `generate_many`."""
        names = "tools", "chat_template", "template_kwargs", "continue_final_message"
        template = {name: settings.pop(name, None) for name in names}
        start = partial(self._engine.inputs.for_chat, **template)
        return self._answer_many(conversations, start, settings, n)

    def _answer(
        self,
        start: Callable[[Settings], Sequence],
        keywords: Mapping[str, Any],
        n: int | None,
        stream: object,
        progress: object,
    ) -> Completion | list[Completion] | Stream:
        if not isinstance(stream, bool | None):
            raise LeadoutError(f"stream must be True or False, not {repr(stream)[:80]}")
        if not (progress is None or callable(progress)):
            raise LeadoutError("progress must be a function of (read, total), or None")
        settings, seeds = _settings_and_seeds(keywords, n)
        if n is None:
            if seeds is not None:
                raise LeadoutError(f"a list of seeds gives several answers; add n={len(seeds)}")
            answer = Stream(chunks_of(self._engine, start(settings), progress))
            return answer if stream else answer.result()
        if stream or progress:
            raise LeadoutError("stream and progress follow one answer; leave them out, or n")
        each = _choices(settings, n) if seeds is None else _seeded(settings, seeds, n, "answers")
        return complete_all(self._engine, map(start, each))

    def _answer_many(
        self,
        items: Iterable[Any],
        start: Callable[[Any, Settings], Sequence],
        keywords: Mapping[str, Any],
        n: int | None,
    ) -> list[Completion] | list[list[Completion]]:
        if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
            raise LeadoutError(f"the prompts cannot be one {type(items).__name__}; pass a list")
        items, sequences = list(items), list[Sequence]()
        settings, seeds = _settings_and_seeds(keywords, n)
        if seeds is None:
            seed = settings.seed
            seeds = [seed if seed is None else derived_seed(seed, i) for i in range(len(items))]
        for index, own in enumerate(_seeded(settings, seeds, len(items), "prompts")):
            try:
                sequences += [start(items[index], choice) for choice in _choices(own, n or 1)]
            except LeadoutError as error:
                raise type(error)(f"item {index}: {error}") from None
        answers = complete_all(self._engine, sequences)
        return answers if n is None else [answers[at : at + n] for at in range(0, len(answers), n)]


def engine_of(llm: LLM) -> LLMEngine:
    """For leadout's own tools. The engine is no part of the public interface."""
    return llm._engine


def _settings_and_seeds(
    keywords: Mapping[str, Any], n: object
) -> tuple[Settings, list[Any] | None]:
    """The checked settings, and apart from them the seeds, if `seed` is a list."""
    seed, seeds = keywords.get("seed"), None
    if isinstance(seed, list | tuple | range) or getattr(seed, "ndim", None) == 1:
        keywords, seeds = {**keywords, "seed": None}, list(keywords["seed"])
    settings = from_keywords(Settings, keywords)
    if n is None:
        return settings, seeds
    if isinstance(n, bool) or not isinstance(n, Integral) or not 1 <= int(n) <= MAX_BATCH:
        raise LeadoutError(f"n must be a whole number from 1 to {MAX_BATCH}")
    if int(n) > 1 and settings.num_beams > 1:
        raise LeadoutError("beam search gives one answer; leave out n, or num_beams")
    return settings, seeds


def _seeded(settings: Settings, seeds: list[Any], count: int, what: str) -> list[Settings]:
    if len(seeds) != count:
        raise LeadoutError(f"there are {len(seeds)} seeds for {count} {what}; give one for each")
    return [replace(settings, seed=seed) for seed in seeds]


def _choices(settings: Settings, n: int) -> list[Settings]:
    """As on the server, the answers share a seed and differ in their choice index."""
    return [replace(settings, choice=settings.choice + index) for index in range(n)]
