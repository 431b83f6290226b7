"""Loads the model and its draft for a command, and keeps count of where the time goes."""

import time
from dataclasses import dataclass

from leadout.cli.terminal import note
from leadout.llm import LLM
from leadout.loading.drafts import DraftChoice
from leadout.loading.load import load_target
from leadout.settings import LoadSettings, Settings
from leadout.text import Tokenizer


@dataclass(frozen=True)
class Loaded:
    llm: LLM
    tokenizer: Tokenizer
    seconds: dict[str, float]  # by stage of the start-up


def start_up(model: str, draft: DraftChoice, loading: LoadSettings, settings: Settings) -> Loaded:
    # No clock of ours runs before the imports, but the thread's processor time does.
    imports, start = time.thread_time(), time.perf_counter()
    target, drafts = load_target(model, loading)
    loaded = time.perf_counter()
    llm = LLM(target, drafts.load(None if draft == "auto" and not settings.speculate else draft))
    seconds = {"imports": imports, "model": loaded - start, "draft": time.perf_counter() - loaded}
    note(f"draft: {llm.draft}" if settings.speculate else "plain decoding, with no draft")
    if settings.lossy:
        note(f"LOSSY: lenience {settings.lenience:g} changes the model's distribution", "yellow")
    return Loaded(llm, target.tokenizer, seconds)
