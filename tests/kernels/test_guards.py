"""The native layer refuses whatever would take a kernel out of bounds."""

import numpy as np
import pytest

from leadout.errors import LeadoutError
from leadout.kernels import (
    Arena,
    CacheShape,
    Format,
    Graph,
    KernelSpan,
    Linear,
    Matrix,
    Norm,
    Sees,
    open_cpu,
)
from tests.support.one_step import LAYOUT, pack, run

SHAPE = CacheShape(1, 1, 2, 4)
POOL, SMALL_POOL = map(open_cpu(1).pool, (SHAPE.page_bytes, 8))
PAGE, SMALL_PAGE = POOL.allocate(), SMALL_POOL.allocate()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": [0, 3]}, "outside its table"),
        ({"tokens": [0, -1]}, "outside its table"),
        ({"tokens": []}, "counts"),
        ({"scored": 3}, "counts"),
        ({"scored": -1}, "counts"),
        ({"trunk": 1}, "counts"),
        ({"trunk": 33}, "too few"),
        ({"parents": [2]}, "parent"),
        ({"parents": [-2]}, "parent"),
        ({"pages": [SMALL_POOL.table([SMALL_PAGE])]}, "wrong size"),
        ({"pages": [POOL.table([PAGE + 1])]}, "no such page"),
        ({"pages": [POOL.table([PAGE], 1)]}, "too few"),
        ({"pages": []}, "each cache shape"),
        ({"source_length": 1}, "each cache shape"),
        ({"source_length": 1, "source_pages": [POOL.table([])]}, "too few"),
    ],
)
def test_a_bad_span_is_refused_and_the_next_one_runs(change, message):
    cpu = open_cpu(1)
    graph = Graph(cpu, LAYOUT)
    recorded = graph.finish(graph.scored_rows(graph.embed(pack(cpu, np.eye(3)))))
    span = {"tokens": [0, 2], "scored": 1, "pages": [POOL.table([PAGE])], "trunk": 2}
    span |= {"parents": [], "source_pages": [], "source_length": 0}
    with pytest.raises(ValueError, match=message):
        recorded.run([KernelSpan(*(span | change).values())])
    assert recorded.run([KernelSpan(*span.values())])[0].tolist() == [[0, 0, 1]]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda graph, x: graph.attend(x, 0, 1, Sees.SOURCE), "no source"),
        (lambda graph, x: graph.attend(x, 0, 1, bias=[0, 0]), "bias"),
        (lambda graph, x: graph.rotate(x, 2, [1, 1]), "frequency per pair"),
        (lambda graph, x: graph.normalize_heads(x, Norm([1, 1, 1], 1)), "whole heads"),
        (lambda graph, x: graph.normalize(x, Norm([1], 1)), "wrong length"),
        (
            lambda graph, x: graph.multiply(x, Linear(Matrix(Arena(), Format.F32, 2, 3)))[0],
            "does not fit",
        ),
    ],
)
def test_a_step_of_the_wrong_shape_is_refused(step, message):
    with pytest.raises(ValueError, match=message):
        run(open_cpu(1), np.eye(2), step)


@pytest.mark.parametrize(("slots", "first"), [([32], 0), ([-1], 0), ([0], -1), ([0, 1], 31)])
def test_slots_outside_the_cache_cannot_move(slots, first):
    with pytest.raises(ValueError, match="cache"):
        open_cpu(1).move_slots(SHAPE, POOL.table([PAGE]), slots, first)


@pytest.mark.parametrize(("stored", "shape"), [("F32", (1, 8)), ("F32", (2, 4)), ("F16", (2, 4))])
def test_rows_that_do_not_fit_their_matrix_are_refused(stored, shape):
    matrix = Matrix(Arena(), Format.F32, 2, 2)
    with pytest.raises(ValueError, match=r"does not match|no conversion"):
        matrix.pack(open_cpu(1), Format[stored], np.zeros(shape, np.uint8))


def test_an_unknown_instruction_set_is_refused_with_the_choices(monkeypatch):
    monkeypatch.setenv("LEADOUT_ISA", "mmx")
    with pytest.raises(LeadoutError, match=r"mmx.*portable"):
        open_cpu(1)
