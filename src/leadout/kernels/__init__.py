"""Arithmetic whose bits depend on neither the batch, the threads nor the CPU. See csrc/."""

from leadout.kernels._native import (
    MAX_HEAD_SIZE,
    PAGE_SLOTS,
    Activation,
    Arena,
    Buffer,
    CacheShape,
    Cpu,
    Format,
    Matrix,
    Sees,
    gumbel_top,
    mix,
    top,
    total,
    uniform,
)
from leadout.kernels.cpu import INSTRUCTION_SETS, Floats, distribution, log_softmax, open_cpu
from leadout.kernels.graph import Graph, Linear, Norm, Pass, Value

__all__ = [
    "INSTRUCTION_SETS",
    "MAX_HEAD_SIZE",
    "PAGE_SLOTS",
    "Activation",
    "Arena",
    "Buffer",
    "CacheShape",
    "Cpu",
    "Floats",
    "Format",
    "Graph",
    "Linear",
    "Matrix",
    "Norm",
    "Pass",
    "Sees",
    "Value",
    "distribution",
    "gumbel_top",
    "log_softmax",
    "mix",
    "open_cpu",
    "top",
    "total",
    "uniform",
]
