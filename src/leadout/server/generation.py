"""From a request to the engine's sequences, and from their updates to events."""

from collections import abc
from dataclasses import dataclass, replace

from leadout.cache.tokens import Tokens
from leadout.engine.llm_engine import LLMEngine
from leadout.engine.marks import Marker
from leadout.engine.sequence import Sequence
from leadout.errors import LeadoutError, PromptTooLongError
from leadout.kernels import PAGE_SLOTS
from leadout.server.async_engine import AnswerUpdate
from leadout.server.chat_format import ChatFormat
from leadout.server.defaults import Defaults
from leadout.server.events import Delta, Echo, Ending, Part
from leadout.server.refusals import Refusal, within_context
from leadout.server.requests import Conversation, RawPrompts, Request
from leadout.server.thinking_budget import ThinkingBudget
from leadout.server.tools.grammar import answer_grammar
from leadout.server.tools.offer import Offer
from leadout.server.tools.reader import AnswerReader
from leadout.settings import Settings
from leadout.text.chat import ChatPrompt
from leadout.text.infill import infill_prompt


@dataclass(frozen=True)
class _Answer:
    sequence: Sequence
    prompt: Tokens
    reader: AnswerReader | None  # None for a raw prompt, whose answer is all text
    marker: Marker | None


class Generation:
    """The answers to one request."""

    def __init__(self, answers: abc.Sequence[_Answer], shows_end: bool) -> None:
        """`shows_end` keeps the end token's log-probability, which OpenAI leaves out."""
        self._answers, self._shows_end, self._echoes = answers, shows_end, dict[int, Echo]()
        self.sequences = [answer.sequence for answer in answers]

    def delta(self, update: AnswerUpdate) -> Delta:
        answer, chunk, completion = self._answers[update.index], update.chunk, update.completion
        sequence, reader, echo, ending = answer.sequence, answer.reader, None, None
        parts = [Part("text", chunk.text)]
        if reader:
            parts = reader.add(chunk.text, last=completion is not None)
        if update.index not in self._echoes:
            prompt, output = sequence.caches.source or answer.prompt, sequence.output
            echo = self._echoes[update.index] = Echo(prompt, output.prompt_logprobs, ())
        if completion:
            text, has_called = sequence.output.text, reader is not None and reader.has_called
            reason = completion.finish_reason
            ending = Ending(
                "tool_calls" if has_called and reason == "stop" else reason,
                completion,
                text.stop_string,
                text.thought_tokens,
                self._echoes[update.index],
            )
        ends = () if self._shows_end else sequence.sampler.rules.end
        logprobs = [entry for entry in chunk.logprobs or () if entry.token_id not in ends]
        trace = answer.marker.add(chunk) if answer.marker else []
        return Delta(update.index, parts, chunk.token_ids, logprobs, trace, echo, ending)


class Generator:
    """Any thread may use it."""

    def __init__(self, engine: LLMEngine, chat_format: ChatFormat, defaults: Defaults) -> None:
        self._inputs, self._tokenizer = engine.inputs, engine.target.tokenizer
        self._format, self._defaults = chat_format, defaults
        engine.scheduler.prefixes.page = PAGE_SLOTS

    def prompt(self, conversation: Conversation) -> ChatPrompt:
        return self._format.prompt(self._defaults.for_conversation(conversation))

    def prepare(self, request: Request) -> Generation:
        """Raises whatever is wrong with the request, before any of it runs."""
        prompt, started = request.prompt, list[tuple[Sequence, AnswerReader | None]]()
        choices = range(request.first_choice, request.first_choice + request.n)
        settings = self._defaults.for_settings(request.settings)
        with (
            within_context(self._inputs.context),
            self._tokenizer.segments.reusing(request.cache_salt),
        ):
            if isinstance(prompt, RawPrompts):
                started += ((each, None) for each in self._for_raw(prompt, settings, choices))
            else:
                started += self._for_conversation(prompt, settings, choices)
        answers = []
        for sequence, reader in started:
            sequence.caches.salt = request.cache_salt
            marker = Marker(self._tokenizer) if request.trace else None
            answers.append(_Answer(sequence, sequence.tokens, reader, marker))
        return Generation(answers, shows_end=request.returns_token_ids)

    def _for_raw(
        self, raw: RawPrompts, settings: Settings, choices: range
    ) -> abc.Iterator[Sequence]:
        for prompt in raw.prompts:
            if not raw.suffix:
                yield from (self._inputs.for_text(prompt, settings, choice) for choice in choices)
                continue
            if not isinstance(prompt, str):
                raise Refusal("with suffix, the prompt must be text; send it so", "suffix")
            try:
                infill = infill_prompt(self._tokenizer, prompt, raw.suffix, self._inputs.context)
            except PromptTooLongError:
                raise
            except LeadoutError as error:
                raise Refusal(str(error), "suffix") from None
            yield from (self._inputs.for_infill(infill, settings, choice) for choice in choices)

    def _for_conversation(
        self, conversation: Conversation, settings: Settings, choices: range
    ) -> list[tuple[Sequence, AnswerReader]]:
        prompt, form, offer = (
            self.prompt(conversation),
            self._format.form,
            conversation.offer,
        )
        if settings.regex is not None or settings.grammar is not None:
            if offer:
                name = "grammar" if settings.regex is None else "regex"
                raise Refusal(f"{name} cannot be combined with tools; leave out one of them", name)
            prompt = replace(prompt, thinking=None, thought="unexpected")  # it describes everything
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
            return [self._inputs.for_chat_prompt(prompt, chosen, choice) for choice in choices]

        try:
            started = sequences(offer)
        except LeadoutError:
            # The schema of a tool that is not strict only guides the model, so it may be unsound.
            if offer is None or (freer := offer.with_only_strict_schemas()) == offer:
                raise
            started = sequences(freer)
        return [(sequence, AnswerReader(prompt.splitter(), form, offer)) for sequence in started]
