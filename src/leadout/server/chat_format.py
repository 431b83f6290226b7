"""Turns a conversation into a prompt, in a shape that the model's chat template takes."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, get_args

from leadout.engine.llm_engine import LLMEngine
from leadout.errors import LeadoutError
from leadout.server.alternation import (
    alternating,
    with_late_system_as_user,
    with_stray_results_as_user,
    with_two_roles,
)
from leadout.server.bodies import UnknownFields
from leadout.server.protocols.fields import Json, warn_once
from leadout.server.refusals import Refusal
from leadout.server.requests import THINKING_SWITCHES, Conversation, Effort, Turn
from leadout.server.settings import MAX_TOOLS
from leadout.server.tools.detection import form_of
from leadout.server.tools.form import ToolForm
from leadout.server.tools.json_forms import GENERIC
from leadout.server.tools.parameters import simpler_descriptions
from leadout.server.truncation import truncated
from leadout.text import Tokenizer
from leadout.text.chat import ChatPrompt
from leadout.text.template_sandbox import TemplateFailure
from leadout.text.thinking import MISTRAL, thinking_form

HELLO: Turn = {"role": "user", "content": "Hi"}
RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
EFFORTS: tuple[Effort, ...] = get_args(Effort)  # in rising order
USUAL_EFFORTS = ("low", "medium", "high")
UNKNOWN_EFFORT = "unheard-of"


class ChatFormat:
    def __init__(
        self, engine: LLMEngine, chat_template: str | None, unknown: UnknownFields
    ) -> None:
        self._tokenizer, self._encoder = engine.target.tokenizer, engine.inputs.chat
        self._chosen, self._unknown = chat_template, unknown
        self._variables_of = cache(self._tokenizer.template_variables)
        self._efforts_of = cache(partial(efforts_of, self._tokenizer))
        self._presentable = lru_cache(maxsize=MAX_TOOLS)(self._first_presentable)
        self._context = engine.inputs.context
        self._has_template = bool(chat_template or self._tokenizer.chat_template)
        self.form: ToolForm = GENERIC
        self._shows_late_system = True
        if not self._has_template:
            return
        # Fail at start-up on a broken template, and not on every request.
        if chat_template:
            self._tokenizer.render_chat([HELLO], chat_template=chat_template)
        self.form = form_of(self._tokenizer, chat_template)
        turns = [HELLO, {"role": "assistant", "content": "Hi"}, {"role": "system", "content": "§§"}]
        try:
            text = self._tokenizer.render_chat([*turns, HELLO], chat_template=chat_template)
        except LeadoutError:
            text = ""
        self._shows_late_system = "§§" in text

    def prompt(self, conversation: Conversation) -> ChatPrompt:
        if not self._has_template:
            raise Refusal(
                "this model has no chat template; use /v1/completions, "
                "or start the server with --chat-template"
            )
        if not conversation.truncates:
            return self._prompt(conversation, conversation.turns)
        encode = partial(self._prompt, conversation)
        return truncated(conversation.turns, encode, self._context, conversation.max_tokens)

    def _prompt(self, conversation: Conversation, turns: Sequence[Turn]) -> ChatPrompt:
        turns, tools = self.form.template_input(turns, conversation.offer)
        template = self._tokenizer.template(self._chosen, tools)
        variables = self._variables(conversation, template)
        if not self._shows_late_system:
            turns = with_late_system_as_user(turns)
        if thinking_form(template) is MISTRAL:
            turns = [*map(_with_thought_in_content, turns)]
        errors = []
        for shaped_turns, shaped_tools in self._shapes(turns, tools):
            try:
                prompt = self._encoder.encode(
                    shaped_turns,
                    tools=shaped_tools,
                    chat_template=self._chosen,
                    template_kwargs=variables,
                    continue_final_message=conversation.continues,
                )
            except TemplateFailure as error:
                errors.append(error)
                continue
            if prompt.thought == "optional" and False in map(variables.get, THINKING_SWITCHES):
                prompt = replace(prompt, thought="unexpected")
            return replace(prompt, has_tools=conversation.offer is not None)
        raise errors[0]

    def _shapes(
        self, turns: list[Turn], tools: list[Json] | None
    ) -> Iterator[tuple[list[Turn], list[Json] | None]]:
        """The input as it is, and then rewritten for increasingly strict templates."""
        yield turns, tools
        if tools and not self._presents(tools):
            yield turns, (tools := [self._presentable(json.dumps(tool)) for tool in tools])
        for reshape in alternating, with_two_roles, with_stray_results_as_user, _as_plain_chat:
            if (reshaped := reshape(turns)) != turns:
                yield (turns := reshaped), tools

    def _first_presentable(self, tool: str) -> Json:
        """A tool, given as JSON, with its schema simplified until the template can write it."""
        described: Json = json.loads(tool)
        options = described, *simpler_descriptions(described)
        return next((option for option in options if self._presents([option])), described)

    def _presents(self, tools: list[Json]) -> bool:
        try:
            self._tokenizer.render_chat([HELLO], tools=tools, chat_template=self._chosen)
        except TemplateFailure:
            return False
        return True

    def _variables(self, conversation: Conversation, template: str) -> dict[str, Any]:
        """The request's template variables, without those that the template never reads."""
        reads, given = self._variables_of(template), dict(conversation.template_kwargs)
        variables = self._thinking(conversation, template, given.pop("enable_thinking", None))
        if "reasoning_effort" in reads and (effort := given.get("reasoning_effort")) in EFFORTS:
            given["reasoning_effort"] = nearest_effort(effort, self._efforts_of(template)) or effort
        for name, value in given.items():
            param = f"chat_template_kwargs.{name[:80]}"
            if name in RESERVED_VARIABLES or name.endswith("_token"):
                raise Refusal(f"{param} is set by the server; leave it out", param)
            if name in reads:
                variables[name] = value
            else:
                self._unknown.ignore(param)
        return variables

    def _thinking(
        self, conversation: Conversation, template: str, wanted: bool | None
    ) -> dict[str, Any]:
        """The variables that switch thinking and set its effort, as near to the request as the
        template allows. `wanted` is the request's enable_thinking."""
        reads, effort = self._variables_of(template), conversation.effort
        param = "chat_template_kwargs"
        if effort == "none" and wanted:
            field = conversation.effort_field
            raise Refusal(f"{field} and enable_thinking disagree; give one", param)
        if effort == "none":
            effort, wanted = None, False
        variables: dict[str, Any] = {}
        efforts = self._efforts_of(template) if "reasoning_effort" in reads else []
        thinks = bool(thinking_form(template) or efforts)
        if switch := next((name for name in THINKING_SWITCHES if name in reads), None):
            if wanted is not None or effort:
                variables[switch] = wanted is not False
        elif wanted and not thinks:
            raise Refusal(f"this model does not think; leave out {param}", param)
        elif wanted is False and thinks:
            warn_once(
                "this model's thinking cannot be turned off, so it thinks as little as it can"
            )
            effort = effort or "none"
        elif effort and not thinks:
            self._unknown.ignore(conversation.effort_field)
        if effort and (level := nearest_effort(effort, efforts)):
            variables["reasoning_effort"] = level
        return variables


