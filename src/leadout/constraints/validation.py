"""Checks a finished answer against the parts of its JSON schema that no grammar can enforce."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from leadout.constraints.schemas import is_fully_enforced
from leadout.errors import SchemaError
from leadout.sandbox import Sandbox, SandboxError


def check_answer(schema: Mapping[str, Any] | str, text: str) -> None:
    """Raise `SchemaError` unless `text`, which the schema's grammar allowed, fits all of it."""
    written = schema if isinstance(schema, str) else json.dumps(schema, default=dict)
    if is_fully_enforced(json.loads(written)):
        return
    try:
        problem = _validator().ask(json.dumps([written, text]).encode())
    except SandboxError as error:
        problem = f"cannot be checked against its schema, as the check {error}; simplify the schema"
    except OSError as error:
        problem = f"cannot be checked against its schema, as Python does not start ({error})"
    if problem:
        raise SchemaError(f"the answer {problem}")


@cache
def _validator() -> Sandbox:
    """A schema's patterns and references can take exponential time, so a child process runs it."""
    return Sandbox(Path(__file__).with_name("validator.py"))
