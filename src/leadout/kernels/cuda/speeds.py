"""Measures what decides where a model's parts should run."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from leadout.kernels._native import Buffer
from leadout.kernels.cuda.device import GpuDevice

HOST_PROBE_BYTES, GPU_PROBE_BYTES = 256 << 20, 128 << 20  # more than the caches hold
KERNELS_SHARE = 0.5  # of the CPU's peak of multiply-adds, which a prefill reaches


@dataclass(frozen=True)
class Speeds:
    cpu_bytes: float  # per second, as are the next three
    cpu_products: float  # multiply-adds
    gpu_bytes: float
    bus_bytes: float
    round_trip: float  # seconds for the GPU to hand a row to the host, and to get one back


def measure(gpu: GpuDevice) -> Speeds:
    """It takes a few tenths of a second."""
    host, cpu = Buffer(HOST_PROBE_BYTES), gpu.cpu
    host.view().fill(1)  # untouched pages would all be one page of zeros
    size = max(min(GPU_PROBE_BYTES, gpu.free_memory() // 2), 1)
    data, row = host.view()[:size], np.empty(min(size, 8192), np.uint8)
    with gpu.driver as driver:
        first, second = gpu.allocate(size), gpu.allocate(size)
        pinned = driver.pin(data.ctypes.data, size, host)

        def seconds(*work: Callable[[], object]) -> float:
            times = []
            for _ in range(3):
                start = time.perf_counter()
                for each in (*work, driver.wait):
                    each()
                times.append(time.perf_counter() - start)
            return min(times)

        speeds = Speeds(
            HOST_PROBE_BYTES / seconds(lambda: cpu.read(host, 0, 0)),
            KERNELS_SHARE
            * cpu.multiply_in_registers(True)
            / seconds(lambda: cpu.multiply_in_registers(True)),
            2 * size / seconds(lambda: driver.copy(second.handle, first.handle, size)),
            size / seconds(lambda: driver.write(first.handle, data)),
            seconds(
                lambda: driver.read(first.handle, row), lambda: driver.write(first.handle, row)
            ),
        )
        del pinned
    return speeds
