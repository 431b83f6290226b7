// Matrix products, cut into pieces that stay in cache. Compiled once per instruction set, under the
// rule in kernel_set.cpp.
#include "float_panel.h"
#include "integer_panel.h"

namespace leadout {
namespace {

// Past this many rows, the activations outgrow the cache, and a product goes in chunks.
constexpr int kManyRows = 32;
// Prefill takes this many rows and panels at a time, so that the activations for one run and the
// sums fit a second-level cache of 256 KB. The rows are a multiple of every tile's.
constexpr int kChunkRows = 132, kChunkPanels = 8;

// Panels [first, last) of one product.
template <Format kFormat>
struct Panels {
  static constexpr Layout kLayout = layout_of(kFormat);
  const Weights& weights;
  const float* bias;
  Rows in;
  const QuantizedBlock* quantized;
  Rows out;
  int first, last, blocks = blocks_in(weights.inputs);

  const uint8_t* run_at(int panel, int block) const {
    return weights.data + panel * weights.panel_bytes + block / kRun * kLayout.run_bytes();
  }

  // What a panel's sums start from. Tiles load it themselves, which saves a pass over the outputs.
  const float* start_of(int panel) const { return bias ? bias + panel * kBlock : kZeros; }

  template <class Prefetcher>
  void multiply_run(int panel, int block, int row, int rows, Prefetcher& prefetcher) const {
    const float* start = block ? nullptr : start_of(panel);
    int count = least(kRun, blocks - block);
    if constexpr (kLayout.integer()) {
      multiply_strips<kFormat>(
          {run_at(panel, block), count, quantized + size_t(block) * in.count + row, in.count,
           out.block(panel, row), start},
          rows, prefetcher);
    } else {
      multiply_float_panel<kFormat>({run_at(panel, block), count * kBlock, in.block(block, row),
                                     size_t(in.count) * kBlock, out.block(panel, row), start},
                                    rows, prefetcher);
    }
  }

  // For decoding: the weights are read once, in the order in which they lie.
  template <class Prefetcher>
  void straight_through(Prefetcher prefetcher) const {
    for (int panel = first; panel < last; ++panel)
      for (int block = 0; block < blocks; block += kRun)
        multiply_run(panel, block, 0, in.count, prefetcher);
  }

  // For prefill: each run of activations serves panels [from, to) while it is in cache.
  template <class Prefetcher>
  void multiply_chunk(int from, int to, int row, int rows) const {
    for (int block = 0; block < blocks; block += kRun) {
      for (int panel = from; panel < to; ++panel) {
        Prefetcher prefetcher(panel + 1 < to ? run_at(panel + 1, block)
                              : block + kRun < blocks
                                  ? run_at(from, block + kRun)
                                  : run_at(row + rows < in.count ? from : to, 0));
        multiply_run(panel, block, row, rows, prefetcher);
      }
    }
  }

  template <class Prefetcher>
  void in_chunks() const {
    for (int panel = first; panel < last; panel += kChunkPanels) {
      for (int row = 0, rows; row < in.count; row += rows) {
        rows = in.count - row < kChunkRows + kManyRows ? in.count - row : kChunkRows;
        multiply_chunk<Prefetcher>(panel, least(panel + kChunkPanels, last), row, rows);
      }
    }
  }

  void multiply() const {
    const uint8_t* start = run_at(first, 0);
    fetch_start(start, in.count);
    if constexpr (kLayout.integer()) {
      if (in.count > kManyRows) return in_chunks<Stream>();
      if (in.count > lone_rows(kFormat)) return straight_through(Stream::ahead_of(start, in.count));
      with_count<lone_rows(kFormat)>(in.count, [&]<int kRows>() {
        for (int panel = first; panel < last; ++panel) {
          for (int row = 0; row < kRows; ++row)
            std::memcpy(out.block(panel, row), start_of(panel), kBlock * sizeof(float));
          multiply_lone_strip<kFormat, kRows>(run_at(panel, 0), blocks, quantized,
                                              out.block(panel, 0));
        }
      });
    } else {
      if (in.count > kManyRows) return in_chunks<Along>();
      if (in.count > kTileRows) return straight_through(Along(run_at(first, kRun)));
      straight_through(Across(start, in.count));
    }
  }
};

}  // namespace

namespace LEADOUT_ISA {

void multiply(const Weights& weights, const float* bias, Rows in, const QuantizedBlock* quantized,
              Rows out, int first, int last) {
  with_format(weights.format, [&]<Format kFormat>() {
    Panels<kFormat>{weights, bias, in, quantized, out, first, last}.multiply();
  });
}

// One output's weights, so that an output layer can serve as the embedding table too.
void read_row(const Weights& weights, int output, Rows out, int row) {
  const uint8_t* panel = weights.data + output / kBlock * weights.panel_bytes;
  int column = output % kBlock, lane = column % kLanes;
  with_format(weights.format, [&]<Format kFormat>() {
    constexpr Layout kLayout = layout_of(kFormat);
    for (int index = 0; index < blocks_in(weights.inputs); ++index) {
      float* to = out.block(index, row);
      if constexpr (kLayout.integer()) {
        const uint8_t* run = panel + index / kRun * kLayout.run_bytes();
        RunFactors<kFormat> factors(run);
        PackedBlock(factors, run, index % kRun, column / kLanes).read_weights(lane, to);
      } else {
        const uint8_t* block = panel + kLayout.block_offset(index);
        for (int i = 0; i < kBlock; ++i) {
          Floats low, high;
          load_pair<kFormat>(block + i * kLayout.bits * 4, column % 16 - lane, low, high);
          to[i] = (column < 16 ? low : high)[lane];
        }
      }
    }
  });
}

}  // namespace LEADOUT_ISA
}  // namespace leadout
