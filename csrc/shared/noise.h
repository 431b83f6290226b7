// The random bits of sampling, as a function of a key and a counter.
#pragma once

#include "layout.h"

namespace leadout {

// The finalizer of SplitMix64 (Steele, Lea and Flood 2014).
LEADOUT_INLINE uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// It scrambles twice, so that no two keys give shifted copies of one stream.
LEADOUT_INLINE uint64_t mix(uint64_t key, uint64_t counter) {
  return scramble(key ^ scramble((counter + 1) * 0x9e3779b97f4a7c15));
}

}  // namespace leadout
