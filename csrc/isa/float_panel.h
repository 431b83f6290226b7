// Rows times one panel of float weights. Each output is one chain of fused multiply-adds in input
// order, so how rows and outputs are cut into tiles cannot change a bit.
#pragma once

#include "prefetch.h"
#include "simd.h"

namespace leadout {
namespace {

struct FloatPanel {
  const uint8_t* weights;
  int inputs;
  const float* in;  // [block][row][kBlock]
  size_t in_block_stride;
  float* sums;  // [row][kBlock], added to
};

// Outputs j and j + 16 of one input, a vector of each.
template <Format kFormat>
LEADOUT_INLINE void load_pair(const uint8_t* line, int j, Floats& low, Floats& high) {
  if constexpr (kFormat == Format::F32) {
    low = load<Floats>(line + 4 * j), high = load<Floats>(line + 4 * j + 64);
  } else if constexpr (kFormat == Format::F16) {
    low = load_halves(line + 2 * j), high = load_halves(line + 2 * j + 32);
  } else {
    Words both = load<Words>(line + 4 * j);
    low = Floats(both << 16), high = Floats(both & 0xffff0000u);
  }
}

constexpr int kPanelPairs = kPanelVectors / 2;
constexpr int kTileRows = kSums / 2;

// How many pairs of vectors a tile spans. The registers must hold each row's sums, the weights and
// one input. Three rows on AVX2 fit a whole panel only if they take its pairs one at a time. That
// pays, because six sums cannot hide the latency of a multiply-add.
constexpr bool pairs_take_turns(int rows) { return kLanes == 8 && rows == 3; }

constexpr int pairs_for(int rows) {
  if (pairs_take_turns(rows)) return kPanelPairs;
  int pairs = kPanelPairs;
  while (2 * pairs * (rows + 1) + 1 > kRegisters) pairs /= 2;
  return pairs;
}

template <Format kFormat, int kRows, class Prefetcher>
[[gnu::noinline]] void float_tile(const FloatPanel& panel, int row, int j, Prefetcher& shared,
                                  int pace) {
  constexpr int kPairs = pairs_for(kRows), kLine = layout_of(kFormat).bits * kBlock / 8;
  float* out = panel.sums + row * kBlock + j;
  Floats sums[kRows][2 * kPairs];
  auto offset = [](int r, int v) { return r * kBlock + v / 2 * kLanes + v % 2 * 16; };
#pragma GCC unroll 24
  for (int i = 0; i < kRows * 2 * kPairs; ++i)
    sums[i % kRows][i / kRows] = load<Floats>(out + offset(i % kRows, i / kRows));

  Prefetcher prefetcher = shared;
  const uint8_t* line = panel.weights;
  const float* block = panel.in + row * kBlock;
  for (int left = panel.inputs; left > 0; left -= kBlock, block += panel.in_block_stride) {
    auto ahead = prefetcher.lines(kBlock * kLine, pace);
    prefetcher.position += pace * (kBlock * kLine / 64);
    const float* end = block + least(left, kBlock);
#pragma GCC unroll 2
    for (const float* in = block; in < end; ++in, line += kLine) {
      for (int i = 0; i < kLine; i += 64) ahead.fetch();
      constexpr int kAtOnce = pairs_take_turns(kRows) ? 1 : kPairs;
      LEADOUT_UNROLL
      for (int first = 0; first < kPairs; first += kAtOnce) {
        Floats weights[2 * kAtOnce];
        LEADOUT_UNROLL
        for (int p = 0; p < kAtOnce; ++p)
          load_pair<kFormat>(line, j + (first + p) * kLanes, weights[2 * p], weights[2 * p + 1]);
        LEADOUT_UNROLL
        for (int r = 0; r < kRows; ++r) {
          Floats x = splat(in[r * kBlock]), *own = sums[r] + 2 * first;
          LEADOUT_UNROLL
          for (int v = 0; v < 2 * kAtOnce; ++v) own[v] = fma(weights[v], x, own[v]);
        }
        if (kAtOnce < kPairs) asm volatile("" ::: "memory");  // so that the inputs are not kept
      }
    }
  }
  shared = prefetcher;
#pragma GCC unroll 24
  for (int i = 0; i < kRows * 2 * kPairs; ++i)
    store(out + offset(i % kRows, i / kRows), sums[i % kRows][i / kRows]);
}

template <Format kFormat, class Prefetcher>
void multiply_float_panel(const FloatPanel& panel, int rows, Prefetcher& prefetcher) {
  int tiles = (rows + kTileRows - 1) / kTileRows;
  // Every pass over the weights prefetches its share, so memory stays busy under the arithmetic.
  int passes = tiles * kPanelPairs / pairs_for(rows / tiles);
  int bytes = 64;
  for (int row = 0; tiles > 0; --tiles) {
    int count = (rows - row + tiles - 1) / tiles;
    for (int j = 0; j < 16; j += pairs_for(count) * kLanes) {
      int pace = passes > 0 ? bytes / passes-- : 0;
      bytes -= pace;
      with_count<kTileRows>(
          count, [&]<int kRows>() { float_tile<kFormat, kRows>(panel, row, j, prefetcher, pace); });
    }
    row += count;
  }
}

}  // namespace
}  // namespace leadout
