"""What a batch's results depend on. A run resumes only the results of the same job."""

import hashlib
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any

from leadout.checkpoints import Checkpoint
from leadout.cli.framing import Framing
from leadout.files import BadRow, Prompt
from leadout.settings import BatchLimits, LoadSettings, Settings
from leadout.text import Tokenizer

_DRAFTING = ("speculate", "draft_length", "prediction", "draft_weights", "draft", "share_text")
# The fields that the first release hashed. A later field counts only when it is not at its
# default, so that a batch which that release left half finished still resumes.
_ALWAYS_HASHED = """
    weights draft_weights cache backend device threads context
    max_tokens min_tokens temperature top_k top_p min_p seed stop repetition_penalty
    presence_penalty frequency_penalty logit_bias logits_processors json_schema regex grammar
    logprobs num_beams length_penalty speculate draft_length rule lenience prediction
    raw system chat_template template_kwargs tools
    line id category text messages turns reference error
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Job:
    """Everything that a process needs to answer rows."""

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
    options = _hashed(job.loading, LoadSettings) | _hashed(job.settings, Settings)
    options |= {"draft": job.draft, "share_text": job.limits.share_text}
    # Backends and kinds of device round differently, so the resolved ones count, not the flags.
    options |= {"backend": backend, "device": (job.loading.device or "cpu").partition(":")[0]}
    if callable(rule := job.settings.rule):
        options["rule"] = f"{rule.__module__}:{getattr(rule, '__name__', type(rule).__name__)}"
    # Sampling under the other rules gives a text that depends on what was drafted.
    same_text = rule == "coupled" or (isinstance(rule, str) and job.settings.temperature == 0)
    for name in ("threads", *(_DRAFTING if same_text else ())):
        del options[name]
    prompts = hashlib.sha256()
    for row in rows:
        name = "Prompt" if isinstance(row, Prompt) else "BadRow"
        prompts.update(stable_repr(name, replace(row, line=0)).encode())
    return {
        "model": [checkpoint.fingerprint, ascii((checkpoint.config, checkpoint.generation_config))],
        "tokenizer": [tokenizer.fingerprint, tokenizer.chat_template],
        "options": options,
        # The order of the keys in a schema or a tool shows in the text, so it must not be sorted.
        "ordered": f"({stable_repr('Framing', job.framing)}, {job.settings.json_schema!a})",
        "prompts": prompts.hexdigest(),
    }


def _hashed(value: Any, kind: Any) -> dict[str, Any]:
    """The fields of the dataclass `kind` that enter the hash."""
    hashed = {}
    for item in fields(kind):
        default = item.default if item.default_factory is MISSING else item.default_factory()
        if item.name in _ALWAYS_HASHED or getattr(value, item.name) != default:
            hashed[item.name] = getattr(value, item.name)
    return hashed


def stable_repr(name: str, value: Any) -> str:
    """A dataclass as text for a stored hash. Renaming the class or adding a field keeps it."""
    return f"{name}({', '.join(f'{key}={item!a}' for key, item in _hashed(value, value).items())})"
