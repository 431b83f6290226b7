"""Reads each weight format into the codes and scales that reference.py multiplies."""

import gguf
import numpy as np

from leadout.kernels import Format
from tests.kernels.reference import (
    F32,
    FloatWeights,
    IntegerWeights,
    blocks_of,
    dot,
    fma,
    to_f16,
)

NON_LINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
DOUBLED_FP4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])
# The formats that floats can be quantized to, and the number of codes below zero in each.
ZEROS = {Format.Q8_0: 128, Format.Q6_0: 32, Format.Q5_0: 16, Format.Q4_0: 8}


def read(kind, rows):
    """`rows` are bytes, as a file holds them."""
    if kind == Format.BF16:
        return FloatWeights(kind, (rows.view(np.uint16).astype(np.uint32) << 16).view(F32))
    if kind in (Format.F32, Format.F16):
        return FloatWeights(kind, F32(rows.view(F32 if kind == Format.F32 else np.float16)))
    _, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind.name]]
    codes, *scales = _read_blocks(kind, rows.reshape(-1, size))
    scales = [each.reshape(len(rows), -1) for each in scales]
    codes = codes.reshape(*scales[0].shape, -1)
    return IntegerWeights(kind, codes[0].size, codes, *scales)


def quantize(kind, values):
    """Each block's largest weight becomes the lowest code or the one above it, whichever leaves
    less squared error."""
    blocks, zero = blocks_of(values), ZEROS[kind]
    extremes = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=2)[..., None], axis=2)

    def codes_at(steps):
        inverses = np.divide(1, steps, out=np.zeros_like(steps), where=steps != 0)
        return np.rint(np.clip(blocks * inverses, -zero, zero - 1))

    def error_at(steps):
        misses = fma(codes_at(steps), -steps, blocks)
        return dot(misses, misses)[..., None]

    first, second = to_f16(extremes / -zero), to_f16(extremes / (1 - zero))
    steps = np.where(error_at(second) < error_at(first), second, first)
    return IntegerWeights(kind, values.shape[1], codes_at(steps).astype(np.int64), steps[..., 0])


def _read_blocks(kind, blocks):
    """The codes, the steps and the minimums if any, of ggml's blocks as [block, byte]."""

    def half(at):
        return F32(blocks[:, at : at + 2].copy().view(np.float16))

    def fields(at, length, bits, stretch=None):
        """The fields of `length` bytes. Within each `stretch` of bytes, all the lowest fields come
        first, then all the next ones."""
        stretches = blocks[:, at : at + length].reshape(len(blocks), -1, 1, stretch or length)
        shifted = stretches.astype(np.int64) >> np.arange(0, 8, bits)[:, None]
        return (shifted % 2**bits).reshape(len(blocks), -1)

    def signed(at, length):
        return blocks[:, at : at + length].view(np.int8).astype(np.int64)

    match kind:
        case Format.Q8_0:
            return signed(2, 32), half(0)
        case Format.Q4_0:
            return fields(2, 16, 4) - 8, half(0)
        case Format.Q5_0:
            return fields(6, 16, 4) + 16 * fields(2, 4, 1, 1) - 16, half(0)
        case Format.Q4_1:
            return fields(4, 16, 4), half(0), half(2)
        case Format.Q5_1:
            return fields(8, 16, 4) + 16 * fields(4, 4, 1, 1), half(0), half(2)
        case Format.Q4_K | Format.Q5_K:
            # Eight six-bit multiples of each factor. The last four are split over two bytes.
            firsts = fields(4, 8, 8)
            lasts = fields(12, 4, 4) + 16 * (firsts >> 6)
            multiples = F32(np.dstack([each.reshape(-1, 2, 4) for each in (firsts % 64, lasts)]))
            if kind == Format.Q4_K:
                codes = fields(16, 128, 4, 32)
            else:
                codes = fields(48, 128, 4, 32) + 16 * fields(16, 32, 1)
            return codes, half(0) * multiples[:, 0], -half(2) * multiples[:, 1]
        case Format.Q6_K:
            codes = fields(0, 128, 4, 64) + 16 * fields(128, 64, 2, 32) - 32
            return codes, half(208) * F32(signed(192, 16))
        case Format.Q3_K:
            codes = fields(32, 64, 2, 32) + 4 * fields(0, 32, 1) - 4
            return codes, half(108) * F32(fields(96, 8, 4) + 16 * fields(104, 4, 2) - 32)
        case Format.Q2_K:
            steps, minimums = np.hsplit(F32(fields(0, 16, 4)), 2)
            return fields(16, 64, 2, 32), half(80) * steps, -half(82) * minimums
        case Format.IQ4_NL:
            return NON_LINEAR[fields(2, 16, 4)], half(0)
        case Format.IQ4_XS:
            multiples = fields(4, 4, 4, 1) + 16 * fields(2, 2, 2, 1) - 32
            return NON_LINEAR[fields(8, 128, 4, 16)], half(0) * F32(multiples)
        case Format.MXFP4:
            exponents = fields(0, 1, 8)  # the two lowest would make subnormals, and count as zero
            steps = F32(np.where(exponents > 1, 2.0 ** (exponents - 128), 0))
            return DOUBLED_FP4[fields(1, 16, 4)], steps
    raise NotImplementedError(f"{kind} has no reference")
