"""The emulator exposes the mistakes that a real GPU would often let pass."""

from pathlib import Path

import numpy as np
import pytest

from leadout.errors import GpuError
from leadout.kernels.cuda.sources import Kernel, Launch, struct

KERNEL = Kernel(str(Path(__file__).with_name("mistakes.cu")), "doubled", "ElementwiseArguments", 64)
VALUES = np.arange(64, dtype=np.float32)
WRONG = "no barrier", "no wait for a copy", "unwritten shared memory"
FAULTS = (
    "outside its allocation",
    "outside its allocation",
    "misaligned",
    "different instructions",
    "without waiting",
)


def doubled(gpu, mistake):
    with gpu.driver as driver:
        given, out, result = driver.allocate(256), driver.allocate(256), np.empty_like(VALUES)
        driver.write(given.handle, VALUES)
        ending = struct("Ending", floats=out.handle)
        arguments = struct("ElementwiseArguments", kind=mistake, a=given.handle, ending=ending)
        driver.launch([Launch(KERNEL, arguments, (1,), 256)])
        driver.read(out.handle, result)
    return result


def test_a_right_kernel_is_right_in_every_order(gpu):
    assert all((doubled(gpu, 0) == 2 * VALUES).all() for _ in range(20))


@pytest.mark.parametrize("mistake", WRONG)
def test_a_race_gives_nan(gpu, mistake):
    assert any(np.isnan(doubled(gpu, 1 + WRONG.index(mistake))).any() for _ in range(20))


@pytest.mark.parametrize(("mistake", "rule"), [*enumerate(FAULTS, 1 + len(WRONG))])
def test_a_fault_fails_the_launch(gpu, mistake, rule, capfd):
    with pytest.raises(GpuError, match="ILLEGAL_ADDRESS"):
        doubled(gpu, mistake)
    assert rule in capfd.readouterr().err
    assert (doubled(gpu, 0) == 2 * VALUES).all()


def test_the_driver_needs_its_context_and_copies_stay_inside_an_allocation(gpu):
    with pytest.raises(GpuError, match="INVALID_CONTEXT"):
        gpu.driver.wait()
    with gpu.driver as driver, pytest.raises(GpuError, match="INVALID_VALUE"):
        driver.write((memory := driver.allocate(255)).handle, VALUES)
    assert memory.handle


def test_a_misspelt_argument_is_an_error():
    with pytest.raises(AttributeError):
        struct("Ending", flots=1)
