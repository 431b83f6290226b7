"""Each weight format against slow arithmetic in NumPy."""

import gguf
import ml_dtypes
import numpy as np
import pytest

from leadout.kernels import Arena, Format, Linear, Matrix
from tests.support.one_step import pack, run

FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
# Where a GGUF block keeps its f16 factors.
FACTORS = {
    "Q8_0": [0],
    "Q4_0": [0],
    "Q5_0": [0],
    "Q4_1": [0, 2],
    "Q5_1": [0, 2],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "Q3_K": [108],
    "Q2_K": [80, 82],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
    "MXFP4": [],
}


def stored_rows(kind, outputs, inputs, fill=None, factor=None):
    """Random rows as a file holds them, and their values."""
    random = np.random.default_rng(0)
    if kind in FLOATS:
        values = random.standard_normal((outputs, inputs)).astype(FLOATS[kind])
        values[0, :3] = 0, 1e-7, 60000  # in f16, a subnormal and nearly the largest
        return values.view(np.uint8), values.astype(np.float32)
    gguf_type = gguf.GGMLQuantizationType[kind]
    weights, size = gguf.GGML_QUANT_SIZES[gguf_type]
    blocks = random.integers(256, size=(outputs * inputs // weights, size), dtype=np.uint8)
    if fill is not None:
        blocks[:] = fill
    for at in FACTORS[kind]:
        factors = random.normal(0, 0.01, (len(blocks), 1)) * (factor or 1)
        blocks[:, at : at + 2] = factors.astype(np.float16).view(np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = 255 if factor else random.integers(115, 125, len(blocks))
    rows = blocks.reshape(outputs, -1)
    return rows, None if factor else gguf.quants.dequantize(rows, gguf_type)


def load(cpu, kind, rows, inputs):
    matrix = Matrix(Arena(), Format[kind], len(rows), inputs)
    assert matrix.pack(cpu, Format[kind], rows)
    return matrix


def in_eight_bits(x):
    blocks = x.reshape(len(x), -1, 32)
    peaks = np.abs(blocks).max(axis=2, keepdims=True)
    return (np.rint(blocks * (127 / peaks)) * (peaks / 127)).reshape(x.shape)


def assert_product(cpu, matrix, values, x, seen):
    bias = np.linspace(-1, 1, len(values), dtype=np.float32)
    result = run(cpu, x, lambda graph, x: graph.multiply(x, Linear(matrix, bias.tolist()))[0])
    expected = seen.astype(np.float64) @ values.T + bias
    rounding = 2e-6 * (np.abs(seen) @ np.abs(values.T) + 1)
    assert (np.abs(result - expected) <= rounding).all()


@pytest.mark.parametrize("kind", [*FLOATS, *FACTORS])
def test_packing_keeps_values_and_products_match_numpy(cpu, kind):
    inputs = 277 if kind in FLOATS else 512 if kind.endswith(("K", "XS")) else 288
    rows, values = stored_rows(kind, 45, inputs)
    matrix = load(cpu, kind, rows, inputs)
    np.testing.assert_array_equal(run(cpu, matrix), values)
    for count in (1, 7, 26, 37):
        x = np.random.default_rng(count).standard_normal((count, inputs), np.float32)
        assert_product(cpu, matrix, values, x, x if kind in FLOATS else in_eight_bits(x))


@pytest.mark.parametrize("kind", [*FLOATS, *FACTORS])
def test_a_row_has_the_same_bits_among_any_number_of_rows(cpu, kind):
    matrix = load(cpu, kind, stored_rows(kind, 70, 512)[0], 512)
    x = np.random.default_rng(0).standard_normal((300, 512), np.float32)

    def product(count):
        return run(cpu, x[:count], lambda graph, x: graph.multiply(x, Linear(matrix))[0])

    whole = product(300)
    for count in (*range(1, 21), 32, 33, 163, 164):
        np.testing.assert_array_equal(product(count), whole[:count])


@pytest.mark.parametrize("kind", [*FLOATS, *FACTORS])
def test_a_matrix_takes_about_its_size_on_disk(kind):
    rows, _ = stored_rows(kind, 64, 512)
    assert rows.nbytes <= Matrix(Arena(), Format[kind], 64, 512).nbytes <= 1.04 * rows.nbytes


@pytest.mark.parametrize("kind", FACTORS)
def test_extreme_codes_do_not_saturate(cpu, kind):
    x = np.repeat(np.float32([[1], [-1]]), 256, axis=1)
    for fill in (0x00, 0x77, 0x7F, 0x80, 0xFF):
        rows, values = stored_rows(kind, 3, 256, fill)
        for some in (x, x[:1], x[1:]):  # one row can take another kernel than several
            assert_product(cpu, load(cpu, kind, rows, 256), values, some, some)


@pytest.mark.parametrize("kind", ["Q8_0", "Q5_0", "Q4_0"])
def test_quantizing_loses_no_more_than_ggufs_reference(cpu, kind):
    values = np.random.default_rng(0).standard_t(5, (45, 256)).astype(np.float32)
    gguf_type = gguf.GGMLQuantizationType[kind]
    reference = gguf.quants.dequantize(gguf.quants.quantize(values, gguf_type), gguf_type)
    ours = run(cpu, pack(cpu, values, kind))
    assert np.linalg.norm(ours - values) <= np.linalg.norm(reference - values)


@pytest.mark.parametrize("kind", ["Q8_0", "Q6_0", "Q4_0"])
def test_quantizing_keeps_each_blocks_largest_weight(cpu, kind):
    values = np.random.default_rng(0).standard_t(5, (45, 32)).astype(np.float32)
    largest = np.arange(45), np.abs(values).argmax(axis=1)
    held = run(cpu, pack(cpu, values, kind))
    np.testing.assert_allclose(held[largest], values[largest], rtol=2**-11)  # the scale is f16


@pytest.mark.parametrize(("kind", "bits"), [("Q8_0", 8), ("Q6_0", 6), ("Q4_0", 4)])
def test_quantized_rows_of_odd_width_are_close_and_multiply_as_they_read(cpu, kind, bits):
    random = np.random.default_rng(0)
    values = random.uniform(-1, 1, (45, 77)).astype(np.float32)
    values[3] = 0
    matrix = pack(cpu, values, kind)
    held = run(cpu, matrix)
    assert np.abs(held - values).max() <= 4 / 2**bits
    assert not held[3].any()
    x = random.choice(np.float32([-1, 1]), (5, 77))
    assert_product(cpu, matrix, held, x, x)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_weights_that_are_not_finite_are_refused(cpu, bad):
    for kind, dtype in FLOATS.items():
        values = np.ones((45, 77), dtype)
        values[-1, -1] = bad
        for held in (kind, "Q8_0"):
            matrix = Matrix(Arena(), Format[held], 45, 77)
            assert not matrix.pack(cpu, Format[kind], values.view(np.uint8))
    for kind in FACTORS:
        rows, _ = stored_rows(kind, 3, 256, factor=bad)
        assert not Matrix(Arena(), Format[kind], 3, 256).pack(cpu, Format[kind], rows)
