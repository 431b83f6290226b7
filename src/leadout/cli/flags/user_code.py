"""Objects that a flag names as `module:object` or `file.py:object`."""

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from leadout.errors import LeadoutError

_QUANTIZATION = re.compile(r"(?i)(I|T)?Q\d\w*|B?F(16|32)")


def names_code(text: str) -> bool:
    """Whether this is code, and not a model such as `org/repo:Q4_K_M` or `ollama:name:tag`."""
    source, colon, _ = text.rpartition(":")
    if source.endswith(".py"):
        return True
    is_dotted = all(part.isidentifier() for part in source.split("."))
    if not colon or not is_dotted or source == "ollama":
        return False
    # A hub id without an owner looks like a module, so the quantization's spelling decides.
    return not _QUANTIZATION.fullmatch(text[len(source) + 1 :]) and not os.path.lexists(text)


def load_object(text: str) -> Any:
    source, _, name = text.rpartition(":")
    with running(text):
        return reduce(getattr, name.split("."), _module(source))


@contextmanager
def running(text: str) -> Iterator[None]:
    try:
        yield
    except LeadoutError:
        raise
    except Exception as error:  # a user's code can raise anything
        raise LeadoutError(
            f"cannot load {text}: {type(error).__name__}: {error}; check the name and the code"
        ) from error


def _module(source: str) -> ModuleType:
    is_file = source.endswith(".py")
    # As Python does, let the file import modules beside it. The folder goes last on the path, so
    # that it shadows nothing.
    folder = str(Path(source).expanduser().absolute().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    if not is_file:
        return importlib.import_module(source)
    path = Path(source).expanduser()
    spec = importlib.util.spec_from_file_location(f"leadout_user_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
