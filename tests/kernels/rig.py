"""Runs one case on a device or on the reference, with the same random data on each."""

import gguf
import numpy as np

from leadout.cache.paged import PagedCache
from leadout.kernels import Arena, CacheLayout, Format, Graph, Linear, Matrix, Norm
from leadout.model import Span
from tests.kernels import reference_weights
from tests.kernels.reference import F32, Reference, ReferenceCache

FLOATS = ("F32", "F16", "BF16")
# By the offset of each f16 factor in a GGUF block, a value that gives weights of about unit size.
FACTORS = {
    "Q8_0": {0: 1 / 74},
    "Q4_0": {0: 1 / 5},
    "Q5_0": {0: 1 / 9},
    "Q4_1": {0: 1 / 9, 2: 1},
    "Q5_1": {0: 1 / 18, 2: 1},
    "Q4_K": {0: 1 / 300, 2: 1 / 40},
    "Q5_K": {0: 1 / 600, 2: 1 / 40},
    "Q6_K": {208: 1 / 1370},
    "Q3_K": {108: 1 / 43},
    "Q2_K": {80: 1 / 14, 82: 1 / 9},
    "IQ4_NL": {0: 1 / 68},
    "IQ4_XS": {0: 1 / 1260},
    "MXFP4": {},
}


def stored_rows(random, kind, outputs, inputs, fill=None):
    """Random weights as a file holds them, which give outputs about as large as the inputs. With
    `fill`, every byte but those of the float factors has that value."""
    size = inputs**-0.5
    if kind in FLOATS:
        values = F32(random.normal(0, size, (outputs, inputs)))
        values[0, 0] = 1e-7  # a subnormal in f16
        if kind == "BF16":
            return (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
        return values.astype(np.float16 if kind == "F16" else F32).view(np.uint8)
    weights, length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = random.integers(256, size=(outputs * inputs // weights, length), dtype=np.uint8)
    if fill is not None:
        blocks[:] = fill
    for at, factor in FACTORS[kind].items():
        factors = random.normal(0, factor * size, (len(blocks), 1))
        blocks[:, at : at + 2] = factors.astype(np.float16).view(np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = random.choice([0, 1, 119, 120, 120, 121, 121, 122], len(blocks))
    return blocks.reshape(outputs, -1)


class Rig:
    def __init__(self, device):
        self.device, self.is_reference = device, isinstance(device, Reference)
        self.random = np.random.default_rng(0)
        self.results = []  # of every pass so far, each with a description
        self._passes, self._arena = 0, Arena()

    def normal(self, *shape):
        return self.random.standard_normal(shape, F32)

    def vector(self, *shape):
        return self.normal(*shape).tolist()

    def matrix(self, kind, outputs, inputs, fill=None):
        """Where a file's blocks would not make whole rows, it is quantized from floats."""
        held = stored = Format[kind]
        if kind == "Q6_0" or (held in reference_weights.ZEROS and inputs % 32):
            stored = Format.F32
        rows = stored_rows(self.random, stored.name, outputs, inputs, fill)
        if self.is_reference:
            weights = reference_weights.read(stored, rows)
            return weights if held == stored else reference_weights.quantize(held, weights.values)
        matrix = Matrix(self._arena, held, outputs, inputs)
        assert matrix.pack(self.device.cpu, stored, rows)
        return self.device.hold(matrix)

    def linear(self, kind, outputs, inputs, biased=False):
        return Linear(self.matrix(kind, outputs, inputs), self.vector(outputs) if biased else ())

    def norm(self, width, centered=False):
        return Norm(self.vector(width), 1e-5, self.vector(width) if centered else (), centered)

    def graph(self, *layers, cache="f16"):
        self.layout = CacheLayout(layers, {"q8": 1, "f16": 2, "f32": 4}[cache])
        return Graph(self.device, self.layout)

    def cache(self):
        """An empty one, for the latest graph."""
        return ReferenceCache() if self.is_reference else PagedCache(self.device, self.layout)

    def chain(self, cache, rows, scored=None):
        """A span that goes on from the cache's last slot."""
        return self.span(cache, range(len(cache) - 1, len(cache) + rows - 1), scored)

    def tree(self, cache, rows):
        """A span whose first row follows the cache's last slot, and is the root of the others."""
        root = len(cache)
        parents = [root + int(self.random.integers(n // 2, n + 1)) for n in range(rows - 1)]
        return self.span(cache, [root - 1, *parents])

    def span(self, cache, parents, scored=None):
        """Its tokens are below 40."""
        tokens = self.random.integers(40, size=len(parents)).tolist()
        return Span(cache, tokens, [*parents], len(parents) if scored is None else scored)

    def add(self, span):
        if not self.is_reference:
            span.cache.reserve(len(span.tokens))
        return span.cache.add(span)

    def run(self, recorded, *spans, given=None):
        """The given rows are random unless they are passed."""
        where = ", ".join(f"{len(span.tokens)} rows after {len(span.cache)}" for span in spans)
        rows = sum(len(span.tokens) for span in spans)
        self.run_added(recorded, [*map(self.add, spans)], rows, where, given)

    def run_rows(self, recorded, *given):
        self.run(recorded, self.chain(self.cache(), len(given[0])), given=given)

    def run_added(self, recorded, added, rows, where, given=None):
        if given is None:
            given = [self.normal(rows, value.width) for value in recorded.computation.given]
        self._passes += 1
        for index, result in enumerate(recorded.run(added, *given)):
            self.results.append((f"result {index} of pass {self._passes} ({where})", result))


def results_of(case, device):
    rig = Rig(device)
    case(rig)
    return rig.results


def first_difference(results, expected):
    """A sentence about the first result whose bits differ, or None."""
    for (name, actual), (_, wanted) in zip(results, expected, strict=True):
        if actual.shape != wanted.shape:
            return f"{name} has the shape {actual.shape}, not {wanted.shape}"
        if len(places := np.argwhere(actual.view(np.uint32) != wanted.view(np.uint32))):
            row, column = places[0]
            return (
                f"{name} differs in {len(places)} of {wanted.size} values, first in row {row}, "
                f"column {column}: {actual[row, column]:.9g}, not {wanted[row, column]:.9g}"
            )
    return None
