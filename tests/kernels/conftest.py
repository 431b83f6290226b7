import pytest

from leadout.kernels import INSTRUCTION_SETS, open_cpu


@pytest.fixture(params=INSTRUCTION_SETS)
def cpu(request, monkeypatch):
    """Each instruction set in turn, for the sampling functions too."""
    monkeypatch.setenv("LEADOUT_ISA", request.param)
    return open_cpu(1)
