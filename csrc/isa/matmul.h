// Matrix products, cut into pieces that stay in cache.
#pragma once

#include "../kernel_set.h"
#include "avx2_panel.h"
#include "float_panel.h"
#include "integer_panel.h"

namespace leadout {
namespace {

template <int kIndex = 0, class Visitor>
LEADOUT_INLINE void with_format(Format format, Visitor visit) {
  if (format == Format(kIndex)) return visit.template operator()<Format(kIndex)>();
  if constexpr (Format(kIndex) != Format::Q4_K) with_format<kIndex + 1>(format, visit);
}

template <Format kFormat>
void multiply_as(const Weights& weights, Rows in, const QuantizedBlock* quantized, Rows out,
                 int first, int last) {
  constexpr Layout kLayout = layout_of(kFormat);
  int blocks = blocks_in(weights.inputs);
  auto run_at = [&](int panel, int block) {
    return weights.data + panel * weights.panel_bytes + block / kRun * kLayout.run_bytes();
  };
  auto multiply_run = [&]<class Prefetcher>(int panel, int block, Prefetcher& prefetcher) {
    int count = least(kRun, blocks - block);
    if constexpr (has_avx2_tiles(kFormat) && __is_same(Prefetcher, Along)) {
      multiply_avx2_panel<kFormat>(run_at(panel, block), count,
                                   quantized + size_t(block) * in.count, in.count,
                                   out.block(panel, 0), prefetcher);
    } else if constexpr (kLayout.integer()) {
      multiply_integer_panel<kFormat>(run_at(panel, block), count,
                                      quantized + size_t(block) * in.count, in.count,
                                      out.block(panel, 0), prefetcher);
    } else {
      multiply_float_panel<kFormat>({run_at(panel, block), count * kBlock, in.block(block, 0),
                                     size_t(in.count) * kBlock, out.block(panel, 0)},
                                    in.count, prefetcher);
    }
  };
  auto straight_through = [&](auto prefetcher) {
    for (int panel = first; panel < last; ++panel)
      for (int block = 0; block < blocks; block += kRun) multiply_run(panel, block, prefetcher);
  };
  constexpr int kMemoryBoundRows = has_avx2_tiles(kFormat) ? 1 : kLayout.integer() ? 24 : kTileRows;
  if (in.count <= kMemoryBoundRows) return straight_through(Across(run_at(first, 0)));
  if (in.count <= kManyRows) return straight_through(Along(run_at(first, kRun)));
  // Each run of activations serves all the panels while it is in cache.
  for (int block = 0; block < blocks; block += kRun) {
    for (int panel = first; panel < last; ++panel) {
      Along prefetcher(panel + 1 < last        ? run_at(panel + 1, block)
                       : block + kRun < blocks ? run_at(first, block + kRun)
                                               : run_at(last, 0));
      multiply_run(panel, block, prefetcher);
    }
  }
}

void multiply(const Weights& weights, const float* bias, Rows in, const QuantizedBlock* quantized,
              Rows out, int first, int last) {
  for (int panel = first; panel < last; ++panel)
    for (int row = 0; row < out.count; ++row)
      for (int j = 0; j < kBlock; j += kLanes)
        store(out.block(panel, row) + j, bias ? load<Floats>(bias + panel * kBlock + j) : Floats{});
  with_format(weights.format, [&]<Format kFormat>() {
    multiply_as<kFormat>(weights, in, quantized, out, first, last);
  });
}

// One output's weights, so that an output layer can serve as the embedding table too.
void read_row(const Weights& weights, int output, Rows out, int row) {
  const uint8_t* panel = weights.data + output / kBlock * weights.panel_bytes;
  int column = output % kBlock, lane = column % kLanes;
  with_format(weights.format, [&]<Format kFormat>() {
    constexpr Layout kLayout = layout_of(kFormat);
    for (int index = 0; index < blocks_in(weights.inputs); ++index) {
      const uint8_t* block = panel + kLayout.block_offset(index);
      float* to = out.block(index, row);
      if constexpr (kLayout.integer()) {
        IntegerBlock<kFormat> unpacked;
        unpacked.unpack(panel + index / kRun * kLayout.run_bytes(), block, column - lane);
        for (int i = 0; i < kBlock; ++i) to[i] = unpacked.weight(i, lane);
      } else {
        for (int i = 0; i < kBlock; ++i) {
          Floats low, high;
          load_pair<kFormat>(block + i * kLayout.bits * 4, column % 16 - lane, low, high);
          to[i] = (column < 16 ? low : high)[lane];
        }
      }
    }
  });
}

}  // namespace
}  // namespace leadout
