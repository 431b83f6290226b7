import numpy as np
import pytest
import torch

from leadout.backends.torch import graphs as graphs_module
from leadout.backends.torch.graphs import Graphs, bucket
from tests.gpu_stand_in import Recorder


@pytest.fixture
def recorder():
    return Recorder()


@pytest.fixture
def graphs(recorder):
    return Graphs(torch.device("cpu"), recorder)


def scaled(values, *, by=2):
    return values * by


def test_a_shape_is_recorded_when_it_comes_again_and_results_outlive_replays(graphs, recorder):
    results = [graphs.run(scaled, np.array([float(n)])) for n in range(4)]
    assert [result.item() for result in results] == [0, 2, 4, 6]
    assert (len(recorder.graphs), recorder.replays, graphs.setups) == (1, 3, 2)
    assert graphs.run(scaled, np.array([1.0]), by=5).tolist() == [5]
    assert graphs.run(scaled, np.array([1.0, 2.0])).tolist() == [2, 4]


def test_the_stand_in_bakes_in_pythons_state_as_a_cuda_graph_would(graphs):
    state = {}

    def forgetful(values):
        return values + state["added"]

    results = []
    for state["added"] in range(4):
        results.append(graphs.run(forgetful, np.zeros(1)).item())
    assert results == [0, 1, 1, 1]


@pytest.mark.parametrize("read", [lambda x: x.item(), lambda x: x.tolist()[0], lambda x: x[x > -1]])
def test_what_cannot_be_recorded_runs_eagerly_with_one_note(graphs, caplog, read):
    def reading(values):
        return values + read(values)

    assert [graphs.run(reading, np.array([float(n)])).item() for n in range(4)] == [0, 2, 4, 6]
    assert caplog.text.count("a CUDA graph could not be recorded") == 1
    assert graphs.setups == 2


def test_no_graph_is_destroyed_while_another_is_kept(graphs, monkeypatch):
    monkeypatch.setattr(graphs_module, "MAX_GRAPHS", 3)
    counts = []
    for size in range(1, 6):
        graphs.run(scaled, np.ones(size)), graphs.run(scaled, np.ones(size))
        counts.append(len(graphs))
    assert counts == [1, 2, 3, 1, 2]


def test_buckets_are_few_and_waste_little():
    assert sorted({bucket(n) for n in range(65)}) == [1, 2, 4, 8, 12, 16, 24, 32, 48, 64]
    assert all(n <= bucket(n, 256) <= max(256, 1.5 * n) for n in range(5000))
