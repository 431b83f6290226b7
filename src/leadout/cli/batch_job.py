"""What a batch's results depend on. A run resumes only the results of the same job."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from leadout.checkpoints import Checkpoint
from leadout.cli.framing import Framing
from leadout.cli.options import keywords
from leadout.files import BadRow, Prompt
from leadout.settings import LoadSettings, Settings
from leadout.text import Tokenizer

_DRAFTING = ("speculate", "draft_length", "prediction", "draft_weights", "draft")
_RUNNING = ("threads", "backend")


def describe_job(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    draft: str,
    loading: LoadSettings,
    settings: Settings,
    framing: Framing,
    rows: Sequence[Prompt | BadRow],
) -> dict[str, Any]:
    options = {**keywords(loading), **keywords(settings), "draft": draft}
    if callable(rule := settings.rule):
        options["rule"] = f"{rule.__module__}:{getattr(rule, '__name__', type(rule).__name__)}"
    # Sampling under the other rules gives a text that depends on what was drafted.
    same_text = rule == "coupled" or (isinstance(rule, str) and settings.temperature == 0)
    for name in _RUNNING + (_DRAFTING if same_text else ()):
        del options[name]
    prompts = hashlib.sha256()
    for row in rows:
        prompts.update(ascii(replace(row, line=0)).encode())
    return {
        "model": [checkpoint.fingerprint, ascii((checkpoint.config, checkpoint.generation_config))],
        "tokenizer": [tokenizer.fingerprint, tokenizer.chat_template],
        "options": options,
        "framing": asdict(framing),
        "prompts": prompts.hexdigest(),
    }
