// Floats to integers, in blocks of kBlock along a row.
#pragma once

#include "math.h"

namespace leadout {
namespace {

using FourInts = int32_t __attribute__((vector_size(16)));
using FourFloats = float __attribute__((vector_size(16)));

// Combines a vector's lanes into four: lane i goes into lane i % 4.
template <class Combine>
LEADOUT_INLINE FourInts fold(Ints values, Combine combine) {
  FourInts parts[kLanes / 4];
  __builtin_memcpy(parts, &values, sizeof parts);
  LEADOUT_UNROLL
  for (int half = kLanes / 8; half > 0; half /= 2)
    for (int i = 0; i < half; ++i) parts[i] = combine(parts[i], parts[i + half]);
  return parts[0];
}

// Magnitudes are compared as integers. That ranks NaN highest, so it reaches the output.
LEADOUT_INLINE float peak_of(const float* values) {
  auto higher = [](auto a, auto b) LEADOUT_BODY { return a > b ? a : b; };
  Ints all = load<Ints>(values) & 0x7fffffff;
  for (int k = kLanes; k < kBlock; k += kLanes)
    all = higher(all, load<Ints>(values + k) & 0x7fffffff);
  FourInts four = fold(all, higher);
  four = higher(four, FourInts{four[2], four[3], four[0], four[1]});
  return FourFloats(higher(four, FourInts{four[1], four[0], four[3], four[2]}))[0];
}

LEADOUT_INLINE void store_codes(int8_t* to, const Ints (&codes)[kPanelVectors]) {
#if defined(LEADOUT_AVX2)
  __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(__m256i(codes[0]), __m256i(codes[1])),
                                     _mm256_packs_epi32(__m256i(codes[2]), __m256i(codes[3])));
  store(to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
#elif defined(LEADOUT_NEON)
  auto narrow = [&](int v) {
    return int8x16_t(vuzp1q_s16(int16x8_t(codes[v]), int16x8_t(codes[v + 1])));
  };
  store(to, vuzp1q_s8(narrow(0), narrow(2))), store(to + 16, vuzp1q_s8(narrow(4), narrow(6)));
#else
  for (int v = 0; v < kPanelVectors; ++v)
    store(to + v * kLanes, __builtin_convertvector(codes[v], SignedBytes));
#endif
}

LEADOUT_INLINE void quantize_block(const float* values, float inverse, float scale,
                                   QuantizedBlock& block) {
  Ints codes[kPanelVectors], halves[2] = {};
  LEADOUT_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    Floats scaled = larger(load<Floats>(values + v * kLanes) * inverse, splat(-127));
    codes[v] = to_ints(nearest(smaller(scaled, splat(127))));
    halves[v * kLanes / 16] += codes[v];
  }
  store_codes(block.codes, codes);
  auto add = [](FourInts a, FourInts b) LEADOUT_BODY { return a + b; };
  FourInts a = fold(halves[0], add), b = fold(halves[1], add);
  // For each half, the sums of the first two and of the last two codes of its groups.
  FourInts pairs = FourInts{a[0], a[2], b[0], b[2]} + FourInts{a[1], a[3], b[1], b[3]};
  int32_t first = pairs[0] + pairs[1], second = pairs[2] + pairs[3], sum = first + second;
  store(&block.scale,
        scale * __builtin_convertvector((FourInts{1, sum, first, second}), FourFloats));
  block.zero_terms[0] = -8 * sum, block.zero_terms[1] = -128 * sum;
#if defined(LEADOUT_MADDUBS)
  using FourShorts = uint16_t __attribute__((vector_size(8)));
  store(block.half_zero_terms, __builtin_convertvector(-32 * pairs, FourShorts));
#else
  block.half_zero_terms[0] = -32 * first, block.half_zero_terms[1] = -32 * second;
#endif
}

void quantize_rows(Rows in, QuantizedBlock* out, int first_block, int last_block) {
  size_t end = size_t(last_block) * in.count;
  // A vector of blocks shares its two divisions.
  for (size_t first = size_t(first_block) * in.count; first < end; first += kLanes) {
    int count = end - first < kLanes ? int(end - first) : kLanes;
    const float* values = in.data + first * kBlock;
    float found[kLanes] = {};
    for (int i = 0; i < count; ++i) found[i] = peak_of(values + i * kBlock);
    Floats peaks = load<Floats>(found);
    Floats inverses = peaks > 1e-30f ? 127 / peaks : Floats{}, scales = peaks / 127;
    for (int i = 0; i < count; ++i)
      quantize_block(values + i * kBlock, inverses[i], scales[i], out[first + i]);
  }
}

// The largest weight is kept exact, as whichever of the lowest `tries` codes leaves the least
// squared error. A free search finds less error still, but by clipping the outliers that a model
// leans on: SmolLM2-1.7B's KL divergence in four bits is then up to a quarter higher.
void quantize_weights(const float* values, int zero, int tries, uint8_t* codes, uint16_t* scales) {
  Floats lowest = splat(float(-zero)), highest = splat(float(zero - 1));
  auto code_of = [&](Floats x) { return nearest(smaller(larger(x, lowest), highest)); };
  for (int j = 0; j < kBlock; j += kLanes) {
    Floats x[kBlock], extreme{};
    for (int k = 0; k < kBlock; ++k) {
      x[k] = load<Floats>(values + k * kBlock + j);
      extreme = magnitude(x[k]) > magnitude(extreme) ? x[k] : extreme;
    }
    Floats least_error{}, best_scale{};
    for (int steps = zero; steps > zero - tries; --steps) {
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
