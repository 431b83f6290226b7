"""The tools that a request offers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

NAMESPACE_JOINER = "__"  # as in the names of MCP tools, which models know


@dataclass(frozen=True)
class Function:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def described(self) -> dict[str, Any]:
        """As templates expect a tool."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        fields = {"name": self.name, "description": self.description or ""}
        return {"type": "function", "function": fields | {"parameters": parameters}}


@dataclass(frozen=True)
class Offer:
    functions: Sequence[Function]  # those that may be called
    required: bool = False
    parallel: bool = True

    def function(self, name: str) -> Function | None:
        """The one that a model means by `name`, from which it may have dropped the namespace."""
        found = [function for function in self.functions if function.name == name]
        found = found or [f for f in self.functions if f.name.endswith(NAMESPACE_JOINER + name)]
        return found[0] if len(found) == 1 else None

    def with_only_strict_schemas(self) -> Self:
        """The other tools then take any arguments."""
        free = {"type": "object"}
        functions = [f if f.strict else replace(f, parameters=free) for f in self.functions]
        return replace(self, functions=functions)
