"""The migration for results in format 1, which are finished as they were begun.

Such a job gave every answer the same seed, and read no settings from rows. Its hash is built from
the text of Python values, so nothing in this file may change.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

from leadout.checkpoints import Checkpoint, version1
from leadout.cli.batch.job import Job
from leadout.cli.flags.framing import Framing
from leadout.files import BadRow, JobId, Prompt
from leadout.settings import Settings

_SETTINGS = """
    max_tokens min_tokens temperature top_k top_p min_p seed stop repetition_penalty
    presence_penalty frequency_penalty logit_bias logits_processors json_schema regex grammar
    logprobs num_beams length_penalty speculate draft_length rule lenience prediction
""".split()  # noqa: SIM905
_DRAFTING = ("speculate", "draft_length", "prediction", "draft_weights", "draft", "share_text")


def as_begun(
    job: Job, begun: JobId, checkpoint: Checkpoint, rows: Sequence[Prompt | BadRow]
) -> Job | None:
    """The job that continues those results, or None if they belong to another."""
    model = version1.batch_model(checkpoint, checkpoint.tokenizer())
    if model["tokenizer"][1] is None and job.framing == Framing(raw=False):
        job = replace(job, framing=Framing(raw=True))  # that release knew no template for it
    if begun.hash not in _hashes(job, model, rows):
        return None
    return replace(job, reads_row_settings=False, shares_seed=True)


def _hashes(job: Job, model: dict[str, Any], rows: Sequence[Prompt | BadRow]) -> Iterator[str]:
    """The job's version 1 hash, for each kind of device that it may have begun on."""
    names = "raw", "system", "chat_template", "template_kwargs", "tools"
    framing = _text("Framing", {name: getattr(job.framing, name) for name in names})
    prompts = hashlib.sha256()
    for row in rows:
        prompts.update(_row(row).encode())
    ordered = f"({framing}, {job.settings.json_schema!a})"
    for device in {"cpu", "cuda", "mps", (job.loading.device or "cpu").partition(":")[0]}:
        options = _options(job) | {"device": device}
        whole = {**model, "options": options, "ordered": ordered, "prompts": prompts.hexdigest()}
        yield hashlib.sha256(json.dumps(whole, sort_keys=True).encode()).hexdigest()[:16]


def _options(job: Job) -> dict[str, Any]:
    settings, defaults = job.settings, Settings()
    names = "weights", "draft_weights", "cache", "backend", "context"
    options = {name: getattr(job.loading, name) for name in names}
    options |= {"draft": job.draft, "share_text": job.limits.share_text}
    for name in (item.name for item in fields(Settings)):
        if name in _SETTINGS or getattr(settings, name) != getattr(defaults, name):
            options[name] = getattr(settings, name)
    if callable(rule := settings.rule):
        # The built-in rules were in another module then.
        module = "leadout.sampling.rules" if rule.__module__ == "leadout.rules" else rule.__module__
        options["rule"] = f"{module}:{getattr(rule, '__name__', type(rule).__name__)}"
    if rule == "coupled" or (isinstance(rule, str) and settings.temperature == 0):
        return {name: value for name, value in options.items() if name not in _DRAFTING}
    return options


def _row(row: Prompt | BadRow) -> str:
    if isinstance(row, BadRow):
        return _text("BadRow", {"line": 0, "error": row.error})
    names = "id", "category", "text", "messages", "turns"
    values = {"line": 0, **{name: getattr(row, name) for name in names}}
    return _text("Prompt", values | {"reference": _reference(dict(row.others).get("reference"))})


def _reference(value: Any) -> str | None:
    if isinstance(value, str) and not value.strip():
        return None
    while isinstance(value, list):
        value = value[0] if value else None
    if value is None:
        return None
    return value.strip() if isinstance(value, str) else json.dumps(value)


def _text(name: str, values: dict[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={value!a}' for key, value in values.items())})"
