"""Turns the engine's updates for one sequence into the deltas that the protocols render."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from leadout.constraints.validation import check_answer
from leadout.engine.marks import Marker
from leadout.engine.results import Completion
from leadout.engine.sequence import Sequence
from leadout.errors import SchemaError
from leadout.server.async_engine import AnswerUpdate
from leadout.server.events import Delta, Echo, Ending, Part
from leadout.server.requests import Request
from leadout.server.tools.form import ToolForm
from leadout.server.tools.reader import AnswerReader
from leadout.text import Tokenizer


@dataclass(frozen=True)
class ChatReading:
    """How the text of a chat's answer is split into its thought, its words and its calls."""

    reader: AnswerReader
    form: ToolForm

    def described(self) -> dict[str, Any]:
        """For a receipt, so that `verify` can split the text in the same way."""
        offer = self.reader.offer
        functions = offer.functions if offer else ()
        return {
            "form": self.form.name,
            "functions": [{"name": f.name, "parameters": f.parameters} for f in functions],
            "parallel": offer.parallel if offer else True,
        }


class Answer:
    def __init__(
        self, request: Request, sequence: Sequence, tokenizer: Tokenizer, chat: ChatReading | None
    ) -> None:
        """`chat` is None for a raw prompt, whose answer is all text."""
        self.sequence, self._request, self._chat = sequence, request, chat
        self._prompt = sequence.caches.source or sequence.tokens[:]
        self._marker = Marker(tokenizer) if request.trace else None
        self._parts: list[Part] = []
        self._echo: Echo | None = None

    def delta(self, update: AnswerUpdate) -> Delta:
        """The last delta blocks while the answer is validated against its schema, and raises
        SchemaError if it does not fit."""
        chunk, completion, output = update.chunk, update.completion, self.sequence.output
        parts = [Part("text", chunk.text)]
        if self._chat:
            is_cut = completion is not None and completion.finish_reason == "length"
            parts = self._chat.reader.add(chunk.text, last=completion is not None, cut=is_cut)
        self._parts += parts
        is_first = self._echo is None
        self._echo = self._echo or Echo(self._prompt, output.prompt_logprobs, output.prompt_ranks)
        # OpenAI omits the end token's log-probability. With token ids, every id needs one.
        hidden = () if self._request.returns_token_ids else self.sequence.sampler.rules.end
        return Delta(
            update.index,
            parts,
            chunk.token_ids,
            logprobs=[entry for entry in chunk.logprobs or () if entry.token_id not in hidden],
            trace=self._marker.add(chunk) if self._marker else [],
            echo=self._echo if is_first else None,
            ending=self._ending(completion, self._echo) if completion else None,
        )

    def _ending(self, completion: Completion, echo: Echo) -> Ending:
        text, reason, chat = self.sequence.output.text, completion.finish_reason, self._chat
        if chat and reason == "stop" and text.stop_string is None:
            self._check_schemas(chat.reader)
        if chat and completion.receipt:
            receipt = completion.receipt | {"tools": chat.described()}
            completion = replace(completion, receipt=receipt)
        has_called = chat is not None and chat.reader.has_called
        return Ending(
            "tool_calls" if has_called and reason == "stop" else reason,
            completion,
            text.stop_string,
            text.thought_tokens,
            echo,
        )

    def _check_schemas(self, reader: AnswerReader) -> None:
        """The engine checks a schema that it was given, but not those that are inside a grammar."""
        schema = self._request.settings.json_schema
        is_inside = self.sequence.sampler.settings.json_schema is None
        if schema is not None and is_inside and not reader.has_called:
            check_answer(schema, "".join(part.text for part in self._parts if part.kind == "text"))
        functions = reader.offer.functions if reader.offer else ()
        strict = {function.name: function.parameters for function in functions if function.strict}
        for name, arguments in _calls(self._parts):
            try:
                if parameters := strict.get(name):
                    check_answer(parameters, arguments)
            except SchemaError as error:
                raise SchemaError(f"in a call of the strict tool {name}, {error}") from None


def _calls(parts: list[Part]) -> Iterator[tuple[str, str]]:
    """Each call's name and arguments."""
    starts = [index for index, part in enumerate(parts) if part.kind == "call"]
    for start, end in zip(starts, [*starts[1:], len(parts)], strict=False):
        yield parts[start].text, "".join(p.text for p in parts[start:end] if p.kind == "arguments")
