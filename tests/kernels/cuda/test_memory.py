import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from leadout.errors import OutOfMemoryError
from leadout.kernels.cuda.memory import SLAB_BYTES, Slabs


def test_slabs_hold_regions_apart_waste_little_and_are_freed_with_them(gpu, emulated_gpu):
    before, slabs = emulated_gpu.used, Slabs(gpu.allocate, packs=True)
    sizes = [70_001, 2_100_000, 300, 590_000] * 40
    with gpu.driver:
        regions = sorted(map(slabs.take, sizes), key=lambda region: region.address)
    assert all(a.address + a.size <= b.address for a, b in itertools.pairwise(regions))
    assert sum(sizes) < emulated_gpu.used - before < sum(sizes) + SLAB_BYTES
    with gpu.driver as driver:
        for region in regions:
            driver.clear(region.address, region.size)  # refused unless it is inside an allocation
    del regions, region, slabs
    assert emulated_gpu.used == before


def test_a_reused_page_is_zero_and_any_thread_can_read_one(gpu):
    pool = gpu.pool(64)
    pool.write(page := pool.allocate(), np.arange(64, dtype=np.uint8))
    number, copy = int(page), pool.allocate(copy_of=page)
    del page
    assert (page := pool.allocate()) == number
    assert not pool.read(page).any()
    with ThreadPoolExecutor(1) as other:
        assert other.submit(pool.read, copy).result().tolist() == [*range(64)]


def test_one_pools_spare_pages_make_room_for_another(gpu, emulated_gpu):
    emulated_gpu.memory = emulated_gpu.used + 10_000
    pages = [gpu.pool(1000).allocate() for _ in range(10)]
    with pytest.raises(OutOfMemoryError, match="the GPU needs"):
        gpu.pool(5000).allocate()
    del pages[:5]
    assert not gpu.pool(5000).read(gpu.pool(5000).allocate()).any()
