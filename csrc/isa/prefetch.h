// Prefetches weights, so that reading memory overlaps with the arithmetic.
#pragma once

#include "../shared/layout.h"

namespace leadout {
namespace {

// A prefetcher's `position` is the address to fetch next, and the kernel advances it as it reads.
// `lines(piece, pace)` returns a cursor over the cache lines of the next `piece` bytes, a power of
// two. Each fetch advances `pace` bytes, which is under 64 when several passes share the fetching.

// How far ahead to fetch in order. On Zen 5 one or two rows read fastest at the shorter distance.
// More rows leave the processor less room to run ahead by itself, or take two passes over a run.
LEADOUT_INLINE uintptr_t distance_for(int rows) {
#if defined(LEADOUT_AVX2)
  // Zen 3 needs less again: one row reads a tenth faster at 2 KB than at 8.
  if (rows <= 2 && __builtin_cpu_is("amd")) return (rows + 1) * 1024;
#endif
  return (rows <= 2 ? 8 : 13) * 1024;
}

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

  LEADOUT_INLINE Across(const void* reader, int rows)
      : position(uintptr_t(reader) + (spread ? kPage << spread : distance_for(rows))) {}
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

// A prefetcher starts ahead of the reader, so a call fetches what lies between them at once.
LEADOUT_INLINE void fetch_start(const uint8_t* reader, int rows) {
  uintptr_t distance = distance_for(rows);
#pragma GCC unroll 4
  for (uintptr_t offset = 0; offset < distance; offset += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(reader) + offset));
}

// For integer weights, whose blocks are no power of two in size. It always fetches in order, a line
// or two between the instructions of each group: on Zen 5, whole blocks at once read a tenth
// slower. Where pages are better fetched across, it does that too, a window further on.
struct Stream {
  static constexpr uintptr_t kWindow = 8 * Across::kPage, kSweep = 8 * 64;
  uintptr_t position;
  bool across = false;

  LEADOUT_INLINE explicit Stream(const void* start) : position(uintptr_t(start)) {}
  LEADOUT_INLINE static Stream ahead_of(const void* reader, int rows) {
    Stream stream(reader);
    stream.across = Across(reader, rows).spread;
    stream.position += stream.across ? kSweep : distance_for(rows);
    return stream;
  }

  // One of kShares shares of the next kBytes.
  template <int kBytes, int kShares>
  LEADOUT_INLINE void fetch_share(int share) const {
    constexpr int kLines = (kBytes + 63) / 64;
    int first = share * kLines / kShares, last = (share + 1) * kLines / kShares;
#pragma GCC unroll 8
    for (int line = first; line < last; ++line)
      __builtin_prefetch(reinterpret_cast<const void*>(position + 64 * line));
  }

  template <int kBytes>
  LEADOUT_INLINE void advance() {
    if (kBytes && across) {
      // Eight lines of progress fetch one line in each page of the next window.
#pragma GCC unroll 1
      for (uintptr_t at = position & -kSweep; at + kSweep <= position + kBytes; at += kSweep) {
        uintptr_t line = (at & -kWindow) + kWindow + at % kWindow / 8;
#pragma GCC unroll 8
        for (int page = 0; page < 8; ++page)
          __builtin_prefetch(reinterpret_cast<const void*>(line + page * Across::kPage));
      }
    }
    position += kBytes;
  }

  template <int kBytes>
  LEADOUT_INLINE void fetch() {
    fetch_share<kBytes, 1>(0), advance<kBytes>();
  }
};

}  // namespace
}  // namespace leadout