def _as_plain_chat(turns: Sequence[Turn]) -> list[Turn]:
    """The last resort: tool calls and results become plain text, with only the standard keys."""
    plain = with_two_roles(alternating(GENERIC.history(turns)))
    return [
        {key: turn.get(key, "") for key in ("role", "content", "reasoning_content")}
        for turn in plain
    ]


def _with_thought_in_content(turn: Turn) -> Turn:
    """Mistral's templates ignore reasoning_content, so the thought goes into the text."""
    if not (thought := turn.get("reasoning_content")):
        return turn
    return turn | {"content": MISTRAL.opening + thought + MISTRAL.closing + turn["content"]}


def efforts_of(tokenizer: Tokenizer, template: str) -> list[Effort]:
    """The reasoning efforts that a template accepts, found by trying the usual three and any others
    that it names."""

    def prompt(effort: str) -> str:
        hello, variables = [{"role": "user", "content": "Hi"}], {"reasoning_effort": effort}
        try:
            return tokenizer.render_chat(hello, chat_template=template, template_kwargs=variables)
        except TemplateFailure:
            return ""

    # A template that prints whatever it is given, as gpt-oss's does, says nothing of its levels.
    prints_any = UNKNOWN_EFFORT in prompt(UNKNOWN_EFFORT)
    named = () if prints_any else re.findall(r"""["'](\w+)["']""", template)
    return [effort for effort in EFFORTS if effort in (*USUAL_EFFORTS, *named) and prompt(effort)]


def nearest_effort(wanted: Effort, efforts: Sequence[Effort]) -> Effort | None:
    """The closest supported effort, with ties going to the higher. "none" is never a substitute."""
    fitting = [effort for effort in reversed(efforts) if effort != "none" or wanted == "none"]
    place = EFFORTS.index(wanted)
    return min(fitting, key=lambda effort: abs(EFFORTS.index(effort) - place), default=None)
