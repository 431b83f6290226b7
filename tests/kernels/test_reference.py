"""Every device gives the bits of reference.py, and the reference itself is right."""

import re
from fractions import Fraction
from functools import cache, partial

import gguf
import numpy as np
import pytest

from leadout.kernels import INSTRUCTION_SETS, CpuDevice, Format, operations
from tests.kernels import reference_weights
from tests.kernels.cases import CASES, cache_pages
from tests.kernels.reference import F32, Reference, fma
from tests.kernels.rig import FACTORS, first_difference, results_of, stored_rows

# CI leaves these out even on the CPU, because the reference takes long over them.
LONG = re.compile(
    "-rows$|long_context|many_rows|-many|-wide|-128$|-257|512-f32|window-\\d|layers-B"
)
# CI runs only these on the emulator, which compiles every kernel that a case needs.
EMULATED = {"layers-Q4_K"}


def _pairs():
    for name in CASES:
        for device in (*INSTRUCTION_SETS, "emulator"):
            quick = name in EMULATED if device == "emulator" else not LONG.search(name)
            yield pytest.param(name, device, marks=() if quick else pytest.mark.slow)


@cache
def expected(name):
    return results_of(CASES[name], Reference())


@pytest.mark.parametrize(("name", "device"), [*_pairs()], indirect=["device"])
def test_a_device_gives_the_references_bits(name, device):
    assert all(np.isfinite(values).all() for _, values in expected(name))
    assert first_difference(results_of(CASES[name], device), expected(name)) is None


@pytest.mark.parametrize("held", ["f16", "q8"])
def test_a_caches_pages_have_the_same_bytes_on_every_device(device, held):
    case = partial(cache_pages, held=held)
    on_cpu = results_of(case, CpuDevice("portable", 2))
    assert first_difference(results_of(case, device), on_cpu) is None


def test_the_cases_use_every_operation():
    class Listing(Reference):
        def compile(self, computation):
            unused.difference_update(map(type, computation.operations))
            return super().compile(computation)

    kinds = operations.Operation.__subclasses__()
    unused = {kind for kind in kinds if kind.__module__ == operations.__name__}
    for name in ("elementwise", "experts-floats", "layers-Q8_0-tapped"):
        results_of(CASES[name], Listing())
    assert not unused


def test_even_the_sign_of_a_zero_is_a_difference():
    sentence = first_difference([("it", F32([[1, -0.0]]))], [("it", F32([[1, 0]]))])
    assert sentence == "it differs in 1 of 2 values, first in row 0, column 1: -0, not 0"


def test_fma_rounds_once():
    """The products lie just beside a tie between two float32 values, some of them subnormal."""
    random = np.random.default_rng(0)
    c = F32(random.normal(size=600) * 2.0 ** random.choice([-135, -126, -3, 0, 40], 600))
    nudges = random.integers(-3, 4, 600) * 2.0**-23
    a = F32((1 + nudges) * 2**-20)
    b = F32((1 - nudges) * 2**19 * np.spacing(c) * random.choice([-1, 1], 600))

    def nearest(a, b, c):
        exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
        around = np.nextafter(c, F32(-np.inf)), c, np.nextafter(c, F32(np.inf))
        return min(around, key=lambda x: (abs(Fraction(float(x)) - exact), x.view(np.uint32) % 2))

    exact = [*map(nearest, a, b, c)]
    np.testing.assert_array_equal(fma(a, b, c), exact)
    assert (F32(np.float64(a) * b + c) != exact).sum() > 100  # through float64, these go wrong


@pytest.mark.parametrize("kind", FACTORS)
def test_the_reference_reads_blocks_as_ggml_does(kind):
    rows = stored_rows(np.random.default_rng(0), kind, 5, 512)
    theirs = gguf.quants.dequantize(rows, gguf.GGMLQuantizationType[kind])
    ours = reference_weights.read(Format[kind], rows).rows()
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-37)  # MXFP4's least scales are zero
