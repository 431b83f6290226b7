"""Rewrites what pydantic and zod put in a JSON schema into what llguidance can enforce."""

import logging
import re
from collections.abc import Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

# llguidance reads bounds as floats, and fails from 2⁶³ on. This is the largest float below that.
LARGEST_BOUND = 2**63 - 1024
_BOUNDS = MappingProxyType(
    {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
)
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%d[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_FORMAT_PATTERNS = MappingProxyType(
    {
        **dict.fromkeys(("path", "file-path", "directory-path", "binary", "password"), None),
        **{f"uuid{version}": _UUID % version for version in range(1, 9)},
        "base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
    }
)
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9kbB]")
_OTHER_ESCAPES = re.compile(r"(\\[1-9kbB])|\\.", re.DOTALL)
_ANNOTATIONS = ("type", "title", "description")  # of property names, which are always strings
_HOLDS_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
    *("allOf", "anyOf", "oneOf"),
)
_HOLDS_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
# The keywords that a grammar enforces in full, and those that assert nothing.
_ENFORCED = frozenset(
    {
        *("type", "enum", "const", "anyOf", "allOf", "$ref", "$defs", "definitions", *_BOUNDS),
        *("properties", "required", "additionalProperties", "minLength", "maxLength"),
        *("items", "prefixItems", "minItems", "maxItems"),
        *("title", "description", "default", "examples", "$schema", "$comment", "x-guidance"),
    }
)

log = logging.getLogger("leadout")


def expressible(schema: Mapping[str, Any], relax: bool = True) -> Schema:
    """With `relax`, a pattern that no grammar can express is dropped, with a warning."""
    return _rewritten(schema, schema, relax)


def is_fully_enforced(schema: object) -> bool:
    """True if every text that the schema's grammar allows is certain to fit the schema."""
    if isinstance(schema, list):
        return all(map(is_fully_enforced, schema))
    if not isinstance(schema, Mapping):
        return True
    for key, value in schema.items():
        if key not in _ENFORCED and not (key == "pattern" and is_regular(str(value))):
            return False
        parts = [*value.values()] if key in _HOLDS_NAMED_SCHEMAS and isinstance(value, dict) else []
        if not is_fully_enforced(value if key in _HOLDS_SCHEMAS else parts):
            return False
    return True


def resolved(reference: str, root: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """What a $ref within the schema points to."""
    start, *steps = unquote(reference).split("/")
    found: Any = root if start == "#" else None
    for step in steps:
        if isinstance(found, list | tuple):
            found = {str(index): item for index, item in enumerate(found)}
        name = step.replace("~1", "/").replace("~0", "~")
        found = found.get(name) if isinstance(found, Mapping) else None
    return found if isinstance(found, Mapping) else None


def _rewritten(schema: Mapping[str, Any], root: Mapping[str, Any], relax: bool) -> Schema:
    def rewritten(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [rewritten(item) for item in value]
        return _rewritten(value, root, relax) if isinstance(value, Mapping) else value

    result = dict(schema)
    for key, value in schema.items():
        if key in _HOLDS_SCHEMAS:
            result[key] = rewritten(value)
        elif key in _HOLDS_NAMED_SCHEMAS and isinstance(value, Mapping):
            result[key] = {name: rewritten(item) for name, item in value.items()}
        elif key in _BOUNDS and type(value) in (int, float):
            _narrow_bound(result, key)
    _spell_out_format(result)
    _spell_out_property_names(result, root)
    if relax and isinstance(pattern := result.get("pattern"), str) and not is_regular(pattern):
        warn_relaxed("a pattern with look-around, a backreference or \\b")
        del result["pattern"]
    return result


def is_regular(pattern: str) -> bool:
    return not _NOT_REGULAR.search(_OTHER_ESCAPES.sub(lambda match: match[1] or "_", pattern))


@lru_cache(maxsize=256)  # an agent sends the same schemas with every request
def warn_relaxed(what: str) -> None:
    log.warning("part of a JSON schema cannot guide the model, so an answer may fail it: %s", what)


def _narrow_bound(schema: Schema, key: str) -> None:
    """Every number within the narrower bound fits the schema's own."""
    if schema[key] * _BOUNDS[key] > LARGEST_BOUND:
        schema[key] = LARGEST_BOUND * _BOUNDS[key]


def _spell_out_format(schema: Schema) -> None:
    name = schema.get("format")
    if isinstance(name, str) and name in _FORMAT_PATTERNS:
        del schema["format"]
        if pattern := _FORMAT_PATTERNS[name]:
            schema.setdefault("pattern", pattern)


def _spell_out_property_names(schema: Schema, root: Mapping[str, Any]) -> None:
    """For a mapping, whose keys are all of one kind. llguidance reports the other cases."""
    names = schema.get("propertyNames")
    if not isinstance(names, Mapping):
        return
    if isinstance(reference := names.get("$ref"), str):  # as pydantic writes keys of an enum
        names = resolved(reference, root) or names
    names = {key: value for key, value in names.items() if key not in _ANNOTATIONS}
    _spell_out_format(names)
    values, spelled = schema.get("additionalProperties", True), dict[str, Any]()
    if names and (schema.get("properties") or schema.get("patternProperties")):
        return
    if names.keys() == {"enum"} and all(isinstance(name, str) for name in _listed(names["enum"])):
        spelled = {"properties": dict.fromkeys(_listed(names["enum"]), values)}
    elif names.keys() == {"pattern"} and is_regular(str(names["pattern"])):
        spelled = {"patternProperties": {str(names["pattern"]): values}}
    elif names and names.keys() <= {"minLength", "maxLength"}:
        length = f"{names.get('minLength', 0)},{names.get('maxLength', '')}"
        spelled = {"patternProperties": {f"^(?s:.{{{length}}})$": values}}
    elif names:
        return
    del schema["propertyNames"]
    if spelled:
        schema |= spelled | {"additionalProperties": False}


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [None]
