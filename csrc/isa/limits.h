// Probes of what the machine can read and multiply, for the benchmarks.
#pragma once

#include "dot_products.h"
#include "prefetch.h"

namespace leadout {
namespace {

// No streams means the way that the matrix products read.
uint32_t read_memory(const uint8_t* data, size_t bytes, int streams, int ahead) {
  Words seen{};
  if (streams == 0) {
    constexpr int kSweep = Stream::kSweep;
    Stream stream = Stream::ahead_of(data, 1);
    for (size_t offset = 0; offset + kSweep <= bytes; offset += kSweep) {
      stream.fetch<kSweep>();
      for (int line = 0; line < kSweep; line += 64) seen ^= load<Words>(data + offset + line);
    }
    return seen[0];
  }
  size_t length = bytes / streams / 64 * 64;
  for (size_t offset = 0; offset < length; offset += 64) {
    for (int stream = 0; stream < streams; ++stream) {
      const uint8_t* line = data + stream * length + offset;
      if (ahead) __builtin_prefetch(line + ahead);
      seen ^= load<Words>(line);
    }
  }
  return seen[0];
}

// Hides a value from the compiler, so that it can neither drop nor merge the products.
template <class Vector>
LEADOUT_INLINE Vector hidden(Vector value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value));
#else
  asm volatile("" : "+m"(value));
#endif
  return value;
}

// Runs the instructions that multiply and add bytes, or floats, in enough chains to hide their
// latency. Returns the number of multiply-adds.
size_t multiply_in_registers(bool integer) {
  constexpr int kChains = 12, kRounds = 100000;
  const QuantizedBlock row{{1, 2, 3, 4, 5, 6, 7, 8}, 0, 0, {}, {}, {}};
  Dot<Format::Q4_K> dots[kChains] = {};
  Floats sums[kChains] = {}, factor{};
  Words codes{};
  for (int round = 0; integer && round < kRounds; ++round) {
    LEADOUT_UNROLL
    for (int i = 0; i < kChains; ++i) dots[i].add(1, codes = hidden(codes), row);
  }
  for (int round = 0; !integer && round < kRounds; ++round) {
    factor = hidden(factor);
    LEADOUT_UNROLL
    for (int i = 0; i < kChains; ++i) sums[i] = hidden(fma(factor, factor, sums[i]));
  }
  LEADOUT_UNROLL
  for (int i = 0; i < kChains; ++i) hidden(dots[i].sum);
  return size_t{kRounds} * kChains * kLanes * (integer ? 4 : 1);
}

}  // namespace
}  // namespace leadout
