"""A loaded model."""

import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, Self, overload

from leadout.api.drafts import Drafts
from leadout.drafters.prediction import PredictionDrafter
from leadout.engine.beams import BeamRequest
from leadout.engine.loop import Engine
from leadout.engine.request import Request, Session, Team
from leadout.engine.results import Chunk, Completion
from leadout.errors import LeadoutError, PromptTooLongError
from leadout.models.protocol import Model
from leadout.sampling.sampler import Sampler
from leadout.sampling.token_rules import TokenRules
from leadout.settings import Settings, from_keywords
from leadout.text import TextStream, Tokenizer

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Progress = Callable[[int, int], None]

log = logging.getLogger("leadout")


@dataclass(frozen=True)
class Target:
    name: str
    model: Model
    tokenizer: Tokenizer
    rules: TokenRules


class Stream:
    """Yields an answer's chunks. Dropping or closing it cancels the rest."""

    def __init__(self, request: Request, chunks: Generator[Chunk, None, None]) -> None:
        self._request, self._chunks = request, chunks

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        return next(self._chunks)

    def close(self) -> None:
        self._chunks.close()

    def result(self) -> Completion:
        """Write whatever is left, and return the whole answer."""
        deque(self, maxlen=0)
        if self._request.finish_reason is None:
            raise LeadoutError("the stream ended early, so it has no result; start it again")
        return self._request.completion()


class LLM:
    """Made by `leadout.load`. Safe to share between threads."""

    def __init__(
        self, target: Target, drafts: Drafts, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._target, self._drafts = target, drafts
        self._engine = Engine(target.model, drafts.drafters, clock)
        self._stepping = threading.RLock()  # a logits processor may call the model
        self._last_session: deque[Session] = deque(maxlen=1)

    @property
    def draft(self) -> str:
        """What guesses for this model, in words."""
        return self._drafts.description

    @property
    def context(self) -> int:
        return self._target.model.context_length

    def encode(self, text: str) -> list[int]:
        """The tokens that `generate` would read for this text."""
        return self._target.tokenizer.encode(text)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._target.tokenizer.decode(self._token_ids(token_ids, "the text to decode"))

    def clear_cache(self) -> None:
        """Drop the keys and values that are kept from the last answer for the next to reuse."""
        self._last_session.clear()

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
        checked = from_keywords(Settings, settings)
        if isinstance(prompt, str):
            prompt = self._target.tokenizer.encode(prompt, limit=self.context)
        return _delivered(self._start(prompt, checked, progress, continues=True), stream)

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
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Completion | Stream:
        """Write the assistant's next turn, through the model's chat template."""
        checked, tokenizer = from_keywords(Settings, settings), self._target.tokenizer
        text = tokenizer.render_chat(
            messages, tools=tools, chat_template=chat_template, template_kwargs=template_kwargs
        )
        has_encoder = self._target.rules.decoder_start is not None
        prompt = tokenizer.encode(text, special_tokens=has_encoder, limit=self.context)
        return _delivered(self._start(prompt, checked, progress, continues=False), stream)

    def _start(
        self, prompt: Sequence[int], settings: Settings, progress: Progress | None, continues: bool
    ) -> Stream:
        target, rules = self._target, self._target.rules
        tokens, source = self._checked(prompt), tuple[int, ...]()
        if rules.decoder_start is not None:
            tokens, source = [rules.decoder_start], tuple(tokens)
        self._token_ids(list(settings.logit_bias), "logit_bias")
        if not (progress is None or callable(progress)):
            raise LeadoutError("progress must be a function of (read, total), or None")
        room = self.context - len(tokens)
        if settings.min_tokens > room:
            raise LeadoutError(
                f"min_tokens is {settings.min_tokens}, but the context leaves {room}; lower it"
            )
        max_tokens = min(room, settings.max_tokens or room)
        sampler = Sampler(settings, rules, target.model.vocab_size, len(tokens), max_tokens)
        request = (BeamRequest if settings.num_beams > 1 else Request)(
            tokens,
            sampler,
            secrets.randbits(31) if settings.seed is None else settings.seed,
            TextStream(target.tokenizer, tokens if continues else (), settings.stop),
            Session(source),
            self._team(settings),
        )
        return Stream(request, self._write(request, progress))

    def _team(self, settings: Settings) -> Team:
        prediction = None
        if settings.prediction:
            try:
                guess = self._target.tokenizer.encode(
                    settings.prediction, special_tokens=False, limit=self.context
                )
            except LeadoutError as error:
                raise LeadoutError(str(error).replace("the prompt", "the prediction")) from None
            prediction = PredictionDrafter(guess)
        # A processor with state would be shown drafts that never come to be.
        stateful = any(getattr(item, "stateful", False) for item in settings.logits_processors)
        kind = settings.temperature == 0, settings.rule == "coupled"
        with self._stepping:  # another thread's step may be changing the calibration
            team = self._engine.team(kind, settings.speculate and not stateful, prediction)
        if settings.speculate and not team.drafters:
            cause = "a logits processor is stateful" if stateful else "the model has no draft"
            if settings.lossy:
                raise LeadoutError(f"lenience acts only on drafts, but {cause}; leave it out")
            if settings.draft_length or prediction:
                log.warning("nothing is drafted, as %s", cause)
        return team

    def _write(self, request: Request, progress: Progress | None) -> Generator[Chunk, None, None]:
        with suppress(IndexError):
            if (last := self._last_session.pop()).source == request.session.source:
                request.session = last
            del last
        try:
            with suppress(GeneratorExit):  # it comes between two steps, when the caches are sound
                while request.finish_reason is None:
                    with self._stepping:
                        (chunk,) = self._engine.step([request])
                    if chunk is not None:
                        yield chunk
                    elif progress:
                        total = len(request.tokens)
                        progress(total - self._engine.unread(request), total)
            self._last_session.append(request.session)
        except MemoryError:
            raise LeadoutError("out of memory; use fewer tokens or smaller weights") from None
        finally:
            request.session = Session(())  # a kept stream must not hold the caches

    def _checked(self, prompt: Sequence[int]) -> list[int]:
        rules = self._target.rules
        if _is_list(prompt) and len(prompt) + (rules.decoder_start is None) > self.context:
            raise PromptTooLongError(
                f"the prompt has {len(prompt)} tokens, which leaves no room to answer in a context "
                f"of {self.context}; shorten it"
            )
        if tokens := self._token_ids(prompt, "the prompt"):
            return tokens
        if rules.start is None:
            raise LeadoutError(
                "the prompt is empty and this model has no start token; give some text"
            )
        return [rules.start]

    def _token_ids(self, tokens: Sequence[int], where: str) -> list[int]:
        if not _is_list(tokens):
            raise LeadoutError(f"{where} cannot be {type(tokens).__name__}; pass a list of ids")
        size = self._target.model.vocab_size
        for token in tokens:
            if not isinstance(token, int | Integral) or not 0 <= token < size:
                raise LeadoutError(
                    f"{where} holds {repr(token)[:40]}, but token ids run from 0 to {size - 1}; "
                    "use ids of this model's tokenizer"
                )
        return [int(token) for token in tokens]


def _is_list(value: object) -> bool:
    if isinstance(value, str | bytes | bytearray):
        return False
    return isinstance(value, Sequence) or getattr(value, "ndim", None) == 1


def _delivered(answer: Stream, stream: object) -> Completion | Stream:
    if not isinstance(stream, bool | None):
        raise LeadoutError(f"stream must be True or False, not {repr(stream)[:80]}")
    return answer if stream else answer.result()
