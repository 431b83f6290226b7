// Functions built from IEEE operations alone, so that no platform's libm decides a bit.
#pragma once

#include "simd.h"

namespace leadout {
namespace {

constexpr float kInfinity = __builtin_huge_valf();

// To the nearest integer, ties to even, for magnitudes below 2^22.
LEADOUT_INLINE Floats nearest(Floats x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

// Zero below e^-60. Such terms change no sum, and their products would be slow subnormals.
LEADOUT_INLINE Floats exp(Floats x) {
  Floats clamped = smaller(larger(x, splat(-61)), splat(88));
  Floats twos = nearest(clamped * 1.44269504f);
  Floats rest = fma(twos, splat(-0.693145752f), clamped);  // ln 2 in two parts
  rest = fma(twos, splat(-1.42860677e-6f), rest);
  Floats series = splat(1.0f / 5040);
  constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
#pragma GCC unroll 7
  for (float term : kTerms) series = fma(series, rest, splat(term));
  Floats result = series * Floats((to_ints(twos) + 127) << 23);
  return x < -60 ? Floats{} : result;
}

// Abramowitz and Stegun 7.1.26, good to 1.5e-7.
LEADOUT_INLINE Floats erf(Floats x) {
  Floats t = 1 / fma(magnitude(x), splat(0.3275911f), splat(1));
  Floats series = splat(1.061405429f);
  constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  for (float term : kTerms) series = fma(series, t, splat(term));
  Floats result = 1 - series * t * exp(-x * x);
  return x < 0 ? -result : result;
}

// Rounds to nearest even. The result is always finite, even for NaN: attention multiplies the
// values that a row must not see by zero.
LEADOUT_INLINE Halves to_halves(Floats x) {
  Floats size = smaller(magnitude(x), splat(65504));
  Words bits = Words(size);
  Words normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  Words subnormal = Words(size + 0.5f) - 0x3f000000u;
  Words half = size < 0x1p-14f ? subnormal : normal;
  return __builtin_convertvector(half | (Words(x) >> 16 & 0x8000), Halves);
}

// A sum along a row, in kBlock logical lanes whatever the vector width.
struct LaneSum {
  Floats lanes[kPanelVectors] = {};

  LEADOUT_INLINE float total() const {
    float parts[kBlock];
    __builtin_memcpy(parts, lanes, sizeof parts);
#pragma GCC unroll 5
    for (int half = kBlock / 2; half > 0; half /= 2)
      for (int i = 0; i < half; ++i) parts[i] += parts[i + half];
    return parts[0];
  }
};

LEADOUT_INLINE float largest_lane(Floats values) {
  float peak = values[0];
  for (int i = 1; i < kLanes; ++i) peak = values[i] > peak ? values[i] : peak;
  return peak;
}

float maximum(const float* values, int count) {
  Floats peaks = splat(-kInfinity);
  Ints unordered{};
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    Floats x = load<Floats>(values + i);
    peaks = larger(x, peaks);
    unordered |= x != x;
  }
  float peak = largest_lane(peaks);
  for (; i < count; ++i) {
    peak = values[i] > peak ? values[i] : peak;
    unordered[0] |= values[i] != values[i];
  }
  for (int lane = 0; lane < kLanes; ++lane)
    if (unordered[lane]) return __builtin_nanf("");
  return peak + 0.0f;  // one zero, whichever sign came first
}

float exponentiate(const float* values, float peak, float temperature, float* out, int count) {
  LaneSum sum;
  auto block = [&](const float* from, float* to) {
    for (int v = 0; v < kPanelVectors; ++v) {
      Floats gap = load<Floats>(from + v * kLanes) - peak;
      Floats weight = exp(temperature == 1 ? gap : gap / temperature);
      store(to + v * kLanes, weight);
      sum.lanes[v] += weight;
    }
  };
  int whole = count / kBlock * kBlock;
  for (int i = 0; i < whole; i += kBlock) block(values + i, out + i);
  if (whole < count) {
    float tail[kBlock];
    for (int i = 0; i < kBlock; ++i) tail[i] = whole + i < count ? values[whole + i] : -kInfinity;
    block(tail, tail);
    std::memcpy(out + whole, tail, (count - whole) * sizeof(float));
  }
  return sum.total();
}

}  // namespace
}  // namespace leadout
