// Transforms and quantizes a head for the 8-bit cache, as csrc/isa/attention_q8.h does. A warp
// holds the head in shared memory.
#pragma once

#include "arithmetic.h"
#include "shared/q8_cache.h"

namespace leadout {

DEVICE float* own_head(Q8Head head) {
  return reinterpret_cast<float*>(shared_memory()) + warp() * head.blocks * kBlock;
}

// Writes the transform of value(0), value(1), ... to `x`. A lane touches only its own column.
template <class Value>
DEVICE void hadamard(Q8Head head, float* x, Value value) {
  int padded = head.blocks * kBlock;
  for (int i = lane(); i < padded; i += kBlock) {
    float own = value(i);
#pragma unroll
    for (int half = 1; half < kBlock; half *= 2) {
      float other = from_lane_xor(own, half);
      own = lane() & half ? other - own : own + other;
    }
    x[i] = own;
  }
  for (int half = kBlock; half < head.hadamard_size(); half *= 2) {
    for (int i = lane(); i < padded; i += kBlock) {
      if (i & half) continue;
      float a = x[i], b = x[i + half];
      x[i] = a + b, x[i + half] = a - b;
    }
  }
}

// Calls write(i, code) for each dimension, the padding included. Returns the codes' scale.
template <class Value, class Write>
DEVICE float quantize_head(int size, float largest_code, Value value, Write write) {
  Q8Head head{blocks_in(size)};
  float *x = own_head(head), peak = 0;
  hadamard(head, x, [&](int i) {
    return i < size ? smaller(larger(value(i), -kLargestInput), kLargestInput) : 0;
  });
  for (int i = lane(); i < head.blocks * kBlock; i += kBlock) peak = larger(magnitude(x[i]), peak);
  peak = as_float(uint32_t(warp_max(int(as_bits(peak)))));
  float inverse = peak > 1e-30f ? largest_code / peak : 0;
  for (int i = lane(); i < head.blocks * kBlock; i += kBlock)
    write(i, int(nearest(x[i] * inverse)));
  return peak / largest_code;
}

}  // namespace leadout
