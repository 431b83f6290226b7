"""NVRTC compiles the kernels for each generation of GPU, with no warning and no spill."""

import itertools
import re
import subprocess
import sys

import pytest

from leadout.errors import GpuError
from leadout.kernels import Format
from leadout.kernels.cuda import tiles
from leadout.kernels.cuda.compiler import compile_afresh
from leadout.kernels.cuda.device import move_kernel
from leadout.kernels.cuda.launches import attention, attention_q8, products, recurrence, rows
from leadout.kernels.cuda.ranking import FILL, RANK
from leadout.kernels.cuda.sources import Kernel
from leadout.kernels.cuda.weights import repack_kernel

# By compute capability, the most shared memory that a block may have.
SHARED_KILOBYTES = {80: 163, 89: 99, 90: 227, 120: 99}
Q4_K, Q6_K = Format.Q4_K, Format.Q6_K


def tiles_of(held):
    by_rows = tiles.INTEGER_TILES if tiles.is_integer(held) else tiles.FLOAT_TILES
    return [*dict.fromkeys(tile for each in by_rows.values() for tile in each)]


def attention_kernels(element_bytes, head_size, shared_bytes):
    """With the shared memory of each, for passes of all sizes."""
    choice = attention.AttentionKernels(element_bytes, -(-head_size // 32), shared_bytes)
    for together, groups in itertools.product((1, 8, 16, 128), (1, 8, 512)):
        for kernel, *_, shared in choice.score(together), choice.mix(together, groups, 100):
            yield kernel, shared


def every_kernel():
    for held in Format:
        yield from (products.multiply_kernel([held], tile) for tile in tiles_of(held))
        yield from (products.expert_kernel(held, tile) for tile in tiles_of(held) if tile.rows < 64)
        yield rows.embed_kernel(held)
        if tiles.is_integer(held):
            yield repack_kernel(held)
    for element_bytes in 2, 4:
        yield from (kernel for kernel, _ in attention_kernels(element_bytes, 128, 99 << 10))
        yield move_kernel(element_bytes)
    yield from map(attention_q8.sum_kernel, range(1, attention_q8.MOST_BLOCKS + 1))
    yield from (attention_q8.QUANTIZE_QUERIES, attention_q8.FIND_PEAKS, attention_q8.FINISH_HEADS)
    yield move_kernel(1)


# What a dense model in Q4_K_M spends its time in. CI compiles these for every generation.
TUNED = [
    products.multiply_kernel([Q6_K, Q4_K], tiles.tiles_for(Q4_K, 1)[-1]),
    products.multiply_kernel([Q4_K], tiles.tiles_for(Q4_K, 512)[0]),
    *(kernel for kernel, _ in itertools.islice(attention_kernels(2, 128, 99 << 10), 2)),
]
# And one of each other kind for one generation.
OTHERS = [
    products.multiply_kernel([Format.BF16], tiles.tiles_for(Format.BF16, 1)[-1]),
    products.expert_kernel(Format.MXFP4, tiles.tiles_for(Format.MXFP4, 1)[0]),
    *(rows.embed_kernel(Format.Q2_K), repack_kernel(Format.Q5_K), move_kernel(2)),
    *(rows.ELEMENTWISE, rows.NORMALIZE, attention.FIND_TURNS, attention.PREPARE_HEADS, RANK, FILL),
    *(products.ROUTE, recurrence.PREPARE_STEPS, recurrence.recur_kernel(128)),
    attention_q8.sum_kernel(4),
]


def cases():
    quick = {*itertools.product(TUNED, SHARED_KILOBYTES)}
    quick.update(zip(OTHERS, itertools.cycle(SHARED_KILOBYTES)))
    kernels = dict.fromkeys((*TUNED, *OTHERS, *every_kernel()))
    for case in itertools.product(kernels, SHARED_KILOBYTES):
        marks = () if case in quick else pytest.mark.slow
        yield pytest.param(*case, marks=marks, id=f"{case[0].function}-sm_{case[1]}")


@pytest.mark.parametrize(("kernel", "capability"), [*cases()])
def test_a_kernel_compiles_cleanly(kernel, capability):
    binary, log = compile_afresh(kernel, capability, "--ptxas-options=-v", "--no-cache")
    assert binary.startswith(b"\x7fELF")
    assert "warning" not in log
    assert re.findall(r"(\d+) bytes spill", log) == ["0", "0"], log
    if kernel.file in ("products.cu", "attention.cu", "attention_q8.cu"):
        # An array on the stack is as slow as a spill.
        assert " 0 bytes stack frame" in log


@pytest.mark.parametrize("limit", sorted({*SHARED_KILOBYTES.values()}))
def test_every_shape_has_kernels_whose_shared_memory_fits(limit):
    for formats in itertools.product(Format, repeat=2):
        if len({*map(tiles.is_integer, formats)}) == 1:
            for count in 1, 8, 16, 32, 512:
                gated = [tile for tile in tiles.tiles_for(formats[0], count) if tile.panels > 1]
                assert min(tile.shared_bytes(formats) for tile in gated) <= limit << 10
    for element_bytes, head_size in itertools.product((2, 4), (2, 128, 512)):
        sizes = [shared for _, shared in attention_kernels(element_bytes, head_size, limit << 10)]
        assert max(sizes) <= limit << 10


def test_a_card_that_the_compiler_does_not_know_gets_one_line():
    with pytest.raises(GpuError, match=r"(?m)^NVRTC cannot .* 99\.9 .*upgrade nvidia-cuda-nvrtc$"):
        compile_afresh(Kernel("rows.cu", "elementwise", "ElementwiseArguments", 128), 999)


def test_without_a_driver_the_error_says_to_install_one():
    script = """if True:
        from leadout.errors import GpuError
        from leadout.kernels import cuda, open_cpu
        try:
            cuda.open_gpu(open_cpu(1))
        except GpuError as error:
            print(error)
    """
    out = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    # A machine that has a driver hides its GPUs from the tests.
    assert re.match("NVIDIA's driver (is not installed; install it|sees no GPU)", out.stdout)
