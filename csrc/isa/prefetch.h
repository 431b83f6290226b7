// Keeps memory busy ahead of the arithmetic.
#pragma once

#include "../layout.h"

namespace leadout {
namespace {

// A prefetcher's `position` moves with the reader. `lines` gives a cursor over what lies there,
// in a piece whose size is a power of two, for a reader that gets `pace` bytes on per line.

// For work that is bound by memory. An Intel core's own prefetcher follows each 4 KB page by
// itself, and one page at a time leaves a quarter of the bandwidth unused. So a window of eight
// pages is fetched across, a line of each in turn, one window ahead of the reader. AMD's cores read
// a tenth faster in order, which is a window of one page.
struct Across {
  static constexpr uintptr_t kPage = 4096;
#if defined(__x86_64__)
  int spread = __builtin_cpu_is("amd") ? 0 : 3;  // log2 of the pages in a window
#else
  int spread = 3;
#endif
  uintptr_t position;

  struct Cursor {
    uintptr_t window, offset, mask, step;
    LEADOUT_INLINE void fetch() {
      __builtin_prefetch(reinterpret_cast<const void*>(window + (offset & mask)));
      offset += step;  // to the next page, and after the window's last to the next line
    }
  };

  LEADOUT_INLINE explicit Across(const void* reader)
      : position(uintptr_t(reader) + (kPage << (spread ? spread : 1))) {}
  LEADOUT_INLINE Cursor lines(uintptr_t piece, int) const {
    uintptr_t size = kPage << spread, within = position & (size - 1);
    return {position - within, within / piece * piece >> spread, size - 64, kPage + (64 >> spread)};
  }
};

// For work that is bound by arithmetic, and needs the first-level cache for itself.
struct Along {
  uintptr_t position;

  struct Cursor {
    uintptr_t address, pace;
    LEADOUT_INLINE void fetch() {
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
      address += pace;
    }
  };

  LEADOUT_INLINE explicit Along(const void* start) : position(uintptr_t(start)) {}
  LEADOUT_INLINE Cursor lines(uintptr_t, int pace) const { return {position, uintptr_t(pace)}; }
};

constexpr int kSweep = 8 * 64;

// Moves on by `bytes`, fetching eight lines for each eight that it leaves.
template <class Prefetcher>
LEADOUT_INLINE void fetch_next(Prefetcher& prefetcher, int bytes) {
  for (int left = int(prefetcher.position % kSweep) + bytes; left >= kSweep; left -= kSweep) {
    auto cursor = prefetcher.lines(kSweep, 64);
#pragma GCC unroll 8
    for (int line = 0; line < 8; ++line) cursor.fetch();
    prefetcher.position += kSweep, bytes -= kSweep;
  }
  prefetcher.position += bytes;
}

}  // namespace
}  // namespace leadout
