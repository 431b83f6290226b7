"""Turns the tools of a request, in any of the three protocols, into functions for the model."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import model_validator

from leadout.server.protocols.fields import FAIL_FAST, Fields, Json, ToolName, warn_once
from leadout.server.refusals import Refusal
from leadout.server.requests import NAMESPACE_JOINER, Function, Offer, arguments_object

DEFAULT_NAMESPACE = "functions"  # OpenAI's name for the tools that have none
INPUT = "input"  # A custom tool takes free text. The model sees a function with this one argument.


class Tool(Fields):
    """A tool in the Responses protocol's form. The other protocols convert theirs to it."""

    type: str
    name: ToolName | None = None
    namespace: ToolName | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    format: Json | None = None  # of a custom tool's text
    tools: Annotated[list["Tool"], FAIL_FAST] | None = None  # in a namespace

    @model_validator(mode="after")
    def _has_its_name(self) -> "Tool":
        if self.type in ("function", "custom", "namespace"):
            self._require("name")
        return self

    @property
    def full_name(self) -> str:
        return full_name(self.namespace, self.name or self.type)

    def members(self) -> Iterator["Tool"]:
        """This tool, or a namespace's tools. The first of those carries the namespace's
        description."""
        if self.type != "namespace":
            yield self
        for index, tool in enumerate(self.tools or () if self.type == "namespace" else ()):
            texts = None if index else self.description, tool.description
            description = "\n\n".join(filter(None, texts))
            yield tool.model_copy(update={"namespace": self.name, "description": description})

    def function(self) -> Function | None:
        """None for a hosted tool, such as a web search, which the server would have to run."""
        if self.type == "function":
            return Function(self.full_name, self.description, self.parameters, self.strict)
        if self.type != "custom":
            return None
        about, form = "The tool's whole input, as plain text.", self.format or {}
        if grammar := form.get("definition"):
            about += f" It must match this grammar ({form.get('syntax')}):\n{grammar}"
        properties = {INPUT: {"type": "string", "description": about}}
        parameters = {"type": "object", "properties": properties, "required": [INPUT]}
        return Function(self.full_name, self.description, parameters)


class AllowedTools(Fields):
    type: Literal["allowed_tools"] = "allowed_tools"
    mode: Literal["auto", "required"]
    tools: Annotated[list[Tool], FAIL_FAST]


Mode = Literal["none", "auto", "required"]


def full_name(namespace: str | None, name: str) -> str:
    """A tool's name as the model sees it."""
    if namespace is None or namespace == DEFAULT_NAMESPACE:
        return name
    return namespace.removesuffix(NAMESPACE_JOINER) + NAMESPACE_JOINER + name


def by_full_name(tools: Sequence[Tool]) -> dict[str, Tool]:
    """The tools that can be called. A later one replaces an earlier one of the same name."""
    found = {}
    for tool in (member for each in tools for member in each.members()):
        if tool.type in ("function", "custom"):
            found[tool.full_name] = tool
        else:
            warn_once(f"leaving out the tool {tool.type[:80]!a}: only functions can be offered")
    return found


def offer_of(
    tools: Sequence[Tool], choice: Mode | Tool | AllowedTools, parallel: bool
) -> Offer | None:
    """None if no tool may be called. A single tool as `choice` must be called, once."""
    offered = Offer([f for tool in by_full_name(tools).values() if (f := tool.function())])
    if isinstance(choice, Tool):
        choice, parallel = AllowedTools(mode="required", tools=[choice]), False
    mode, functions = choice, [] if choice == "none" else [*offered.functions]
    if isinstance(choice, AllowedTools):
        mode, functions = (
            choice.mode,
            [_named(name, offered) for name in by_full_name(choice.tools)],
        )
    if mode == "required" and not functions:
        raise Refusal(
            "tool_choice requires a call, but leadout runs no hosted tool such as a web search, "
            "and no function is allowed; offer one, or set tool_choice to auto",
            "tool_choice",
        )
    return Offer(functions, mode == "required", parallel) if functions else None


def custom_input(arguments: str) -> str:
    """The text for a custom tool, whatever the model has named the argument that holds it."""
    values = arguments_object(arguments)
    texts = (value for value in (values.get(INPUT), *values.values()) if isinstance(value, str))
    return next(texts, "")


def _named(name: str, offered: Offer) -> Function:
    if function := offered.function(name):
        return function
    raise Refusal(f"tool_choice names {name!r}; add it to tools", "tool_choice")
