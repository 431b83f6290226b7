"""What a batch's results depend on. A run resumes only the results of the same job."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from leadout.checkpoints import Checkpoint
from leadout.cli.framing import Framing
from leadout.cli.options import keywords
from leadout.files import BadRow, Prompt
from leadout.settings import BatchLimits, LoadSettings, Settings
from leadout.text import Tokenizer

_DRAFTING = ("speculate", "draft_length", "prediction", "draft_weights", "draft", "share_text")


@dataclass(frozen=True)
class Job:
    """All that a process needs to answer rows."""

    model: str
    draft: str
    loading: LoadSettings
    limits: BatchLimits
    framing: Framing
    settings: Settings


def describe_job(
    job: Job,
    backend: str,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    rows: Sequence[Prompt | BadRow],
) -> dict[str, Any]:
    options = keywords(job.loading) | keywords(job.settings)
    options |= {"draft": job.draft, "share_text": job.limits.share_text}
    # Backends and kinds of device round differently. How they were asked for does not matter.
    options |= {"backend": backend, "device": (job.loading.device or "cpu").partition(":")[0]}
    if callable(rule := job.settings.rule):
        options["rule"] = f"{rule.__module__}:{getattr(rule, '__name__', type(rule).__name__)}"
    # Sampling under the other rules gives a text that depends on what was drafted.
    same_text = rule == "coupled" or (isinstance(rule, str) and job.settings.temperature == 0)
    for name in ("threads", *(_DRAFTING if same_text else ())):
        del options[name]
    prompts = hashlib.sha256()
    for row in rows:
        prompts.update(ascii(replace(row, line=0)).encode())
    return {
        "model": [checkpoint.fingerprint, ascii((checkpoint.config, checkpoint.generation_config))],
        "tokenizer": [tokenizer.fingerprint, tokenizer.chat_template],
        "options": options,
        # The order of the keys in a schema or a tool shows in the text, so it must not be sorted.
        "ordered": ascii((job.framing, job.settings.json_schema)),
        "prompts": prompts.hexdigest(),
    }
