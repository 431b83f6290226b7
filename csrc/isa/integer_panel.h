// Rows times one panel of integer weights. A block's sum is exact, and blocks are added in order.
//
// The rows are cut into strips that fit the registers. The first strip unpacks the weights as it
// multiplies them. If more strips follow, it leaves the unpacked run on the stack for them.
#pragma once

#include "dot_products.h"
#include "prefetch.h"

namespace leadout {
namespace {

// A strip's tile is kStripRows by kStripVectors. Up to kLoneRows rows make a single strip, which
// is faster than two even though some of its sums no longer fit the registers.
#if defined(LEADOUT_AVX512)
constexpr int kStripRows = 6, kStripVectors = 2, kLoneRows = 9;
#elif defined(LEADOUT_AVXVNNI)
constexpr int kStripRows = 6, kStripVectors = 2, kLoneRows = 6;
#elif defined(LEADOUT_AVX2)
constexpr int kStripRows = 4, kStripVectors = 2, kLoneRows = 6;
#elif defined(LEADOUT_NEON)
constexpr int kStripRows = 4, kStripVectors = 4, kLoneRows = 5;
#else
constexpr int kStripRows = 2, kStripVectors = 1, kLoneRows = 2;
#endif

// Signed codes take two more registers, for their magnitudes.
constexpr int lone_rows(Format format) {
  return kLanes == 8 && has_signed_codes(layout_of(format)) ? kStripRows : kLoneRows;
}

// A tile's running sums. Those that the registers cannot hold beside its dot products stay in
// memory.
template <int kRows, int kVectors>
struct TileSums {
  static constexpr int kCells = kRows * kVectors;
  static constexpr int kHeld = kRegisters == 32 ? least(kCells, kSums - kCells) : 0;
  float* home;  // [row][kBlock]
  Floats held[kCells];

  // Every row starts from `start`, or from what `sums` holds if that is null.
  LEADOUT_INLINE TileSums(float* sums, const float* start) : home(sums) {
    const float* from = start ? start : home;
    int row_stride = start ? 0 : kBlock;
    LEADOUT_UNROLL
    for (int cell = 0; cell < kHeld; ++cell) {
      held[cell] = load<Floats>(from + cell / kVectors * row_stride + cell % kVectors * kLanes);
    }
    if (!start) return;
    LEADOUT_UNROLL
    for (int cell = kHeld; cell < kCells; ++cell) {
      store(at(cell), load<Floats>(start + cell % kVectors * kLanes));
    }
  }
  LEADOUT_INLINE void finish() {
    LEADOUT_UNROLL
    for (int cell = 0; cell < kHeld; ++cell) {
      store(at(cell), held[cell]);
    }
  }
  LEADOUT_INLINE float* at(int cell) const {
    return home + cell / kVectors * kBlock + cell % kVectors * kLanes;
  }
  // Adds a * b, and then c * d if kTwice.
  template <bool kTwice>
  LEADOUT_INLINE void add(int cell, Floats a, Floats b, Floats c, Floats d) {
    if (cell < kHeld) {
      held[cell] = accumulate(held[cell], a, b);
      if (kTwice) held[cell] = accumulate(held[cell], c, d);
    } else {
      Floats sum = fma(a, b, load<Floats>(at(cell)));
      store(at(cell), kTwice ? fma(c, d, sum) : sum);
    }
  }
};

// Adds one block to a tile's sums, and prefetches kFetch bytes on the way.
template <Format kFormat, int kFetch, int kRows, int kVectors, class Block>
LEADOUT_INLINE void add_block(const Block& block, const QuantizedBlock* in,
                              TileSums<kRows, kVectors>& sums, const Stream& stream) {
  constexpr Layout kLayout = layout_of(kFormat);
  auto fetch = [&](int group) LEADOUT_BODY { stream.fetch_share<kFetch, kGroups>(group); };
  LEADOUT_UNROLL
  for (int part = 0; part < kLayout.parts; ++part) {
    Dot<kFormat> dots[kRows][kVectors];
    dot_products(block, in, part, dots, fetch);
    Scale scales[kVectors];
    LEADOUT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      scales[v] = block.scale(v, part);
    }
    LEADOUT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float scale = in[r].scale, total = kLayout.parts == 2 ? in[r].half_totals[part] : in[r].total;
      LEADOUT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums.template add<kLayout.has_minimum>(r * kVectors + v, to_floats(dots[r][v].sum),
                                               scales[v].step * scale, scales[v].minimum,
                                               splat(total));
      }
    }
  }
}

