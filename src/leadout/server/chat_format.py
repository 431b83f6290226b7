"""What the server has learnt of the model's chat template, and the prompts that it makes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from types import MappingProxyType
from typing import Any

from leadout.engine.llm_engine import LLMEngine
from leadout.errors import LeadoutError, PromptTooLongError
from leadout.server.alternation import alternating, with_late_system_as_user, with_two_roles
from leadout.server.bodies import UnknownFields
from leadout.server.refusals import Refusal
from leadout.server.requests import Conversation, Turn
from leadout.server.tools.detection import form_of
from leadout.server.tools.form import ToolForm
from leadout.server.tools.json_forms import GENERIC
from leadout.text.chat import ChatPrompt
from leadout.text.thinking import MISTRAL, thinking_form

THINKING_SWITCHES = ("enable_thinking", "thinking")  # as templates name it
# Templates know three levels.
LEVELS = MappingProxyType({"minimal": "low", "xhigh": "high", "max": "high"})
RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")


class ChatFormat:
    def __init__(
        self, engine: LLMEngine, chat_template: str | None, unknown: UnknownFields
    ) -> None:
        self._tokenizer, self._encoder = engine.target.tokenizer, engine.inputs.chat
        self._chosen, self._unknown = chat_template, unknown
        self._variables_of = cache(self._tokenizer.template_variables)
        self._has_template = bool(chat_template or self._tokenizer.chat_template)
        self.form: ToolForm = GENERIC
        self._shows_late_system = True
        if not self._has_template:
            return
        hello = {"role": "user", "content": "Hi"}
        if chat_template:  # the operator hears of a broken one now, not each client later
            self._tokenizer.render_chat([hello], chat_template=chat_template)
        self.form = form_of(self._tokenizer, chat_template)
        turns = [hello, {"role": "assistant", "content": "Hi"}, {"role": "system", "content": "§§"}]
        try:
            text = self._tokenizer.render_chat([*turns, hello], chat_template=chat_template)
        except LeadoutError:
            text = ""
        self._shows_late_system = "§§" in text

    def prompt(self, conversation: Conversation) -> ChatPrompt:
        if not self._has_template:
            raise Refusal(
                "this model has no chat template; use /v1/completions, "
                "or start the server with --chat-template"
            )
        turns, tools = self.form.template_input(conversation.turns, conversation.offer)
        template = self._tokenizer.template(self._chosen, tools)
        variables = self._variables(conversation, template)
        if not self._shows_late_system:
            turns = with_late_system_as_user(turns)
        if thinking_form(template) is MISTRAL:
            turns = [*map(_with_thought_in_content, turns)]
        errors = []
        for attempt in _attempts(turns):
            try:
                prompt = self._encoder.encode(
                    attempt,
                    tools=tools,
                    chat_template=self._chosen,
                    template_kwargs=variables,
                    continue_final_message=conversation.continues,
                )
            except PromptTooLongError:
                raise
            except LeadoutError as error:
                errors.append(error)
                continue
            if prompt.thought == "optional" and False in map(variables.get, THINKING_SWITCHES):
                prompt = replace(prompt, thought="unexpected")
            return replace(prompt, has_tools=conversation.offer is not None)
        raise errors[0]

    def _variables(self, conversation: Conversation, template: str) -> dict[str, Any]:
        """Those of the request that the template reads."""
        reads, given = self._variables_of(template), dict(conversation.template_kwargs)
        effort, thinks = conversation.effort, thinking_form(template) is not None
        wanted, param = given.pop("enable_thinking", None), "chat_template_kwargs"
        if effort == "none":
            if wanted:
                raise Refusal(
                    f"{conversation.effort_field} and enable_thinking disagree; give one", param
                )
            wanted, param = False, conversation.effort_field
        variables: dict[str, Any] = {}
        if switch := next((name for name in THINKING_SWITCHES if name in reads), None):
            if wanted is not None or effort:
                variables[switch] = wanted is not False
        elif wanted not in (None, thinks):
            raise Refusal(f"this model's thinking cannot be switched; leave out {param}", param)
        elif effort not in (None, "none") and not thinks:
            self._unknown.ignore(conversation.effort_field)
        if effort and effort != "none" and "reasoning_effort" in reads:
            variables["reasoning_effort"] = LEVELS.get(effort, effort)
        for name, value in given.items():
            param = f"chat_template_kwargs.{name[:80]}"
            if name in RESERVED_VARIABLES or name.endswith("_token"):
                raise Refusal(f"{param} is set by the server; leave it out", param)
            if name in reads:
                variables[name] = value
            else:
                self._unknown.ignore(param)
        return variables


def _attempts(turns: list[Turn]) -> Iterator[list[Turn]]:
    """The turns as they are, and then merged for ever stricter templates."""
    yield turns
    for merge in alternating, with_two_roles:
        if (merged := merge(turns)) != turns:
            yield (turns := merged)


def _with_thought_in_content(turn: Turn) -> Turn:
    """Mistral's templates have no variable for it."""
    if not (thought := turn.get("reasoning_content")):
        return turn
    return turn | {"content": MISTRAL.opening + thought + MISTRAL.closing + turn["content"]}
