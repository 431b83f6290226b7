"""Short ways to load a model and run it."""

import numpy as np

from leadout.backends.native.model import NativeModel
from leadout.checkpoints import open_checkpoint
from leadout.kernels import open_cpu
from leadout.model import Span

TOKENS = np.random.default_rng(0).integers(3, 300, 200).tolist()
SOURCE = TOKENS[::-1][:45]  # only an encoder reads it


def load(name, threads=1, **settings):
    return NativeModel(open_checkpoint(name), open_cpu(threads), **settings)


def chain(cache, tokens):
    """A span that continues a cache with no branches."""
    return Span(cache, tokens, range(len(cache) - 1, len(cache) + len(tokens) - 1), len(tokens))


def logits(model, tokens, source=SOURCE, rows=None):
    """The logits after every token, computed `rows` at a time."""
    cache, rows = model.new_cache(source), rows or len(tokens)
    pieces = (tokens[start : start + rows] for start in range(0, len(tokens), rows))
    return np.concatenate([model.forward([chain(cache, piece)]) for piece in pieces])


def assert_same_bits(actual, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))
