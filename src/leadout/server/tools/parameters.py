"""Reads a tool's arguments from its JSON schema, which comes from a client and may be invalid."""

import json
from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import count, islice, product
from typing import Any

from leadout.constraints.schemas import Schema, expressible, resolved, warn_relaxed
from leadout.server.requests import Function
from leadout.server.tools.values import dumps

TYPES = ("object", "array", "string", "number", "boolean", "null")
COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
MAX_STEPS = 128  # in flattening one schema, whose references may loop or multiply


def arguments_schema(function: Function) -> Schema:
    """The schema to enforce. Unlisted arguments are forbidden, unless the schema may list more of
    them elsewhere, as under allOf."""
    schema = function.parameters or {"properties": {}}
    is_whole = "properties" in schema and not {*COMBINATORS, "if"} & schema.keys()
    closed = is_whole and all(name in properties(schema) for name in required(schema))
    defaults = {"additionalProperties": False} if closed else {}
    return defaults | schema | {"type": "object", "x-guidance": {}}


def simpler_descriptions(tool: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Simpler versions of a tool, for a template that fails on its schema. The first keeps only
    each argument's type, and the second nothing. What is removed moves into the description."""
    function = tool["function"]
    schema = function["parameters"]
    if (named := properties(schema)) and not {*COMBINATORS, "$defs"} & schema.keys():
        plain = {name: _plain(value) for name, value in named.items()}
        parameters = {"type": "object", "properties": plain, "required": required(schema)}
        yield {**tool, "function": function | {"parameters": parameters}}
    description = f"{function['description']} JSON schema of the arguments: {dumps(schema)}"
    yield Function(function["name"], description.strip()).described()


def _plain(schema: object) -> Schema:
    rest = dict(schema) if isinstance(schema, Mapping) else {}
    about, kinds = rest.pop("description", ""), types(rest)
    kind = kinds[0] if not isinstance(rest.get("type"), str) else rest["type"]
    return {"type": kind, "description": f"{about} JSON schema: {dumps(rest)}".strip()}


class Parameters:
    """For the forms that do not write arguments as JSON, and so must take the schema apart."""

    def __init__(self, function: Function) -> None:
        self.root = arguments_schema(function)

    def variants(self, schema: object) -> list[Schema]:
        """Schemas without combinators at their top, one of which a value must fit."""
        return self._variants(schema, count()) or [{}]

    def standalone(self, schema: Mapping[str, Any]) -> Schema:
        """A part of the schema, with what its references point to."""
        if '"$ref"' not in json.dumps(schema):
            return dict(schema)
        text = json.dumps({**schema, "$defs": {"root": self.root}})
        return dict(json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root')))

    def enforceable(self, schema: object) -> list[Schema]:
        return [expressible(variant) for variant in self.variants(schema)]

    def _variants(self, schema: object, steps: Iterator[int]) -> list[Schema]:
        if next(steps) > MAX_STEPS:
            warn_relaxed("over a hundred nested alternatives, in a call that is not JSON")
            return [{}]
        if not isinstance(schema, Mapping):
            return [{}]
        parts = listed(schema.get("allOf"))
        if isinstance(reference := schema.get("$ref"), str):
            parts.append(resolved(reference, self.root))
        factors = [[{key: value for key, value in schema.items() if key not in COMBINATORS}]]
        factors += [self._variants(part, steps) for part in parts]
        for key in "anyOf", "oneOf":
            if options := listed(schema.get(key)):
                factors.append([v for option in options for v in self._variants(option, steps)])
        return [reduce(_both, combination) for combination in islice(product(*factors), MAX_STEPS)]


def listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list) else []


def properties(schema: Mapping[str, Any]) -> Schema:
    found = schema.get("properties")
    return dict(found) if isinstance(found, Mapping) else {}


def required(schema: Mapping[str, Any]) -> list[str]:
    return [name for name in listed(schema.get("required")) if isinstance(name, str)]


def members(schema: Mapping[str, Any]) -> Schema:
    """The listed properties, and then those that are only required."""
    return {**(named := properties(schema)), **{n: {} for n in required(schema) if n not in named}}


def constants(schema: Mapping[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else listed(schema.get("enum"))


def types(schema: Mapping[str, Any]) -> list[str]:
    if values := constants(schema):
        kinds = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
        return [kinds.get(type(value), "number") for value in values]
    stated = schema.get("type", "object" if "properties" in schema else None)
    return [t for t in listed(stated) or [stated] if t in (*TYPES, "integer")] or [*TYPES]


def _both(first: Schema, second: Schema) -> Schema:
    merged = first | second
    ours, theirs = properties(first), properties(second)
    if ours and theirs:
        shared = {name: {"allOf": [ours[name], theirs[name]]} for name in ours.keys() & theirs}
        merged["properties"] = ours | theirs | shared
    if names := required(first) + required(second):
        merged["required"] = [*dict.fromkeys(names)]
    return merged
