"""Runs a few kernels alone, on rows of the test's choosing."""

import numpy as np

from leadout.cache.paged import PagedCache, run_spans
from leadout.kernels import Arena, Attention, CacheLayout, Format, Graph, Matrix
from leadout.model import Span

LAYOUT = CacheLayout([Attention(heads=1, head_size=2)], element_bytes=4)


def pack(cpu, values, held="F32"):
    values = np.ascontiguousarray(values, np.float32)
    matrix = Matrix(Arena(), Format[held], *values.shape)
    assert matrix.pack(cpu, Format.F32, values.view(np.uint8))
    return matrix


def run(cpu, rows, step=lambda graph, x: x, layout=LAYOUT):
    """`step(graph, x)` on `rows`, an array or a packed matrix, at positions from 0."""
    table = rows if isinstance(rows, Matrix) else pack(cpu, rows)
    graph, count = Graph(cpu, layout), table.outputs
    recorded = graph.finish(graph.scored_rows(step(graph, graph.embed(table))))
    span = Span(PagedCache(cpu, layout), range(count), range(-1, count - 1), count)
    return run_spans(recorded, [span])[0]
