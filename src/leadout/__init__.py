"""Make a language model write faster without changing one token of what it writes.

The names here, `leadout.rules` and `leadout.theory` are the public interface.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from leadout import rules, theory
    from leadout.checking.check import CheckReport, check
    from leadout.engine.results import Chunk, Completion, Stats
    from leadout.engine.streams import Stream
    from leadout.errors import LeadoutError
    from leadout.integrations.custom_generate import custom_generate
    from leadout.llm import LLM
    from leadout.loading.load import load
    from leadout.logits import TokenLogprob
    from leadout.model import Cache, Model, Span
    from leadout.receipts.verify import Verification, VerifyReport, verify
    from leadout.speculation.drafters.protocol import Draft, Drafter, Query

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
    "Verification",
    "VerifyReport",
    "check",
    "custom_generate",
    "load",
    "rules",
    "theory",
    "verify",
]

# Imported on first use, so that the command can catch Ctrl-C before anything slow begins.
_HOMES = {
    "integrations.custom_generate": ("custom_generate",),
    "llm": ("LLM",),
    "loading.load": ("load",),
    "engine.streams": ("Stream",),
    "checking.check": ("CheckReport", "check"),
    "receipts.verify": ("Verification", "VerifyReport", "verify"),
    "speculation.drafters.protocol": ("Draft", "Drafter", "Query"),
    "engine.results": ("Chunk", "Completion", "Stats"),
    "logits": ("TokenLogprob",),
    "errors": ("LeadoutError",),
    "model": ("Cache", "Model", "Span"),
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
