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
  float* sums;         // [row][kBlock]
  const float* start;  // [kBlock]: what every row's sums start from, or null to add to `sums`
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
  constexpr int kVectors = 2 * kPairs, kAtOnce = pairs_take_turns(kRows) ? 2 : kVectors;
  Floats sums[kRows * kVectors];
  auto offset = [](int cell, int row_stride) LEADOUT_BODY {
    int v = cell % kVectors;
    return cell / kVectors * row_stride + v / 2 * kLanes + v % 2 * 16;
  };
  auto start_from = [&](const float* from, int row_stride) LEADOUT_BODY {
    for_each_index<kRows * kVectors>([&]<int kCell>() LEADOUT_BODY {
      sums[kCell] = load<Floats>(from + offset(kCell, row_stride));
    });
  };
  panel.start ? start_from(panel.start + j, 0) : start_from(out, kBlock);

  Prefetcher prefetcher = shared;
  const uint8_t* line = panel.weights;
  const float* block = panel.in + row * kBlock;
  // These loops run at least once. If they are written with `for`, GCC spills a large tile's sums.
  int left = panel.inputs;
  do {
    auto ahead = prefetcher.lines(kBlock * kLine, pace);
    prefetcher.position += pace * (kBlock * kLine / 64);
    const float *in = block, *end = block + least(left, kBlock);
    auto add_input = [&]() LEADOUT_BODY {
      for (int i = 0; i < kLine; i += 64) ahead.fetch();
      for_each_index<kVectors / kAtOnce>([&]<int kTurn>() LEADOUT_BODY {
        Floats weights[kAtOnce];
        for_each_index<kAtOnce / 2>([&]<int kPair>() LEADOUT_BODY {
          load_pair<kFormat>(line, j + (kTurn + kPair) * kLanes, weights[2 * kPair],
                             weights[2 * kPair + 1]);
        });
        for_each_index<kRows * kAtOnce>([&]<int kIndex>() LEADOUT_BODY {
          constexpr int kRow = kIndex / kAtOnce, kVector = kIndex % kAtOnce;
          Floats& sum = sums[kRow * kVectors + kTurn * kAtOnce + kVector];
          sum = accumulate(sum, weights[kVector], splat(in[kRow * kBlock]));
        });
        if (kAtOnce < kVectors) asm volatile("" ::: "memory");  // so that the inputs are not kept
      });
      line += kLine;
      return ++in < end;
    };
    while (add_input() && add_input()) continue;  // two at a time is up to 7% faster on AVX2
    block += panel.in_block_stride;
  } while ((left -= kBlock) > 0);
  shared = prefetcher;
  for_each_index<kRows * kVectors>(
      [&]<int kCell>() LEADOUT_BODY { store(out + offset(kCell, kBlock), sums[kCell]); });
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
