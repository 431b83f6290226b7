"""What the server fills in where a request says nothing. Agents send no sampling settings."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

from leadout.errors import LeadoutError
from leadout.server.protocols.completions.bodies import CompletionBody
from leadout.server.protocols.fields import SamplingFields
from leadout.server.requests import THINKING_SWITCHES, Conversation
from leadout.server.settings import SamplingDefaults, ServerSettings
from leadout.settings import Settings
from leadout.text import Tokenizer

B = TypeVar("B", bound=SamplingFields)

SAMPLING_FIELDS = frozenset(asdict(SamplingDefaults()))
THINKING_VARIABLES = frozenset({*THINKING_SWITCHES, "reasoning_effort"})


@dataclass(frozen=True)
class Defaults:
    """A request outranks the flags, which outrank the publisher's recommendation."""

    settings: ServerSettings
    recommended: Mapping[str, Any]

    @property
    def sampling(self) -> dict[str, Any]:
        """For a raw prompt, and for a chat that sets a sampling field."""
        return {"temperature": 1.0} | self.settings.sampling.given

    @property
    def chat_sampling(self) -> dict[str, Any]:
        """For a chat that sets no sampling field."""
        return {"temperature": 1.0, **self.recommended} | self.settings.sampling.given

    def check(self, tokenizer: Tokenizer, prompt: Callable[[Conversation], object]) -> None:
        """Tries the template's defaults, so that a fault stops the start and not every request."""
        settings = self.settings
        if settings.thinking and not settings.template_kwargs:
            return
        reads = tokenizer.template_variables(tokenizer.template(settings.chat_template, None))
        if unread := sorted(settings.template_kwargs.keys() - reads - {"enable_thinking"}):
            raise LeadoutError(
                f"the chat template never reads {unread[0][:80]!r}; drop it from --template-kwargs"
            )
        try:
            prompt(Conversation(turns=[{"role": "user", "content": "Hi"}]))
        except LeadoutError as error:
            message = str(error).replace("chat_template_kwargs.", "--template-kwargs: ")
            raise LeadoutError(
                message.replace("chat_template_kwargs", "--template-kwargs")
            ) from None

    def for_body(self, body: B) -> B:
        # A client that sets one field has chosen its distribution. A rollout at temperature 1,
        # for example, would be off-policy with the publisher's top-k.
        chosen = SAMPLING_FIELDS & body.model_fields_set
        values = self.sampling if chosen or isinstance(body, CompletionBody) else self.chat_sampling
        return body.model_copy(update={k: v for k, v in values.items() if k not in chosen})

    def for_settings(self, settings: Settings) -> Settings:
        if settings.max_tokens is not None or (limit := self.settings.max_tokens) is None:
            return settings
        return replace(settings, max_tokens=max(limit, settings.min_tokens))

    def for_conversation(self, conversation: Conversation) -> Conversation:
        own, ours = conversation.template_kwargs, self.settings.template_kwargs
        own = {k: v for k, v in own.items() if v is not None or k not in THINKING_VARIABLES}
        if conversation.effort or THINKING_VARIABLES & own.keys():
            ours = {name: value for name, value in ours.items() if name not in THINKING_VARIABLES}
        elif not self.settings.thinking:
            conversation = replace(conversation, effort="none", effort_field="--no-thinking")
        return replace(conversation, template_kwargs={**ours, **own})
