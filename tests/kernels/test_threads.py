"""The pool of threads, and the floating-point mode that it finds."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from leadout.kernels import Linear, open_cpu, top, total
from tests.support.one_step import pack, run

VALUES = np.random.default_rng(0).standard_normal((300, 300), np.float32)


def product(cpu, x=VALUES[:9]):
    layer = Linear(pack(cpu, VALUES))
    return run(cpu, x, lambda graph, x: graph.multiply(x, layer)[0]).tobytes()


def test_more_threads_than_cores_and_several_callers_give_the_same_bits():
    crowded = open_cpu(2 * os.cpu_count() + 3)
    with ThreadPoolExecutor(3) as callers:
        assert set(callers.map(product, [crowded] * 30)) == {product(open_cpu(1))}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_use_and_drop_its_parents_pool():
    pools = [open_cpu(3)]
    expected = product(pools[0])

    def in_child():
        assert product(pools.pop()) == expected
        assert product(open_cpu(2)) == expected

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert product(pools[0]) == expected


def test_torchs_flushing_of_subnormals_changes_no_bit_and_is_left_on(cpu):
    import torch

    tiny = VALUES[:9] * np.float32(1e-41)

    def results():
        return product(open_cpu(2), tiny), total(tiny[0]), top(tiny[0], 3)

    expected = results()
    assert np.frombuffer(expected[0], np.float32).any()
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        flushed = results()
        assert not (tiny * np.float32(2)).any()
    finally:
        torch.set_flush_denormal(False)
    assert flushed == expected
