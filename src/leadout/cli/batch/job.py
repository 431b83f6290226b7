"""What a batch's results depend on. A run resumes only the results of the same job."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from leadout.cli.batch.row_settings import own_settings
from leadout.cli.flags.framing import Framing
from leadout.files import BadRow, JobId, Prompt
from leadout.settings import BatchLimits, LoadSettings, Settings, derived_seed

_DRAFTING = ("speculate", "draft_length", "prediction")


@dataclass(frozen=True)
class Job:
    """Everything that a process needs to answer rows."""

    model: str
    draft: str
    loading: LoadSettings
    limits: BatchLimits
    framing: Framing
    settings: Settings
    reads_row_settings: bool = True
    shares_seed: bool = False  # whether every answer gets `settings.seed` itself
    model_digest: str = ""

    def on(self, backend: str) -> Self:
        return replace(self, loading=replace(self.loading, backend=backend))

    def seed_for(self, row: int, turn: int, own: int | None) -> int | None:
        """A separate seed for each row and turn. `own` is the seed that the row itself gives."""
        seed = self.settings.seed
        if self.shares_seed:
            return seed
        if own is None and seed is not None:
            own = derived_seed(seed, row)
        return derived_seed(own, turn) if turn and own is not None else own


def job_id(job: Job, rows: Sequence[Prompt | BadRow]) -> JobId:
    """`job.loading.backend` must be resolved. The device is left out, so a job can move."""
    loading, defaults = job.loading, Settings()
    # Only non-default settings are hashed, so that adding a setting leaves old hashes unchanged.
    values = {item.name: getattr(job.settings, item.name) for item in fields(Settings)}
    settings = {name: value for name, value in values.items() if value != getattr(defaults, name)}
    if callable(rule := job.settings.rule):
        settings["rule"] = f"{rule.__module__}:{getattr(rule, '__name__', type(rule).__name__)}"
    own = [own_settings(row) if job.reads_row_settings else [] for row in rows]
    samples = job.settings.temperature > 0 or any("temperature" in dict(pairs) for pairs in own)
    known = job.settings.acceptance_rule
    # Under these rules, the drafts affect the text.
    if known.name is None or (samples and not known.keeps_text):
        settings["drafts"] = job.draft, loading.draft_weights, job.limits.share_text
    else:
        settings = {name: value for name, value in settings.items() if name not in _DRAFTING}
    framing = {name: value for name, value in asdict(job.framing).items() if value is not None}
    model = job.model_digest, loading.backend, loading.weights, loading.cache, loading.context

    digest = hashlib.sha256(_encoded([model, sorted(settings.items()), sorted(framing.items())]))
    for row, pairs in zip(rows, own, strict=True):
        prompt = row.messages or row.turns if isinstance(row, Prompt) else None
        digest.update(_encoded([row.id, row.category, prompt, pairs]))
    return JobId(digest.hexdigest()[:16])


def _encoded(value: Any) -> bytes:
    """Keys are not sorted, since their order in a schema or a tool shows in the text."""
    return json.dumps(value).encode()
