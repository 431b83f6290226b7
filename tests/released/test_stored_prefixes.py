"""A release's prefix store is still read, and gives the bits of a cold run."""

import shutil

import pytest

from tests.released.stored_prefixes import CASES, STORES, answer
from tests.support.rig import outcome
from tests.support.stored_prefixes import files, start


@pytest.mark.parametrize("name", CASES)
def test_a_released_prefix_store_is_read(name, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("leadout.cache.stored_threads.PATIENCE_SECONDS", 60)
    model, options = CASES[name](tmp_path)
    store = shutil.copytree(STORES / name, tmp_path / "store")
    released = {path: path.read_bytes() for path in files(store)}
    warm, cold = answer(start(model, store, **options)), answer(start(model, **options))
    assert (warm.stats.cached_tokens, outcome(warm)) == (64, outcome(cold))
    assert "damaged" not in caplog.text
    # A model that had not found its files, be it the draft, would have written others.
    assert {path: path.read_bytes() for path in files(store)} == released
