// Keeps memory busy ahead of the arithmetic.
#pragma once

#include "../layout.h"

namespace leadout {
namespace {

// Lines are fetched in sweeps of eight.
constexpr int kSweepLines = 8, kSweep = kSweepLines * 64;

// For work that is bound by memory. A core's own prefetcher follows each 4 KB page by itself, and
// one page at a time leaves a quarter of the bandwidth unused. So a window of pages is fetched
// across, a line of each in turn, one window ahead of the reader.
struct Across {
  static constexpr uintptr_t kPage = 4096, kWindow = kSweepLines * kPage;
  uintptr_t position;

  LEADOUT_INLINE explicit Across(const void* reader) : position(uintptr_t(reader) + kWindow) {}

  // Moves on by `bytes`, and returns the sweep that it was in.
  LEADOUT_INLINE uintptr_t step(int bytes) {
    uintptr_t at = position;
    position += bytes;
    return at / kWindow * kWindow + at % kWindow / kSweep * 64;
  }
  LEADOUT_INLINE static void fetch(uintptr_t sweep, int line) {
    __builtin_prefetch(reinterpret_cast<const void*>(sweep + line * kPage));
  }
};

// For work that is bound by arithmetic, and needs the first-level cache for itself.
struct Along {
  uintptr_t position;

  LEADOUT_INLINE explicit Along(const void* start) : position(uintptr_t(start)) {}

  LEADOUT_INLINE uintptr_t step(int bytes) { return (position += bytes) - bytes; }
  LEADOUT_INLINE static void fetch(uintptr_t sweep, int line) {
    __builtin_prefetch(reinterpret_cast<const void*>(sweep + line * 64), 0, 2);
  }
};

// Moves on by `bytes`, fetching a sweep for each that it leaves.
template <class Prefetcher>
LEADOUT_INLINE void fetch_next(Prefetcher& prefetcher, int bytes) {
  for (int left = int(prefetcher.position % kSweep) + bytes; left >= kSweep; left -= kSweep) {
    uintptr_t sweep = prefetcher.step(kSweep);
#pragma GCC unroll 8
    for (int line = 0; line < kSweepLines; ++line) Prefetcher::fetch(sweep, line);
    bytes -= kSweep;
  }
  prefetcher.position += bytes;
}

}  // namespace
}  // namespace leadout
