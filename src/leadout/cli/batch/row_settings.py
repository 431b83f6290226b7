"""The settings that a row gives for itself, which outrank the flags."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from leadout.cli.flags.framing import Framing
from leadout.errors import LeadoutError
from leadout.files import BadRow, Prompt
from leadout.files.prompt_files import other_fields, unused_fields_note
from leadout.settings import Settings

_WHOLE = ("seed", "max_tokens", "min_tokens", "top_k", "num_beams", "logprobs", "prompt_logprobs")
_REAL = (
    *("temperature", "top_p", "min_p", "length_penalty"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_CONSTRAINTS = ("json_schema", "regex", "grammar")
_FRAMING = MappingProxyType(
    {
        "system": (str, "text"),
        "tools": (list, "a JSON list of function schemas"),
        "template_kwargs": (dict, "a JSON object"),
    }
)
_OTHERS = ("stop", "logit_bias", "ignore_eos")
_SETTING_BY_FIELD = MappingProxyType(
    {
        **{name: name for name in (*_WHOLE, *_REAL, *_CONSTRAINTS, *_FRAMING, *_OTHERS)},
        "max_completion_tokens": "max_tokens",
        "max_new_tokens": "max_tokens",
        "system_prompt": "system",
        "chat_template_kwargs": "template_kwargs",
    }
)


def own_settings(row: Prompt | BadRow) -> list[tuple[str, Any]]:
    """The row's settings by name, with their values as the file gives them."""
    others = row.others if isinstance(row, Prompt) else ()
    return [
        (_SETTING_BY_FIELD[key], value)
        for key, value in others
        # A space or a line break is a usual stop string.
        if key in _SETTING_BY_FIELD and (key == "stop" or str(value).strip())
    ]


def sets_temperature(row: Prompt | BadRow) -> bool:
    return "temperature" in dict(own_settings(row))


def describe_fields(rows: Iterable[Prompt | BadRow], are_read: bool) -> str | None:
    """One line on the fields other than the prompt, the id and the category, if there are any."""
    keys = other_fields(rows)
    used = [key for key in keys if are_read and key in _SETTING_BY_FIELD]
    parts = [f"the rows' own {', '.join(used)} outrank the flags"] if used else []
    if unused := [key for key in keys if key not in used]:
        parts.append(unused_fields_note(unused))
    return "; ".join(parts) or None


def with_own_settings(
    row: Prompt, settings: Settings, framing: Framing
) -> tuple[Settings, Framing]:
    values: dict[str, Any] = {}
    for name, value in own_settings(row):
        if name in values:
            raise LeadoutError(f"the row gives {name} twice: delete one")
        values[name] = _typed(name, value)
    if template := {name: values.pop(name) for name in _FRAMING if name in values}:
        framing = _reframed(framing, template, row)
    if values.keys() & _CONSTRAINTS:  # the row's constraint takes the place of the flags' one
        values = dict.fromkeys(_CONSTRAINTS) | values
    return replace(settings, **values), framing


def _reframed(framing: Framing, values: dict[str, Any], row: Prompt) -> Framing:
    for name, value in values.items():
        kind, words = _FRAMING[name]
        if not isinstance(value, kind):
            raise LeadoutError(f"the row's {name} must be {words}")
        if framing.raw:
            raise LeadoutError(f"the row's {name} needs a chat template, but the prompt is raw")
    if "system" in values and row.messages and row.messages[0]["role"] == "system":
        raise LeadoutError("the row has both a system field and a system message: delete one")
    return replace(framing, **values)


def _typed(name: str, value: Any) -> Any:
    """A table's cells are all text. What cannot be converted is left for `Settings` to refuse."""
    if isinstance(value, str) and name not in (*_CONSTRAINTS, "system"):
        value = _from_cell(name, value)
    # pandas writes a column of integers with gaps as floats, which are exact below 2⁵³.
    if name in _WHOLE and isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if name == "logit_bias" and isinstance(value, dict):
        return {_from_cell("seed", token): bias for token, bias in value.items()}
    return value


def _from_cell(name: str, text: str) -> Any:
    cell = text.strip()
    try:
        if name in _WHOLE:  # not 1.23E+15, to which a spreadsheet has rounded a long seed
            return int(re.sub(r"[.,]00?$", "", cell))
        if name in _REAL:
            return float(cell.replace(",", "."))
        if name == "stop" and not re.match(r'\[\s*["\]]', cell):
            return text
        return json.loads(cell.lower() if name == "ignore_eos" else cell)
    except (ValueError, RecursionError):
        return text
