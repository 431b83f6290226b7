"""How a user's text becomes a prompt: through a chat template, or raw."""

import json
from collections import abc
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

from cyclopts import Group, Parameter

from leadout.cli.flags.options import MAX_TEXT_BYTES, keywords
from leadout.cli.output.terminal import note, typed_text
from leadout.engine.inputs import InputProcessor, Messages
from leadout.engine.sequence import Sequence
from leadout.engine.streams import Progress, Stream
from leadout.errors import LeadoutError
from leadout.files.text_files import read_text, unfenced
from leadout.llm import LLM
from leadout.settings import Settings
from leadout.text import Tokenizer
from leadout.text.chat import ChatEncoder, ChatPrompt

PROMPT_GROUP = Group("Prompt", sort_key=1)

RawFlag = Annotated[
    bool, Parameter(group=PROMPT_GROUP, help="Continue the text as it is, with no chat template.")
]


@Parameter(name="*", group=PROMPT_GROUP)
@dataclass(frozen=True, kw_only=True)
class TemplateFlags:
    """What goes into the chat template.

    Parameters
    ----------
    system
        The system message.
    chat_template
        A file with a Jinja template, in place of the model's own.
    template_kwargs
        More variables for the template, as a JSON object.
    tools
        A file with a JSON list of function schemas.
    """

    system: str | None = None
    chat_template: Path | None = None
    template_kwargs: str | None = None
    tools: Path | None = None


DEFAULT_TEMPLATE = TemplateFlags()


@dataclass(frozen=True)
class Framing:
    """The template flags, read and checked."""

    raw: bool
    system: str | None = None
    chat_template: str | None = None
    template_kwargs: Mapping[str, Any] | None = None
    tools: abc.Sequence[Mapping[str, Any]] | None = None

    @classmethod
    def from_flags(cls, flags: TemplateFlags, raw: bool = False) -> Self:
        if raw and flags != DEFAULT_TEMPLATE:
            raise LeadoutError(
                "--raw uses no chat template, so it cannot take --system, --chat-template, "
                "--template-kwargs or --tools; leave out one or the other"
            )
        return cls(
            raw,
            None if flags.system is None else typed_text(flags.system, "--system"),
            None if flags.chat_template is None else _template(flags.chat_template),
            None if flags.template_kwargs is None else _variables(flags.template_kwargs),
            None if flags.tools is None else _tools(flags.tools),
        )

    def lacks_template(self, tokenizer: Tokenizer) -> bool:
        return not (self.raw or self.chat_template or tokenizer.chat_template)

    def for_model(self, tokenizer: Tokenizer) -> Self:
        """Switches to raw text if the model has no chat template and no flag needs one."""
        if not self.lacks_template(tokenizer):
            return self
        if self != Framing(raw=False):
            raise LeadoutError(
                "this model has no chat template to take --system, --template-kwargs or --tools; "
                "leave them out, or give --chat-template"
            )
        note("this model has no chat template, so it takes the prompt raw")
        return replace(self, raw=True)

    def start(
        self, llm: LLM, messages: Messages, settings: Settings, progress: Progress | None = None
    ) -> Stream:
        """Check the prompt. The model runs only when the stream is read."""
        options = {**keywords(settings), "progress": progress}
        if self.raw:
            return llm.generate(_only_text(messages), stream=True, **options)
        return llm.chat(
            self._with_system(messages),
            stream=True,
            tools=self.tools,
            chat_template=self.chat_template,
            template_kwargs=self.template_kwargs,
            **options,
        )

    def sequence(self, inputs: InputProcessor, messages: Messages, settings: Settings) -> Sequence:
        """As `start`, but returns a sequence for an engine to run."""
        if self.raw:
            return inputs.for_text(_only_text(messages), settings)
        return inputs.for_chat(
            self._with_system(messages),
            settings,
            tools=self.tools,
            chat_template=self.chat_template,
            template_kwargs=self.template_kwargs,
        )

    def encode(self, encoder: ChatEncoder, messages: Messages) -> ChatPrompt:
        return encoder.encode(
            self._with_system(messages),
            tools=self.tools,
            chat_template=self.chat_template,
            template_kwargs=self.template_kwargs,
        )

    def _with_system(self, messages: Messages) -> Messages:
        if self.system is None:
            return messages
        if messages[0]["role"] == "system":
            raise LeadoutError("the messages have their own system message; leave out --system")
        return [said_by("system", self.system), *messages]


def _only_text(messages: Messages) -> Any:
    if len(messages) > 1:
        raise LeadoutError("a conversation needs a chat template; give one text, or use a template")
    return messages[0]["content"]


def said_by(role: str, text: str) -> dict[str, str]:
    return {"role": role, "content": text}


def _template(path: Path) -> str:
    text = read_text(path, limit=MAX_TEXT_BYTES)
    if "{" not in text:
        raise LeadoutError(f"{path} holds no Jinja template; give --chat-template a file with one")
    return text


def _variables(text: str) -> dict[str, Any]:
    variables = _json(typed_text(text, "--template-kwargs"), "--template-kwargs")
    if not isinstance(variables, dict):
        raise LeadoutError(
            '--template-kwargs takes a JSON object, as in {"enable_thinking": false}'
        )
    return variables


def _tools(path: Path) -> list[dict[str, Any]]:
    tools = _json(unfenced(read_text(path, limit=MAX_TEXT_BYTES)), str(path))
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise LeadoutError(f"{path} must hold a JSON list of objects, each a function's schema")
    return tools


def _json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LeadoutError(f"{what} is not valid JSON ({error}); correct it") from None
