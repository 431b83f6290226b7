"""Make a language model write faster without changing one token of what it writes.

The names here, `leadout.rules` and `leadout.theory` are the public interface.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from leadout import rules, theory
    from leadout.api.custom_generate import custom_generate
    from leadout.api.llm import LLM
    from leadout.api.loading import load
    from leadout.api.streams import Stream
    from leadout.checking.check import CheckReport, check
    from leadout.drafters.protocol import Draft, Drafter, Query
    from leadout.engine.results import Chunk, Completion, Stats, TokenLogprob
    from leadout.errors import LeadoutError
    from leadout.models.protocol import Cache, Model, Span

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "Cache",
    "CheckReport",
    "Chunk",
    "Completion",
    "Draft",
    "Drafter",
    "LeadoutError",
    "Model",
    "Query",
    "Span",
    "Stats",
    "Stream",
    "TokenLogprob",
    "check",
    "custom_generate",
    "load",
    "rules",
    "theory",
]

# Imported on first use, so that the command can catch Ctrl-C before anything slow begins.
_HOMES = {
    "api.custom_generate": ("custom_generate",),
    "api.llm": ("LLM",),
    "api.loading": ("load",),
    "api.streams": ("Stream",),
    "checking.check": ("CheckReport", "check"),
    "drafters.protocol": ("Draft", "Drafter", "Query"),
    "engine.results": ("Chunk", "Completion", "Stats", "TokenLogprob"),
    "errors": ("LeadoutError",),
    "models.protocol": ("Cache", "Model", "Span"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("rules", "theory"):
            return importlib.import_module(f"leadout.{name}")
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"leadout.{home}"), name)
        raise AttributeError(f"module 'leadout' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
