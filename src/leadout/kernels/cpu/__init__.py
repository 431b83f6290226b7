"""The CPU as a device: its instruction set, threads and memory. Its kernels are in csrc/."""

import os

from leadout.errors import LeadoutError, OutOfMemoryError
from leadout.kernels import _native
from leadout.kernels.cpu.program import CpuPass
from leadout.kernels.device import Bytes, Page, Pool
from leadout.kernels.operations import Computation, Floats
from leadout.machine import available_memory, default_threads, format_bytes

# The system would end the process rather than refuse it memory. So a pool reads the free memory
# each time that it has handed out this much.
GROWTH_BYTES = 64 << 20

INSTRUCTION_SETS = tuple(_native.instruction_sets())  # those that this CPU runs, fastest first


class HostPool(Pool):
    """Each page is mapped by itself, so that a freed one goes straight back to the system."""

    _allowed = 0

    def copy(self, to: Page, source: Page) -> None:
        self.write(to, self.read(source))

    def read(self, page: Page) -> Bytes:
        return self.directory.buffer(page).view()

    def write(self, page: Page, data: Bytes) -> None:
        self.read(page)[:] = data

    def _take(self) -> int:
        if self._allowed < self.page_bytes:
            needed = max(self.page_bytes, GROWTH_BYTES)
            if needed > (available := available_memory()):
                raise OutOfMemoryError(
                    f"the cache needs {format_bytes(needed)} more, but {format_bytes(available)} "
                    "is available; use fewer tokens or smaller weights"
                )
            self._allowed = needed
        self._allowed -= self.page_bytes
        return self.directory.add(_native.Buffer(self.page_bytes))

    def _release(self, number: int) -> None:
        self.directory.remove(number)


class CpuDevice(_native.Cpu):
    name = identity = "cpu"
    pending_tokens = None

    def __init__(self, instruction_set: str, threads: int) -> None:
        super().__init__(instruction_set, threads)
        self._pools: dict[int, Pool] = {}

    @property
    def cpu(self) -> "CpuDevice":
        return self

    def hold(self, matrix: _native.Matrix) -> _native.Matrix:
        return matrix

    def pool(self, page_bytes: int) -> Pool:
        if page_bytes not in self._pools:
            self._pools[page_bytes] = HostPool(page_bytes)
        return self._pools[page_bytes]

    def compile(self, computation: Computation) -> CpuPass:
        return CpuPass(self, computation)

    def free_memory(self) -> int:
        return available_memory()


def instruction_set() -> str:
    name = os.environ.get("LEADOUT_ISA") or INSTRUCTION_SETS[0]
    if name not in INSTRUCTION_SETS:
        raise LeadoutError(
            f"LEADOUT_ISA is {name!r}, but this CPU runs {', '.join(INSTRUCTION_SETS)}; "
            "choose one of those or unset it"
        )
    return name


def open_cpu(threads: int | None = None) -> CpuDevice:
    name, count = instruction_set(), threads or default_threads()
    try:
        return CpuDevice(name, count)
    except RuntimeError as error:
        raise LeadoutError(f"cannot start {count} threads ({error}); ask for fewer") from None


def distribution(
    logits: Floats, temperature: float, top_k: int = 0, top_p: float = 1, min_p: float = 0
) -> Floats:
    """Probabilities after each cut in turn. Raises ValueError with no finite largest logit."""
    return _native.distribution(instruction_set(), logits, temperature, top_k, top_p, min_p)


def log_softmax(logits: Floats) -> Floats:
    return _native.log_softmax(instruction_set(), logits)
