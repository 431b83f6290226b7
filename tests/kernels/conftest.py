import pytest

from leadout.kernels import INSTRUCTION_SETS, CpuDevice, open_cpu
from leadout.kernels.cuda import open_gpu


@pytest.fixture(params=INSTRUCTION_SETS)
def cpu(request, monkeypatch):
    """Each instruction set in turn, for the sampling functions too."""
    monkeypatch.setenv("LEADOUT_ISA", request.param)
    return open_cpu(1)


@pytest.fixture(params=[*INSTRUCTION_SETS, "emulator"])
def device(request):
    """Each instruction set, and the CUDA kernels on the emulator. scripts/test-gpu runs the same
    cases on a real GPU."""
    if request.param != "emulator":
        return CpuDevice(request.param, 1)
    request.getfixturevalue("emulated_gpu")
    return open_gpu(open_cpu(1))
