"""Engines with a prefix store on disk, and prompts that share a system message."""

import numpy as np

from leadout.engine.cache_manager import PrefixReuse
from leadout.loading.load import load_target
from leadout.settings import LoadSettings
from tests.support.rig import Driver

END = 2
WORDS = np.random.default_rng(0).integers(3, 300, 400).tolist()
SYSTEM = [*WORDS[:200], END]
PROMPT, OTHER = [*SYSTEM, *WORDS[200:270], END, 9], [*SYSTEM, *WORDS[300:], END, 9]
USUAL = {"max_tokens": 12, "min_tokens": 12, "logprobs": 3, "temperature": 0.8}


def start(model, folder=None, draft=None, limit=10**9, limits=None, **loading):
    """A new engine, as after a restart."""
    target, loader = load_target(model, LoadSettings(threads=1, **loading))
    reuse = PrefixReuse(page=32, store=folder, store_bytes=limit)
    engine = Driver(target, loader.load(draft), limits, reuse=reuse)
    if folder:
        engine.caches.store.flush()
    return engine


def ask(engine, prompt=PROMPT, salt=None, **settings):
    sequence = engine.submit(prompt, **USUAL | settings)
    sequence.caches.salt = salt
    assert not engine.drain()
    if engine.caches.store:
        engine.caches.store.flush()
    return sequence.output.completion()


def files(folder):
    return [*folder.rglob("*.prefix")]
