"""From a conversation to the tokens of its prompt."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from operator import not_
from typing import Any, Literal

from leadout.errors import LeadoutError
from leadout.text.markers import CALL_MARKERS, Escaper, marker_tokens
from leadout.text.messages import checked_messages
from leadout.text.thinking import THINK_TAGS, ThinkingForm, ThoughtSplitter, thinking_form
from leadout.text.tokenizer import Tokenizer

# Whether the prompt has opened a thought, leaves that to a model that thinks, or neither.
Thought = Literal["open", "optional", "unexpected"]


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    thinking: ThinkingForm | None  # None where all that follows is the answer
    thought: Thought
    has_tools: bool

    def splitter(self) -> ThoughtSplitter:
        return ThoughtSplitter(self.thinking, opened=self.thought == "open")


class ChatEncoder:
    """Only the template's own markers become control tokens. Those in messages stay text."""

    def __init__(self, tokenizer: Tokenizer, context: int, special_tokens: bool = False) -> None:
        """`special_tokens` adds the start and end tokens, which an encoder needs."""
        self._tokenizer, self._context, self._special_tokens = tokenizer, context, special_tokens

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> ChatPrompt:
        turns = checked_messages(messages)
        template, escaper = self._tokenizer.template(chat_template, tools), Escaper(self._tokenizer)
        declared = thinking_form(template)
        form = declared or THINK_TAGS
        unfinished = _unfinished_answer(turns) if continue_final_message else None
        turns = self._escaped(turns, escaper, template, form)
        end = secrets.token_hex(16)  # marks where the last message ends in the template's text
        if unfinished is not None:
            turns[-1] |= {"content": turns[-1]["content"] + end}
        text = self._tokenizer.render_chat(
            turns,
            tools=escaper.escape(tools, self._special),
            chat_template=chat_template,
            template_kwargs=self._escaped_variables(template_kwargs, escaper),
        )
        thought: Thought = "optional" if declared else "unexpected"
        if unfinished is not None:
            text, found, _ = text.partition(end)
            if not found:
                raise LeadoutError(
                    "the chat template leaves out the last message, so it cannot be continued; "
                    "pass another chat_template"
                )
            is_open = form.opening in unfinished and form.closing not in unfinished
            thought = "open" if is_open else "unexpected"
        elif text.rstrip().endswith(form.opening):
            thought = "open"
        elif text.rstrip().endswith(form.closing):
            thought = "unexpected"
        tokens = escaper.encode(text, special_tokens=self._special_tokens, limit=self._context)
        is_answering = unfinished is not None and thought != "open"
        return ChatPrompt(tokens, None if is_answering else form, thought, bool(tools))

    def shown_tokens(self, prompt: ChatPrompt) -> frozenset[int]:
        """The markers that must reach the answer's text, even if they are special tokens."""
        calls, form = CALL_MARKERS if prompt.has_tools else (), prompt.thinking
        return frozenset(
            token
            for marker, token in self._markers.items()
            if marker in calls or (form and form.holds(marker))
        )

    def _escaped(
        self, turns: list[dict[str, Any]], escaper: Escaper, template: str, form: ThinkingForm
    ) -> list[dict[str, Any]]:
        """An earlier answer holds its thought and its calls, and a system prompt may show how to
        write them, so those markers stay tokens there. A marker that also ends a turn does not."""
        of_answers = {*CALL_MARKERS, *(() if form.resumption else (form.opening, form.closing))}
        trusted = [m for m in self._special if not any(m in text for text in of_answers)]
        untrusted = [m for m in self._markers if m in self._special or m in template]
        is_trusted = [turn["role"] in ("system", "developer", "assistant") for turn in turns]
        own = iter(escaper.escape([*compress(turns, is_trusted)], trusted))
        others = iter(escaper.escape([*compress(turns, map(not_, is_trusted))], untrusted))
        return [next(own if trust else others) for trust in is_trusted]

    def _escaped_variables(self, variables: Any, escaper: Escaper) -> Any:
        if not isinstance(variables, Mapping):
            return variables
        return {
            name: value if str(name).endswith("_token") else escaper.escape(value, self._special)
            for name, value in variables.items()
        }

    @cached_property
    def _markers(self) -> dict[str, int]:
        return marker_tokens(self._tokenizer.vocabulary)

    @cached_property
    def _special(self) -> dict[str, int]:
        special = self._tokenizer.vocabulary.special
        return {marker: token for marker, token in self._markers.items() if token in special}


def _unfinished_answer(turns: Sequence[Mapping[str, Any]]) -> str:
    if turns[-1]["role"] != "assistant" or turns[-1].get("tool_calls"):
        raise LeadoutError(
            "only an assistant's message without tool calls can be continued; "
            "end with one, or leave out continue_final_message"
        )
    return str(turns[-1]["content"])
