"""Turns a request into the engine's sequences."""

from collections import abc
from dataclasses import replace

from leadout.engine.llm_engine import LLMEngine
from leadout.engine.sequence import Sequence
from leadout.errors import LeadoutError, PromptTooLongError
from leadout.kernels import Floats
from leadout.server.answers import Answer, ChatReading
from leadout.server.chat_format import ChatFormat
from leadout.server.defaults import Defaults
from leadout.server.refusals import Refusal, within_context
from leadout.server.requests import Conversation, Offer, RawPrompts, Request
from leadout.server.tools.grammar import answer_grammar
from leadout.server.tools.reader import AnswerReader
from leadout.settings import Settings
from leadout.text import Tokenizer
from leadout.text.chat import ChatPrompt
from leadout.text.infill import infill_prompt
from leadout.text.markers import Escaper


class Generator:
    """Turns requests into sequences. It is thread-safe."""

    def __init__(self, engine: LLMEngine, chat_format: ChatFormat, defaults: Defaults) -> None:
        self._inputs, self._tokenizer = engine.inputs, engine.target.tokenizer
        self._format, self._defaults = chat_format, defaults

    def prompt(self, conversation: Conversation) -> ChatPrompt:
        return self._format.prompt(self._defaults.for_conversation(conversation))

    def prepare(self, request: Request) -> list[Answer]:
        """Raises whatever is wrong with the request, before any of it runs."""
        prompt, started = request.prompt, list[tuple[Sequence, ChatReading | None]]()
        settings = self._defaults.for_settings(request.settings)
        with (
            within_context(self._inputs.context),
            self._tokenizer.segments.reusing(request.cache_salt),
        ):
            if isinstance(prompt, RawPrompts):
                started += ((each, None) for each in self._for_raw(prompt, settings, request.n))
            else:
                started += self._for_conversation(prompt, settings, request.n)
        for sequence, _ in started:
            sequence.caches.salt = request.cache_salt
        return [Answer(request, sequence, self._tokenizer, chat) for sequence, chat in started]

    def _for_raw(self, raw: RawPrompts, settings: Settings, n: int) -> abc.Iterator[Sequence]:
        for prompt in raw.prompts:
            if not raw.suffix:
                yield from (self._inputs.for_text(prompt, settings, choice) for choice in range(n))
                continue
            if not isinstance(prompt, str):
                raise Refusal("with suffix, the prompt must be text; send it so", "suffix")
            try:
                infill = infill_prompt(self._tokenizer, prompt, raw.suffix, self._inputs.context)
            except PromptTooLongError:
                raise
            except LeadoutError as error:
                raise Refusal(str(error), "suffix") from None
            yield from (self._inputs.for_infill(infill, settings, choice) for choice in range(n))

    def _for_conversation(
        self, conversation: Conversation, settings: Settings, n: int
    ) -> list[tuple[Sequence, ChatReading]]:
        prompt, form, offer = self.prompt(conversation), self._format.form, conversation.offer
        if settings.regex is not None or settings.grammar is not None:
            if offer:
                name = "grammar" if settings.regex is None else "regex"
                raise Refusal(f"{name} cannot be combined with tools; leave out one of them", name)
            # A regex or a grammar describes the whole output, so none of it is a thought.
            prompt = replace(prompt, thinking=None, thought="unexpected")
        budget = conversation.thinking_budget
        if budget and prompt.thought != "unexpected":
            processor = ThinkingBudget(self._tokenizer, prompt, budget)
            settings = replace(settings, logits_processors=[processor])

        def sequences(offer: Offer | None) -> list[Sequence]:
            chosen = settings
            if grammar := answer_grammar(
                self._tokenizer, prompt, form, offer, settings.json_schema
            ):
                chosen = replace(settings, json_schema=None, grammar=grammar)
            return [self._inputs.for_chat_prompt(prompt, chosen, choice) for choice in range(n)]

        try:
            started = sequences(offer)
        except LeadoutError:
            # A non-strict tool's schema may not compile. Retry, enforcing only the strict schemas.
            if offer is None or (freer := offer.with_only_strict_schemas()) == offer:
                raise
            started = sequences(freer)
        return [
            (sequence, ChatReading(AnswerReader(prompt.splitter(), form, offer), form))
            for sequence in started
        ]


class ThinkingBudget:
    """A logits processor. It is a pure function of the tokens, so drafts change nothing."""

    def __init__(self, tokenizer: Tokenizer, prompt: ChatPrompt, budget: int) -> None:
        assert prompt.thinking
        self._spelling, self._prompt = tokenizer.vocabulary.spelling, prompt
        self._start, self._end = len(prompt.tokens), len(prompt.tokens) + budget
        closing = prompt.thinking.closing
        self._closing = Escaper(tokenizer).encode(
            closing, special_tokens=False, limit=len(closing), starts=False
        )

    def __call__(self, tokens: abc.Sequence[int], logits: Floats) -> Floats:
        if 0 <= (over := len(tokens) - self._end) < len(self._closing):
            splitter = self._prompt.splitter()
            spelled = b"".join(map(self._spelling, tokens[self._start : self._end]))
            splitter.add(spelled.decode(errors="replace"))
            if splitter.is_thinking:
                logits.fill(float("-inf"))
                logits[self._closing[over]] = 0
        return logits
