"""How fast this machine reads memory: the limit on plain decoding."""

import time

from leadout.kernels._native import Buffer, Cpu
from leadout.machine import available_memory

PROBE_BYTES = 2 << 30  # far more than any cache holds
# Streams per thread (0 reads as the kernels do), and bytes to prefetch ahead.
PROBES = ((0, 0), (1, 0), (1, 4096), (1, 8192), (2, 2048), (4, 1024), (8, 0), (8, 1024), (0, 0))


def read_bandwidth(cpu: Cpu) -> float:
    """Bytes per second on the CPU's threads: the best of several probes."""
    piece = 8 << 20
    size = max(piece, min(PROBE_BYTES, available_memory() // 2) // piece * piece)
    buffer = Buffer(size)
    buffer.view().fill(1)  # untouched pages would all be one page of zeros
    seconds = []
    for streams, ahead in PROBES:
        start = time.perf_counter()
        cpu.read(buffer, streams, ahead)
        seconds.append(time.perf_counter() - start)
    return size / min(seconds)
