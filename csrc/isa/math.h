// Functions built from IEEE operations alone, so that no platform's libm decides a bit.
#pragma once

#include "simd.h"

namespace leadout {
namespace {

constexpr float kInfinity = __builtin_huge_valf();

// Adding this to a magnitude below 2^22 rounds it to an integer, which lies in the sum's low bits.
constexpr float kRounder = 0x1.8p23f;

// To the nearest integer, ties to even.
LEADOUT_INLINE Floats nearest(Floats x) { return (x + kRounder) - kRounder; }

// In place, for values up to 88 or NaN. The result is zero below e^-60: such terms change no sum,
// and their products would be slow subnormals. The vectors advance together, because each step
// waits for the one before.
template <int kCount>
LEADOUT_INLINE void exp_each(Floats (&x)[kCount]) {
  constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  Floats rest[kCount], rounded[kCount], series[kCount];
  LEADOUT_UNROLL
  for (int i = 0; i < kCount; ++i) {
    Floats clamped = larger(x[i], splat(-61));
    rounded[i] = clamped * 1.44269504f + kRounder;
    Floats twos = rounded[i] - kRounder;
    rest[i] = fma(twos, splat(-0.693145752f), clamped);  // ln 2 in two parts
    rest[i] = fma(twos, splat(-1.42860677e-6f), rest[i]);
    series[i] = splat(1.0f / 5040);
  }
  LEADOUT_UNROLL
  for (float term : kTerms) {
    LEADOUT_UNROLL
    for (int i = 0; i < kCount; ++i) series[i] = fma(series[i], rest[i], splat(term));
  }
  // The result is a normal number, so adding to its exponent multiplies it exactly.
  LEADOUT_UNROLL
  for (int i = 0; i < kCount; ++i)
    x[i] = x[i] < -60 ? Floats{} : Floats(Words(series[i]) + (Words(rounded[i]) << 23));
}

LEADOUT_INLINE Floats exp(Floats x) {
  Floats one[] = {smaller(splat(88), x)};
  exp_each(one);
  return one[0];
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

  LEADOUT_INLINE float total() const { return total(lanes); }

  LEADOUT_INLINE static float total(const void* lanes) {
    float parts[kBlock];
    __builtin_memcpy(parts, lanes, sizeof parts);
    LEADOUT_UNROLL
    for (int half = kBlock / 2; half > 0; half /= 2) {
      LEADOUT_UNROLL
      for (int i = 0; i < half; ++i) parts[i] += parts[i + half];
    }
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
