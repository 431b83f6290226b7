import pytest

from leadout.kernels import cuda, open_cpu

pytest.importorskip("cuda.bindings")


@pytest.fixture
def gpu(emulated_gpu):
    return cuda.open_gpu(open_cpu(1))
