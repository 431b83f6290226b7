"""Make a language model write faster without changing one token of what it writes.

The names here, `leadout.rules` and `leadout.theory` are the public interface.
"""

from leadout import rules, theory
from leadout.api.llm import LLM, Stream
from leadout.api.loading import load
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
    "load",
    "rules",
    "theory",
]
