import numpy as np
import pytest
import torch

from leadout import kernels
from leadout.backends.torch.choosing import choose, gumbel
from leadout.backends.torch.graphs import Graphs
from leadout.backends.torch.orders import Choice
from leadout.sampling.noise import Noise, contenders, position_key
from tests.gpu_stand_in import Recorder

CUTS = [
    (0, 0, 1, 0),
    (0, 5, 0.5, 0.1),
    (1, 0, 1, 0),
    (1e-40, 0, 1, 0),
    (1e6, 0, 1, 0),
    (3, 1, 1, 0),
    (3, 7, 1, 0),
    (3, 2**31 - 1, 1, 0),
    (2, 0, 0.6, 0),
    (2, 0, 1e-9, 0),
    (2, 0, 1, 0.3),
    (2, 0, 1, 1),
    (2, 40, 0.8, 0.2),
]


def chosen(logits, choices, graphs=None):
    graphs = Graphs(torch.device("cpu"), None) if graphs is None else graphs
    return choose(graphs, torch.from_numpy(logits), choices).numpy()


def test_the_noise_is_the_kernels():
    keys = [0, 1, 2**63, 2**64 - 1, kernels.mix(3, 4)]
    noise = gumbel(torch.from_numpy(np.array(keys, np.uint64).view(np.int64)), 2000)
    uniforms = np.array([[kernels.uniform(key, token) for token in range(2000)] for key in keys])
    np.testing.assert_allclose(noise, -np.log(-np.log(uniforms)), atol=2e-3)
    winning = uniforms > 0.5
    np.testing.assert_allclose(noise[winning], -np.log(-np.log(uniforms[winning])), atol=1e-5)


@pytest.mark.parametrize("cuts", [*([cuts] for cuts in CUTS), CUTS], ids=str)
def test_the_device_chooses_what_the_host_would(cuts):
    random, graphs = np.random.default_rng(0), Graphs(torch.device("cpu"), recorder := Recorder())
    for seed in range(4):
        # Rounded, so that ties fall on the edges of top-k and top-p.
        logits = random.normal(0, 2, (26, 300)).round(1).astype(np.float32)
        logits[:, ::7] = -np.inf
        noise, settings = Noise(seed), (cuts * 26)[:26]
        choices = [Choice(*each, position_key(noise, row)) for row, each in enumerate(settings)]
        for row, (token, *scores) in enumerate(chosen(logits, choices, graphs)):
            probs = kernels.distribution(logits[row], *settings[row])
            assert token == noise.choose(probs, row)
            if settings[row][0] >= 1:
                expected = np.array(contenders(noise, probs, row, len(scores))[1])
                finite = np.array(scores)[np.isfinite(scores)]
                np.testing.assert_allclose(finite - finite[0], expected - expected[0], atol=1e-3)
    assert recorder.replays == 3


@pytest.mark.parametrize("cuts", [(0, 0, 1, 0), (1, 0, 1, 0.1), (1, 2, 0.5, 0)])
def test_a_row_with_nothing_to_choose_is_marked_and_spoils_no_other(cuts):
    logits = np.array([[0, np.nan, 1], [-np.inf] * 3, [0, np.inf, 0], [0, 0, 50]], np.float32)
    results = chosen(logits, [Choice(*cuts, 1)] * 4)
    assert np.isnan(results[:, 1]).tolist() == [True, True, True, False]
    assert set(results[:, 0]) <= {0, 1, 2}  # as it may yet be looked up in an embedding
    assert results[3, 0] == 2
