"""Runs a few kernels alone, on rows of the test's choosing."""

import numpy as np

from leadout.kernels import PAGE_SLOTS, Arena, Buffer, CacheShape, Format, Graph, Matrix


def pack(cpu, values, held="F32"):
    values = np.ascontiguousarray(values, np.float32)
    matrix = Matrix(Arena(), Format[held], *values.shape)
    assert matrix.pack(cpu, Format.F32, values.view(np.uint8))
    return matrix


def run(cpu, rows, step=lambda graph, x: x, head_size=2):
    """`step(graph, x)` on `rows`, an array or a packed matrix, at positions from 0."""
    table = rows if isinstance(rows, Matrix) else pack(cpu, rows)
    shape, count = CacheShape(1, 1, head_size, 4), table.outputs
    graph = Graph(cpu, shape)
    recorded = graph.finish(graph.scored_rows(step(graph, graph.embed(table))))
    pages = [Buffer(shape.page_bytes) for _ in range(0, count, PAGE_SLOTS)]
    return recorded.run([(range(count), count, pages, count, (), (), 0)])[0]
