"""The 8-bit cache's accuracy, size and layout. test_reference.py checks its bits."""

import numpy as np
import pytest

from leadout.kernels import Attention, CacheLayout, open_cpu
from tests.kernels.reference import to_q8
from tests.kernels.rig import Rig


def relative_error(keys, values, queries):
    """Of the last row's result, against the f32 cache."""
    results = []
    for held in "q8", "f32":
        rig, size = Rig(open_cpu(1)), keys.shape[1]
        graph = rig.graph(Attention(1, size), cache=held)
        graph.store(graph.given(size), graph.given(size), 0)
        mixed = graph.attend(graph.scored_rows(graph.given(size)), 0, size**-0.5)
        span = rig.chain(rig.cache(), len(keys), 1)
        rig.run(graph.finish(mixed), span, given=[*map(np.float32, (keys, values, queries))])
        results.append(rig.results[0][1])
    return np.linalg.norm(results[0] - results[1]) / np.linalg.norm(results[1])


@pytest.mark.parametrize("size", [13, 64, 96, 128, 512])
@pytest.mark.parametrize("value_size", [1e-6, 1, 1e4])
def test_the_error_is_about_one_percent_at_any_scale(size, value_size):
    keys, values, queries = np.random.default_rng(0).normal(size=(3, 300, size))
    assert 0 < relative_error(keys, value_size * values, queries) < 0.015


def test_an_outlier_in_the_keys_leaves_the_other_dimensions_their_precision():
    keys, values, queries = np.random.default_rng(0).normal(size=(3, 300, 128))
    keys[:, 5] += 50  # with a scale from this peak, the scores' error would be 0.11
    assert relative_error(keys, values, queries) < 0.03


def test_many_weights_below_the_smallest_code_still_count():
    """The first slot outweighs each of the others 100,000 times, and they hold another value."""
    keys, values, queries = np.zeros((3, 20_000, 32))
    keys[0, 0], queries[:, 0] = np.log(1e5), 32**0.5
    values[0, 0] = values[1:, 1] = 1
    assert relative_error(keys, values, queries) < 0.002  # without them it would be 0.2


@pytest.mark.parametrize("size", [64, 96, 128, 256])
def test_it_takes_little_more_than_half_the_memory(size):
    q8, f16 = (CacheLayout([Attention(2, size)], each).groups.popitem()[1] for each in (1, 2))
    assert q8.page_bytes / f16.page_bytes == (size + 4) / (2 * size)


def test_a_page_keeps_the_layout_that_prefix_stores_hold():
    rig = Rig(open_cpu(1))
    graph, cache = rig.graph(Attention(1, 64), cache="q8"), rig.cache()
    graph.store(graph.given(64), graph.given(64), 0)
    given = np.random.default_rng(0).standard_normal((2, 32, 64), np.float32)
    rig.run(graph.finish(), rig.chain(cache, 32, 0), given=[*given])
    keys, values = to_q8(given)  # [slot, codes and scale]
    parts = [
        np.int8(keys[:, :-1]).reshape(32, 16, 4).transpose(1, 0, 2),
        *(keys[:, -1], values[:, -1]),
        np.int8(values[:, :-1]).reshape(8, 4, 2, 32).transpose(2, 0, 3, 1),
    ]
    assert cache.page(0)[0].tobytes() == b"".join(part.tobytes() for part in parts)
