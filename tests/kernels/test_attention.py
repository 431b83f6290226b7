"""Attention on scores that are not finite, which the reference's cases leave out."""

import numpy as np
import pytest

from leadout.kernels import INSTRUCTION_SETS, Attention
from tests.kernels.rig import Rig


@pytest.mark.parametrize("device", INSTRUCTION_SETS, indirect=True)
@pytest.mark.parametrize("slot", [3, 98], ids=["in a whole page", "in the last page"])
def test_one_nan_score_weighs_all_of_its_rows_slots_alike_and_spares_other_rows(device, slot):
    rig = Rig(device)
    graph = rig.graph(Attention(1, 8))
    graph.store(graph.given(8), graph.given(8), 0)
    recorded = graph.finish(graph.attend(graph.given(8), 0, 1))
    keys, values, queries = rig.normal(3, 100, 8)
    keys[slot, 0], values = 0, np.round(8 * values)
    rig.run_rows(recorded, keys, values, queries)
    queries[-1, 0] = np.inf  # times that one zero
    rig.run_rows(recorded, keys, values, queries)

    (_, clean), (_, spoiled) = rig.results
    np.testing.assert_array_equal(spoiled[:-1], clean[:-1])
    # The total counts the padding of the last block too, as it did in every release.
    np.testing.assert_allclose(spoiled[-1], values.sum(axis=0) / 128, atol=1e-5)
