// Floats to integers, in blocks of kBlock along a row.
#pragma once

#include "math.h"

namespace leadout {
namespace {

void quantize_rows(Rows in, QuantizedBlock* out, int first_block, int last_block) {
  for (size_t i = size_t(first_block) * in.count; i < size_t(last_block) * in.count; ++i) {
    const float* values = in.data + i * kBlock;
    QuantizedBlock& block = out[i];
    // Magnitudes are compared as integers. That ranks NaN highest, so it reaches the output.
    int32_t peak_bits = 0;
    for (int k = 0; k < kBlock; ++k) {
      int32_t bits = load<int32_t>(values + k) & 0x7fffffff;
      peak_bits = bits > peak_bits ? bits : peak_bits;
    }
    float peak = load<float>(&peak_bits);
    float inverse = peak > 1e-30f ? 127 / peak : 0;
    int32_t codes[kBlock], halves[2] = {};
    for (int k = 0; k < kBlock; k += kLanes) {
      Floats scaled = larger(load<Floats>(values + k) * inverse, splat(-127));
      store(codes + k, to_ints(nearest(smaller(scaled, splat(127)))));
    }
    for (int k = 0; k < kBlock; ++k) block.codes[k] = int8_t(codes[k]);
    for (int half = 0; half < 2; ++half) {
#pragma GCC unroll 1
      for (int k = 0; k < 16; ++k) halves[half] += codes[16 * half + k];
      block.half_zero_terms[half] = -32 * halves[half];
    }
    int32_t sum = halves[0] + halves[1];
    block.scale = peak / 127;
    block.total = block.scale * float(sum);
    for (int z = 0; z < 4; ++z) block.zero_terms[z] = -(z < 3 ? 8 << z : 128) * sum;
  }
}

// The largest weight is kept exact, as the lowest code or the next, whichever leaves the least
// squared error. A free search finds less error still, but by clipping the outliers that a model
// leans on: SmolLM2-1.7B's KL divergence in four bits is then up to a quarter higher.
void quantize_weights(const float* values, int zero, uint8_t* codes, uint16_t* scales) {
  Floats lowest = splat(float(-zero)), highest = splat(float(zero - 1));
  auto code_of = [&](Floats x) { return nearest(smaller(larger(x, lowest), highest)); };
  for (int j = 0; j < kBlock; j += kLanes) {
    Floats x[kBlock], extreme{};
    for (int k = 0; k < kBlock; ++k) {
      x[k] = load<Floats>(values + k * kBlock + j);
      extreme = magnitude(x[k]) > magnitude(extreme) ? x[k] : extreme;
    }
    Floats least_error{}, best_scale{};
    for (int steps = zero; steps >= zero - 1; --steps) {
      // The error is judged at the scale as it will be stored.
      Halves rounded = to_halves(extreme / float(-steps));
      Floats scale = load_halves(&rounded), error{};
      Floats inverse = scale == 0 ? Floats{} : 1 / scale;
      for (int k = 0; k < kBlock; ++k) {
        Floats miss = fma(code_of(x[k] * inverse), -scale, x[k]);
        error = fma(miss, miss, error);
      }
      Ints better = steps == zero ? Ints{} - 1 : error < least_error;
      least_error = better ? error : least_error, best_scale = better ? scale : best_scale;
    }
    store(scales + j, to_halves(best_scale));
    Floats inverse = best_scale == 0 ? Floats{} : 1 / best_scale;
    for (int k = 0; k < kBlock; ++k)
      store(codes + k * kBlock + j,
            __builtin_convertvector(to_ints(code_of(x[k] * inverse)) + zero, Bytes));
  }
}

void widen_halves(const uint16_t* halves, float* out, int count) {
  for (int i = 0; i < count; i += kLanes) store(out + i, load_halves(halves + i));
}

}  // namespace
}  // namespace leadout
