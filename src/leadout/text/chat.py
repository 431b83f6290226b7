"""From a conversation to the tokens of its prompt."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal

from leadout.errors import LeadoutError
from leadout.text.markers import CALL_MARKERS, Escaper, escaped, marker_tokens
from leadout.text.messages import checked_messages
from leadout.text.thinking import FORMS, THINK_TAGS, ThinkingForm, ThoughtSplitter, thinking_form
from leadout.text.tokenizer import Tokenizer

# "open": the prompt has begun a thought. "optional": the model may begin one. "unexpected":
# neither.
Thought = Literal["open", "optional", "unexpected"]

# In the text of these messages, the markers of a thought and of a call stay tokens.
TRUSTED_ROLES = ("system", "developer", "assistant")


def as_text(text: str) -> str:
    """Escapes the markers in a client's text, so that it can go inside a trusted message."""
    thoughts = (m for form in FORMS for m in (form.opening.removesuffix("thought"), form.closing))
    return str(escaped(text, [*CALL_MARKERS, *thoughts]))


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    thinking: ThinkingForm | None  # None if the model can write no thought here
    thought: Thought
    has_tools: bool
    follows_user: bool = True  # false in a tool loop, where an answer follows the last user message

    def splitter(self) -> ThoughtSplitter:
        return ThoughtSplitter(self.thinking, opened=self.thought == "open")


@dataclass(frozen=True)
class _MarkerSets:
    """A vocabulary's marker tokens, grouped by how one template uses them."""

    every: frozenset[str]
    control: frozenset[str]  # the others, such as Gemma's <table>, are ordinary words to the model
    kept: frozenset[str]  # that stay tokens in the text of a trusted message
    not_kept: frozenset[str]  # the rest of `control`


class ChatEncoder:
    """Only characters that the template itself wrote can form a control token.

    Markers in the input are escaped before rendering, so that the template does not act on them.
    Any that the template then assembles from pieces of the input are escaped afterwards.
    """

    def __init__(self, tokenizer: Tokenizer, context: int, special_tokens: bool = False) -> None:
        """`special_tokens` adds the start and end tokens, which an encoder needs."""
        self._tokenizer, self._context, self._special_tokens = tokenizer, context, special_tokens
        self._sets_for = lru_cache(maxsize=8)(self._marker_sets)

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
        markers = self._sets_for(template)
        turns = _escaped_turns(turns, escaper, markers)
        end = secrets.token_hex(16)  # marks where the last message ends in the template's text
        if unfinished is not None:
            turns[-1] |= {"content": turns[-1]["content"] + end}
        variables = _escaped_variables(template_kwargs, escaper, markers.control)
        kept = dict.fromkeys(TRUSTED_ROLES, sorted(markers.kept))
        rendering = self._tokenizer.trace_chat(
            turns, escaper.escape(tools, markers.control), chat_template, variables, kept
        )
        text = escaper.escape_forged(rendering, markers.every, markers.control)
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
        speakers = [turn["role"] for turn in turns if turn["role"] in ("user", "assistant")]
        follows_user = speakers[-1:] != ["assistant"]
        return ChatPrompt(
            tokens, None if is_answering else form, thought, bool(tools), follows_user
        )

    def shown_tokens(self, prompt: ChatPrompt) -> frozenset[int]:
        """The markers that must reach the answer's text, even if they are special tokens."""
        calls, form = CALL_MARKERS if prompt.has_tools else (), prompt.thinking
        return frozenset(
            token
            for marker, token in self._markers.items()
            if marker in calls or (form and form.holds(marker))
        )

    def _marker_sets(self, template: str) -> _MarkerSets:
        markers, special = self._markers, self._tokenizer.vocabulary.special
        control = frozenset(m for m, token in markers.items() if token in special or m in template)
        # An earlier answer holds its thought and its calls, and a system prompt may show how to
        # write them. Harmony's thought is left out, since its markers also end a turn.
        form = thinking_form(template) or THINK_TAGS
        thought = "" if form.resumption else f"{form.opening} {form.closing}"
        kept = frozenset(m for m in markers if m in CALL_MARKERS or m in thought)
        return _MarkerSets(frozenset(markers), control, kept, control - kept)

    @cached_property
    def _markers(self) -> dict[str, int]:
        return marker_tokens(self._tokenizer.vocabulary)


def _escaped_turns(
    turns: list[dict[str, Any]], escaper: Escaper, markers: _MarkerSets
) -> list[dict[str, Any]]:
    trusted = [
        {name: value for name, value in turn.items() if isinstance(value, str)}
        if turn["role"] in TRUSTED_ROLES
        else {}
        for turn in turns
    ]
    rest = [turn | dict.fromkeys(texts) for turn, texts in zip(turns, trusted, strict=True)]
    parts = escaper.escape(rest, markers.control), escaper.escape(trusted, markers.not_kept)
    return [turn | texts for turn, texts in zip(*parts, strict=True)]


def _escaped_variables(variables: Any, escaper: Escaper, control: frozenset[str]) -> Any:
    if not isinstance(variables, Mapping):
        return variables
    return {
        name: value if str(name).endswith("_token") else escaper.escape(value, control)
        for name, value in variables.items()
    }


def _unfinished_answer(turns: Sequence[Mapping[str, Any]]) -> str:
    if turns[-1]["role"] != "assistant" or turns[-1].get("tool_calls"):
        raise LeadoutError(
            "only an assistant's message without tool calls can be continued; "
            "end with one, or leave out continue_final_message"
        )
    return str(turns[-1]["content"])
