"""The parts of a message in all three protocols, and what a model that reads only text is shown.

Clients send the whole history with every request, so refusing a part of it would end the
conversation for good. A part that is not text becomes a short note instead.
"""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import model_validator

from leadout.server.protocols.fields import FAIL_FAST, Echoed, Json
from leadout.server.refusals import Refusal

MEDIA = ("image", "audio", "video", "file", "document")  # as the types of parts name them


class Source(Echoed):
    """The `source` of an image or a document, in Anthropic's protocol."""

    type: str = ""
    data: str = ""
    content: "Content" = ""


class Part(Echoed):
    type: Literal["text", "refusal"] | str
    text: str | None = None
    refusal: str | None = None
    title: str | None = None
    source: Source | str | None = None
    content: "Content | Json" = ""
    tool_name: str | None = None

    @model_validator(mode="after")
    def _has_its_text(self) -> "Part":
        if self.type == "refusal":
            self._require("refusal")
        elif self.type == "text" or self.type.endswith("_text"):
            self._require("text")
        return self

    @property
    def readable(self) -> str | None:
        """Its text, if it has any."""
        source, content = self.source, self.content
        if self.type == "tool_reference":
            return f"[The tool {self.tool_name} can be called now.]"
        if self.type == "search_result" and not isinstance(content, dict):
            return "\n".join(filter(None, (self.title, str(source or ""), text_of(content, "\n"))))
        if isinstance(source, Source) and source.type in ("text", "content"):
            body = source.data or text_of(source.content, "\n")
            return "\n".join(filter(None, (self.title, body)))
        return self.refusal if self.text is None else self.text

    @property
    def medium(self) -> str | None:
        """The kind of media in this part, such as an image, or None for text."""
        return next((m for m in MEDIA if m in self.type and self.readable is None), None)

    def shown(self) -> str:
        if (text := self.readable) is not None:
            return text
        return f"[{self.medium or self.type[:40]} left out: you can read only text]"


Content = str | Annotated[list[Part], FAIL_FAST]
Source.model_rebuild()


def text_of(content: str | Sequence[Part], joiner: str = "") -> str:
    return content if isinstance(content, str) else joiner.join(part.shown() for part in content)


def refuse_new_media(messages: Sequence[tuple[str, str | Sequence[Part]]], param: str) -> None:
    """Refuses an image or the like that the user has just attached, and can still take back.

    `messages` are roles with their content. Some agents pass on a tool's image in a user message
    right after the tool's result, so such a message is not the user's own.
    """
    spoken = [n for n, (role, _) in enumerate(messages) if role in ("user", "assistant", "tool")]
    roles = [messages[n][0] for n in spoken[-2:]]
    if roles[-1:] != ["user"] or roles[0] == "tool":
        return
    content = messages[spoken[-1]][1]
    for index, part in enumerate(() if isinstance(content, str) else content):
        if part.medium:
            where = f"{param}[{spoken[-1]}].content[{index}].type"
            raise Refusal(f"{where}: leadout reads text only; remove the {part.medium}", where)
