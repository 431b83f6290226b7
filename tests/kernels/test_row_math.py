"""The functions that stand in for libm, against double precision."""

import numpy as np
import pytest
from scipy.special import erf, expit

from leadout.cache.paged import PagedCache, run_spans
from leadout.kernels import Activation, Graph, Norm, distribution
from leadout.model import Span
from tests.support.one_step import LAYOUT, pack, run

FORMULAS = {
    Activation.SILU: lambda x: x * expit(x),
    Activation.RELU: lambda x: np.maximum(x, 0),
    Activation.GELU: lambda x: x / 2 * (1 + erf(x / 2**0.5)),
    Activation.GELU_TANH: lambda x: (
        x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))
    ),
    Activation.TANH: np.tanh,
}


@pytest.mark.parametrize("kind", FORMULAS)
def test_activations_match_their_formulas(cpu, kind):
    x = np.float32([[*np.linspace(-12, 12, 2001), -1e4, -100, 100, 1e4]])
    result = run(cpu, x, lambda graph, x: graph.activate(x, kind))
    np.testing.assert_allclose(result, FORMULAS[kind](x.astype(float)), rtol=5e-7, atol=5e-7)


def test_exp_is_good_to_a_few_units_in_the_last_place(cpu):
    x = np.linspace(0, -59.9, 5000, dtype=np.float32)
    probs = distribution(x, 1).astype(float)
    np.testing.assert_allclose(probs / probs[0], np.exp(x.astype(float)), rtol=3e-7)


@pytest.mark.parametrize("centered", [False, True])
def test_norms_ignore_the_padding_of_an_odd_width(cpu, centered):
    x, (weight, bias) = np.split(np.random.default_rng(0).normal(3, 1, (7, 45)), [5])
    norm = Norm(weight.tolist(), 0.01, bias.tolist(), centered)
    result = run(cpu, x, lambda graph, x: graph.normalize(x, norm))
    x = x - centered * x.mean(axis=1, keepdims=True)
    expected = x / np.sqrt((x**2).mean(axis=1, keepdims=True) + 0.01) * weight + bias
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_rotary_angles_stay_accurate_at_far_positions(cpu):
    frequencies = np.float32([1000.1, 1, 1e-4])  # the first reaches an angle of a million

    def rotate(graph, x):
        return graph.rotate(x, 6, frequencies.tolist())

    result = run(cpu, np.tile([1, 1, 1, 0, 0, 0], (1000, 1)), rotate)
    angles = (np.arange(1000, dtype=np.float32)[:, None] * frequencies).astype(float)
    np.testing.assert_allclose(result, np.hstack([np.cos(angles), np.sin(angles)]), atol=6e-8)


def test_a_convolution_reaches_unscored_rows_but_not_another_span(cpu):
    random = np.random.default_rng(0)
    x, base = (np.float32(random.normal(size=(rows, 40))) for rows in (9, 3))
    graph = Graph(cpu, LAYOUT)
    rows = graph.embed(pack(cpu, x))
    mixed = graph.convolve_rows(rows, graph.columns(rows, 20, 3 * 5), base.tolist())
    spans = [Span(PagedCache(cpu, LAYOUT), range(n, n + 4), range(-1, 3), 3) for n in (0, 5)]
    (result,) = run_spans(graph.finish(graph.scored_rows(mixed)), spans)
    weights = base + x[:, 20:35].reshape(9, 3, 5).repeat(8, 2)
    expected = [
        sum(weights[first + row, tap] * x[first + row - tap] for tap in range(min(3, row + 1)))
        for first in (0, 5)
        for row in (1, 2, 3)
    ]
    np.testing.assert_allclose(result, expected, atol=1e-5)
