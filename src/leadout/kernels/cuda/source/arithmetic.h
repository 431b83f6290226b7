// The CPU's functions (csrc/isa/math.h and rows.h), operation for operation.
#pragma once

#include <hardware.h>

#include "shared/activation.h"

namespace leadout {

template <class T>
DEVICE T load(const void* from) {
  return *static_cast<const T*>(from);
}

DEVICE int lane() { return int(threadIdx.x % 32); }
DEVICE int warp() { return int(threadIdx.x / 32); }
DEVICE int warps() { return int(blockDim.x / 32); }
DEVICE uint32_t word_of(uint4 v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

DEVICE float larger(float a, float b) { return a > b ? a : b; }
DEVICE float smaller(float a, float b) { return a < b ? a : b; }
DEVICE float magnitude(float x) { return as_float(as_bits(x) & 0x7fffffffu); }
DEVICE float nearest(float x) { return (x + 0x1.8p23f) - 0x1.8p23f; }
DEVICE float infinity() { return as_float(0x7f800000u); }

// An integer that orders as the float does, with both zeros alike and NaN highest.
DEVICE int ordered(float x) {
  int bits = int(as_bits(x + 0.0f));
  return x != x ? 0x7fffffff : bits < 0 ? bits ^ 0x7fffffff : bits;
}
DEVICE float from_ordered(int key) { return as_float(uint32_t(key < 0 ? key ^ 0x7fffffff : key)); }
constexpr int kLowest = -0x7fffffff - 1;

DEVICE float exponential(float x) {
  float clamped = smaller(larger(x, -61), 88), twos = nearest(clamped * 1.44269504f);
  float rest = fmaf(twos, -1.42860677e-6f, fmaf(twos, -0.693145752f, clamped));
  float series = fmaf(fmaf(fmaf(1.0f / 5040, rest, 1.0f / 720), rest, 1.0f / 120), rest, 1.0f / 24);
  series = fmaf(fmaf(fmaf(fmaf(series, rest, 1.0f / 6), rest, 0.5f), rest, 1), rest, 1);
  return x < -60 ? 0 : series * as_float(uint32_t(int(twos) + 127) << 23);
}

DEVICE float error_function(float x) {
  float t = 1 / fmaf(magnitude(x), 0.3275911f, 1);
  float series = fmaf(fmaf(1.061405429f, t, -1.453152027f), t, 1.421413741f);
  series = fmaf(fmaf(series, t, -0.284496736f), t, 0.254829592f);
  float result = 1 - series * t * exponential(-x * x);
  return x < 0 ? -result : result;
}

DEVICE float activated(Activation kind, float x) {
  if (kind == Activation::Relu) return x < 0 ? 0 : x;
  if (kind == Activation::Gelu) return 0.5f * x * (1 + error_function(x * 0.707106781f));
  // The others share one exponential and one division, which keeps every kernel's ending short.
  bool is_tanh = kind == Activation::Tanh;
  float power = kind == Activation::GeluTanh ? -1.59576912f * fmaf(0.044715f * x * x, x, x)
                : is_tanh                    ? -2 * x
                                             : -x;
  float quotient = (is_tanh ? 2 : kind == Activation::Sigmoid ? 1 : x) / (1 + exponential(power));
  return is_tanh ? quotient - 1 : quotient;
}

// It saturates, which the hardware's conversion does not.
DEVICE uint16_t to_half(float x) {
  float size = smaller(magnitude(x), 65504);
  uint32_t bits = as_bits(size), normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  uint32_t half = size < 0x1p-14f ? as_bits(size + 0.5f) - 0x3f000000u : normal;
  return uint16_t(half | (as_bits(x) >> 16 & 0x8000));
}

// The CPU's 32 logical lanes are a warp, and its halving sum is this butterfly. Rotating the lanes
// leaves the pairs that it adds as they are.
DEVICE float lane_total(float value) {
#pragma unroll
  for (int half = 16; half > 0; half /= 2) value += from_lane_xor(value, half);
  return value;
}

}  // namespace leadout