struct IntegerRun {
  const uint8_t* weights;
  int blocks;
  const QuantizedBlock* in;  // [block][stride]
  int stride;
  float* sums;         // [row][kBlock]
  const float* start;  // [kBlock]: what every row's sums start from, or null to add to `sums`
};

// Rows from `row` over a whole run. `block_at(index, vector)` supplies the weights. The strip
// prefetches one part in kShares of a run's size, or nothing if that is 0.
template <Format kFormat, int kRows, int kVectors, int kShares, class BlockAt>
LEADOUT_INLINE void strip(const IntegerRun& run, int row, Stream& stream, const BlockAt& block_at) {
  constexpr int kFetch =
      kShares ? layout_of(kFormat).block_bytes() * kVectors / kPanelVectors / kShares : 0;
#pragma GCC unroll 1
  for (int v = 0; v < kPanelVectors; v += kVectors) {
    TileSums<kRows, kVectors> sums(run.sums + row * kBlock + v * kLanes,
                                   run.start ? run.start + v * kLanes : nullptr);
    const QuantizedBlock* in = run.in + row;
#pragma GCC unroll 1
    for (int index = 0; index < run.blocks; ++index, in += run.stride) {
      add_block<kFormat, kFetch>(block_at(index, v), in, sums, stream);
      stream.advance<kFetch>();
    }
    sums.finish();
  }
}

// A whole panel, for rows that make a single strip.
template <Format kFormat, int kRows>
[[gnu::noinline]] void multiply_lone_strip(const uint8_t* weights, int blocks,
                                           const QuantizedBlock* in, float* sums) {
  constexpr Layout kLayout = layout_of(kFormat);
  constexpr int kVectors = kRows <= 2 && kLanes == 8 ? 4 : kStripVectors;
  Stream stream = Stream::ahead_of(weights, kRows);
  for (; blocks > 0; blocks -= kRun, weights += kLayout.run_bytes(), in += kRun * kRows) {
    RunFactors<kFormat> factors(weights);
    stream.fetch<kLayout.header_bytes()>();
    strip<kFormat, kRows, kVectors, 1>(
        {weights, least(blocks, kRun), in, kRows, sums, nullptr}, 0, stream,
        [&](int index, int v) LEADOUT_BODY { return PackedBlock(factors, weights, index, v); });
  }
}

// One run, for rows that make several strips. The first and the last share the prefetching.
template <Format kFormat>
[[gnu::noinline]] void multiply_strips(IntegerRun run, int rows, Stream& shared) {
  UnpackedBlock<kFormat, kStripVectors> kept[kPanelVectors / kStripVectors][kRun];
  RunFactors<kFormat> factors(run.weights);
  auto unpacking = [&](int index, int v) LEADOUT_BODY {
    return UnpackingBlock<kFormat, kStripVectors>{{factors, run.weights, index, v},
                                                  kept[v / kStripVectors][index]};
  };
  auto unpacked = [&](int index, int v) LEADOUT_BODY {
    return UnpackedView<kFormat, kStripVectors>{kept[v / kStripVectors][index]};
  };
  Stream stream = shared;
  stream.fetch<layout_of(kFormat).header_bytes()>();
  strip<kFormat, kStripRows, kStripVectors, 2>(run, 0, stream, unpacking);
  int strips = (rows + kStripRows - 1) / kStripRows, row = kStripRows;
  for (; --strips > 2; row += kStripRows)
    strip<kFormat, kStripRows, kStripVectors, 0>(run, row, stream, unpacked);
  // The last two strips share their rows evenly, so that neither is nearly empty. They fetch the
  // same lines, which costs less than another copy of the code.
  constexpr int kLeast = least(kStripRows / 2, lone_rows(kFormat) + 1 - kStripRows);
  for (Stream start = stream; strips > 0; --strips) {
    int count = (rows - row + strips - 1) / strips;
    stream = start;
    with_count<kStripRows, kLeast>(count, [&]<int kRows>() LEADOUT_BODY {
      strip<kFormat, kRows, kStripVectors, 2>(run, row, stream, unpacked);
    });
    row += count;
  }
  shared = stream;
}

}  // namespace
}  // namespace leadout
