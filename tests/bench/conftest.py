from dataclasses import replace

import pytest

from leadout.loading.load import load_target
from leadout.settings import LoadSettings
from tests.support.rig import Clock, TimedModel


@pytest.fixture
def timed(tiny_pairs, monkeypatch):
    """Makes a target, the drafts of a sibling, and a clock that only their passes move."""
    monkeypatch.setattr("leadout.kernels.bandwidth.PROBE_BYTES", 1)

    def make(architecture="llama", draft_seconds=0.05):
        (target, loader), (draft, _) = (
            load_target(folder, LoadSettings(threads=1)) for folder in tiny_pairs[architecture]
        )
        clock = Clock()
        drafts = loader.load(TimedModel(draft.model, clock, draft_seconds))
        return replace(target, model=TimedModel(target.model, clock, 1.0)), drafts, clock

    return make
