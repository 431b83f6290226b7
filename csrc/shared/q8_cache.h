// The constants of the 8-bit cache's arithmetic, which is the same on every device. to_q8, score_q8
// and mix_q8 in tests/kernels/reference.py are the definition.
//
// Keys, values and queries are first mixed by a Hadamard transform, which spreads an outlier over
// all the dimensions (QuaRot, Ashkboos et al. 2024). One scale then serves a whole head. Keys and
// values get one byte, and queries and softmax weights two. Every sum over dimensions or slots is
// of integers, so it is exact and may be taken in any order.
#pragma once

#include "cache_layout.h"

namespace leadout {

// Inputs saturate here, as they do in the f16 cache.
constexpr float kLargestInput = 65504;
// A wide code is 256 * high + low, in two signed bytes. 512 of its products with a one-byte
// code fit in 32 bits.
constexpr float kLargestCode = 127, kLargestWideCode = 127 * 256;

// float(bits of x) * kLogSlope + kLogOffset is at most 0.06 below ln(x). That estimates a query's
// largest weight times value scale from the scores alone, which saves a pass over them.
constexpr float kLogSlope = 0.693147182f / (1 << 23), kLogOffset = -127 * 0.693147182f;
// The estimate gets this code, so the true largest stays within kLargestWideCode.
constexpr float kEstimateCode = 30000;
// The softmax's total counts in units of one over this.
constexpr float kTotalUnits = 1 << 26;

// Before a weight is rounded down, it gains the fraction of its position times the golden ratio.
// Rounding to nearest would lose a long context's many small weights, or double them.
constexpr uint32_t kGoldenRatio = 0x9e3779b9;

}  // namespace leadout
