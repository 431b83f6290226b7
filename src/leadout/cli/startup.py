"""Loads the model and its draft for a command, and times each stage of the start-up."""

import time
from dataclasses import dataclass

from leadout.cli.output.terminal import note
from leadout.engine.inputs import Target
from leadout.llm import LLM
from leadout.loading.drafts import DraftChoice
from leadout.loading.load import load_target
from leadout.model import describe
from leadout.settings import LoadSettings, Settings
from leadout.text import Tokenizer


@dataclass(frozen=True)
class Loaded:
    llm: LLM
    target: Target
    seconds: dict[str, float]  # by stage of the start-up

    @property
    def tokenizer(self) -> Tokenizer:
        return self.target.tokenizer


def start_up(
    model: str,
    draft: DraftChoice,
    loading: LoadSettings,
    settings: Settings,
    *,
    name_model: bool = False,
) -> Loaded:
    """Load both, and name the draft on stderr. With `name_model`, name the model before it."""
    # The imports ran before any timer could start, so the thread's CPU time stands in for them.
    imports, start = time.thread_time(), time.perf_counter()
    draft = None if draft == "auto" and not settings.speculate else draft
    target, drafts = load_target(model, loading, draft=draft)
    loaded = time.perf_counter()
    if name_model:
        note(f"model: {_described(target)}")
    llm = LLM(target, drafts.load(draft))
    seconds = {"imports": imports, "model": loaded - start, "draft": time.perf_counter() - loaded}
    note(f"draft: {llm.draft}" if settings.speculate else "plain decoding, with no draft")
    if settings.lossy:
        note(f"LOSSY: lenience {settings.lenience:g} changes the model's distribution", "yellow")
    return Loaded(llm, target, seconds)


def _described(target: Target) -> str:
    model = describe(target.model)
    return (
        f"{target.name} ({model.weight_format}) on {model.device}, "
        f"with a context of {target.model.context_length:,} tokens"
    )
