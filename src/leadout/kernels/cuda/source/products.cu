// Matrix products. A thread owns its outputs for the whole row, so each sum is one chain in the
// CPU's order. For the integer formats, the tensor cores give each block's exact integer sum.
#include "ending.h"
#include "float_weights.h"
#include "integer_weights.h"
#include "pipeline.h"

namespace leadout {

// A thread block's share of a product. See Tile in tiles.py.
template <int panels, int rows, int across, int down, int blocks, int stages>
struct Tile {
  static constexpr int kPanels = panels, kRows = rows, kAcross = across, kBlocks = blocks;
  static constexpr int kStages = stages, kWarps = across * down, kThreads = 32 * kWarps;
  static constexpr int kWarpRows = rows / down;
  static constexpr int kSumStride = kBlock * panels + 8;  // the padding avoids bank conflicts
};

// What one thread block multiplies.
struct Job {
  Factors factors;
  const Ending& ending;
  const uint8_t* in;
  int blocks, first_block;  // of the input, and of the output
  int first_row, rows;
  const int* routes;  // for an expert: its rows are these, and their inputs are shared
  int routes_per_input;

  DEVICE int output_row(int row) const {
    return routes ? routes[first_row + row] : first_row + row;
  }
  DEVICE int input_row(int row) const {
    return routes ? output_row(row) / routes_per_input : first_row + row;
  }
  // With a gate, panels alternate between the two matrices. The last one fills up the last tile.
  DEVICE bool is_up(int panel) const { return factors.up && panel % 2; }
  DEVICE int block_of(int panel) const {
    return min(first_block + (factors.up ? panel / 2 : panel), ending.blocks - 1);
  }
  DEVICE float bias(int panel, int column) const {
    const float* all = is_up(panel) ? factors.up_bias : factors.bias;
    return all ? all[block_of(panel) * kBlock + column] : 0;
  }
};

// A stage holds `kBlocks` blocks of each panel's weights, and then of each row.
template <class T, int kPanelBytes, int kRowBytes, int kRowStride>
struct Stages {
  static constexpr int kRowsOffset = T::kPanels * kPanelBytes;
  static constexpr int kBytes = kRowsOffset + T::kRows * kRowStride;

  // `row_step` is a row's bytes from one step to the next. With `kWhole`, all steps are full.
  template <bool kWhole, class Use>
  static DEVICE void stream(const Job& job, int steps, size_t panel_bytes, size_t row_bytes,
                            int row_step, Use use) {
    constexpr int kPerPanel = T::kThreads / T::kPanels, kPerRow = T::kThreads / T::kRows;
    unsigned thread = threadIdx.x;
    int panel = int(thread / kPerPanel), row = int(thread / kPerRow);
    const uint8_t* weights = (job.is_up(panel) ? job.factors.up : job.factors.weights) +
                             job.block_of(panel) * panel_bytes;
    const uint8_t* in = job.in + job.input_row(min(row, job.rows - 1)) * row_bytes;
    auto part = [&](int bytes, int step) {
      return kWhole ? bytes : bytes / T::kBlocks * min(T::kBlocks, job.blocks - step * T::kBlocks);
    };
    auto fetch_weights = [&](int step, int stage) {
      copy_bytes<kPerPanel, kPanelBytes>(shared_memory() + stage * kBytes + panel * kPanelBytes,
                                         weights + size_t(step) * kPanelBytes, thread,
                                         part(kPanelBytes, step));
    };
    auto fetch_rows = [&](int step, int stage) {
      if (row < job.rows)
        copy_bytes<kPerRow, kRowBytes>(
            shared_memory() + stage * kBytes + kRowsOffset + row * kRowStride,
            in + size_t(step) * row_step, thread, part(kRowBytes, step));
    };
#pragma unroll 1
    for (int step = 0; step < min(T::kStages - 1, steps); ++step) fetch_weights(step, step);
    wait_for_previous_kernel();
    start_pipeline<T::kStages>(steps, fetch_rows);
    bool has_rows = warp() / T::kAcross * T::kWarpRows < job.rows;
    run_pipeline<T::kStages>(
        steps, [&](int step, int stage) { fetch_weights(step, stage), fetch_rows(step, stage); },
        [&](int step, int stage) {
          if (has_rows) use(step, shared_memory() + stage * kBytes);
        });
    sync_block();  // the sums are about to take the stages' place
  }
};

// Leaves the sums in shared memory, as [row][panel][32].
template <Format kFormat, class T>
DEVICE void multiply_integers(const Job& job) {
  using W = IntegerWeights<kFormat>;
  constexpr int kRowBytes =
      W::kHasMinimum && W::kParts == 2 ? kQuantizedRunBytes : kHalfTotalsOffset;
  constexpr int kRowStride = kRowBytes + 16;  // the padding avoids bank conflicts
  using S = Stages<T, W::kRunBytes, kRowBytes, kRowStride>;
  // The tensor cores' columns 2 * t and 2 * t + 1 are rows t and t + 4 of each eight. So a warp
  // with four rows has half the float work.
  constexpr int kHalves = 2 * T::kPanels / T::kAcross, kFours = T::kWarpRows / 4;
  constexpr int kEights = (kFours + 1) / 2, kColumns = kFours > 1 ? 2 : 1;
  // Dot products start from the bits of a float whose last bit is their unit, which spares the
  // slow conversion from integers.
  constexpr int kStart = (127 + 23 - W::kShift) << 23 | 0x400000;
  int g = lane() / 4, t = lane() % 4;
  int first_half = warp() % T::kAcross * kHalves, first_row = warp() / T::kAcross * T::kWarpRows;

  float sums[kHalves][2][kFours];
#pragma unroll
  for (int i = 0; i < 2 * kHalves; ++i) {
    int output = 16 * first_half + 8 * i + g;
    float bias = job.bias(output / kBlock, output % kBlock);
#pragma unroll
    for (int four = 0; four < kFours; ++four) sums[i / 2][i % 2][four] = bias;
  }

  auto multiply_run = [&](int, const uint8_t* stage) {
    const uint8_t* weights = stage + first_half * W::kHalfBytes;
    const uint8_t* rows = stage + S::kRowsOffset + first_row * kRowStride;
    const uint8_t* fragments = rows + (g / 2 + g % kColumns * 4) * kRowStride + 16 * t;
    Scale factors[kHalves][2];
    uint4 code_words[kHalves][W::kBits], scale_words[kHalves][W::kScaleBytes];
#pragma unroll
    for (int h = 0; h < kHalves; ++h) {
      const uint8_t* half = weights + h * W::kHalfBytes;
      factors[h][0] = W::factors(half, g, 0), factors[h][1] = W::factors(half, g, 1);
#pragma unroll
      for (int i = 0; i < W::kBits; ++i)
        code_words[h][i] = load<uint4>(half + W::code_word(lane(), 4 * i));
#pragma unroll
      for (int i = 0; i < W::kScaleBytes; ++i)
        scale_words[h][i] = load<uint4>(half + W::scale_word(g, 4 * i));
    }
#pragma unroll
    for (int pair = 0; pair < kRun / 2; ++pair) {
      uint4 x[kEights];
      float4 scales[kFours], half_totals[kFours];
#pragma unroll
      for (int i = 0; i < kEights; ++i)
        x[i] = load<uint4>(fragments + 8 * i * kRowStride + 64 * pair);
#pragma unroll
      for (int i = 0; i < kFours; ++i) {
        const uint8_t* row = rows + (4 * i + t) * kRowStride + 16 * pair;
        scales[i] = load<float4>(row + kScalesOffset);
        if constexpr (kRowBytes > kHalfTotalsOffset)
          half_totals[i] = load<float4>(row + kHalfTotalsOffset);
      }
#pragma unroll
      for (int each = 0; each < 2 * kHalves; ++each) {
        int b = each / kHalves, h = each % kHalves, block = 2 * pair + b;
        uint32_t codes[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          codes[i] = W::codes(4 * block + i,
                              [&](int at) { return word_of(code_words[h][at / 4], at % 4); });
#pragma unroll
        for (int part = 0; part < W::kParts; ++part) {
          auto word = [&](int at) { return word_of(scale_words[h][at / 4], at % 4); };
          Scale own[2] = {W::template scale<false>(block, part, 0, factors[h][0], word),
                          W::template scale<false>(block, part, 1, factors[h][1], word)};
#pragma unroll
          for (int eight = 0; eight < kEights; ++eight) {
            int dots[4];
            uint32_t low = word_of(x[eight], 2 * b), high = word_of(x[eight], 2 * b + 1);
            if constexpr (W::kParts == 1) {
              multiply_32(dots, codes, low, high, kStart);
            } else {
              multiply_16(dots, codes[2 * part], codes[2 * part + 1], part ? high : low, kStart);
            }
#pragma unroll
            for (int cell = 0; cell < 2 * kColumns; ++cell) {
              int o = cell / kColumns, four = 2 * eight + cell % kColumns;
              float dot = as_float(uint32_t(dots[2 * o + cell % kColumns])) - as_float(kStart);
              float& sum = sums[h][o][four];
              sum = fmaf(dot, own[o].step * (b ? scales[four].z : scales[four].x), sum);
              if constexpr (W::kHasMinimum && W::kParts == 1) {
                sum = fmaf(own[o].minimum, b ? scales[four].w : scales[four].y, sum);
              } else if constexpr (W::kHasMinimum) {
                float4 both = half_totals[four];
                sum = fmaf(own[o].minimum, b ? (part ? both.w : both.z) : (part ? both.y : both.x),
                           sum);
              }
            }
          }
        }
      }
    }
  };
  size_t runs = runs_in(job.blocks);
  S::template stream<true>(job, int(runs), runs * W::kRunBytes, runs * kQuantizedRunBytes,
                           kQuantizedRunBytes, multiply_run);

  float* out = reinterpret_cast<float*>(shared_memory()) + (first_row + t) * T::kSumStride +
               16 * first_half + g;
#pragma unroll
  for (int i = 0; i < 2 * kHalves; ++i) {
#pragma unroll
    for (int four = 0; four < kFours; ++four)
      out[4 * four * T::kSumStride + 8 * i] = sums[i / 2][i % 2][four];
  }
}

template <Format kFormat, class T>
DEVICE void multiply_floats(const Job& job) {
  using W = FloatWeights<kFormat>;
  constexpr int kPanelBytes = T::kBlocks * W::kBlockBytes, kRowBytes = T::kBlocks * kBlock * 4;
  using S = Stages<T, kPanelBytes, kRowBytes, kRowBytes>;
  constexpr int kPanels = T::kPanels / T::kAcross, kRows = T::kWarpRows;
  // A thread with few sums needs the next block's loads to hide its chains' latency.
  [[maybe_unused]] constexpr int kUnrolled = kPanels * kRows <= 2 ? 4 : 1;
  int first_panel = warp() % T::kAcross * kPanels, first_row = warp() / T::kAcross * kRows;

  float sums[kPanels][kRows];
#pragma unroll
  for (int p = 0; p < kPanels; ++p) {
    float bias = job.bias(first_panel + p, W::column());
#pragma unroll
    for (int r = 0; r < kRows; ++r) sums[p][r] = bias;
  }
  auto multiply_blocks = [&](int step, const uint8_t* stage) {
    auto* rows = reinterpret_cast<const float*>(stage + S::kRowsOffset + first_row * kRowBytes);
    int count = min(T::kBlocks, job.blocks - step * T::kBlocks);
#pragma unroll kUnrolled
    for (int block = 0; block < count; ++block)
      W::multiply(stage + first_panel * kPanelBytes + block * W::kBlockBytes, kPanelBytes,
                  rows + block * kBlock, kRowBytes / 4, sums);
  };
  size_t blocks = job.blocks;
  S::template stream<false>(job, (job.blocks + T::kBlocks - 1) / T::kBlocks,
                            blocks * W::kBlockBytes, blocks * kBlock * 4, kRowBytes,
                            multiply_blocks);

  float* out = reinterpret_cast<float*>(shared_memory()) + first_row * T::kSumStride +
               kBlock * first_panel + W::column();
#pragma unroll
  for (int p = 0; p < kPanels; ++p) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) out[r * T::kSumStride + kBlock * p] = sums[p][r];
  }
}

template <Format kFormat, class T>
DEVICE void multiply_tile(const Job& job) {
  if constexpr (layout_of(kFormat).integer()) {
    multiply_integers<kFormat, T>(job);
  } else {
    multiply_floats<kFormat, T>(job);
  }
}

template <class T>
DEVICE int blocks_per_tile(const Factors& factors) {
  return factors.up ? T::kPanels / 2 : T::kPanels;
}

// Each warp takes whole blocks of sums from shared memory. It fetches the next block's operands
// before it finishes this one, so that it does not wait for each.
template <class T>
DEVICE void finish_tile(const Job& job) {
  sync_block();
  int across = min(blocks_per_tile<T>(job.factors), job.ending.blocks - job.first_block);
  int count = job.rows * across;
  auto fetch = [&](int item) {
    if (item >= count) return Operands{};
    return operands_of(job.ending, job.output_row(item / across), job.first_block + item % across,
                       lane());
  };
  Operands next = fetch(warp());
  for (int item = warp(); item < count; item += T::kWarps) {
    Operands operands = next;
    next = fetch(item + T::kWarps);
    int row = item / across, block = item % across;
    const float* sums =
        reinterpret_cast<const float*>(shared_memory()) + row * T::kSumStride + lane();
    float value = sums[kBlock * (job.factors.up ? 2 * block + 1 : block)];
    if (job.factors.up) operands.gate = sums[kBlock * 2 * block];
    finish(job.ending, job.output_row(row), job.first_block + block, lane(), value, operands);
  }
}

// Several products of one input. Blocks that read the same weights are neighbours in the grid, so
// that they meet them in the cache.
template <Format kFirst, Format kSecond, class T>
DEVICE void multiply(const MultiplyArguments& a) {
  int row_tiles = (a.rows + T::kRows - 1) / T::kRows;
  int tile = int(blockIdx.x) / row_tiles, first_row = int(blockIdx.x) % row_tiles * T::kRows,
      index = 0;
  while (index + 1 < a.count && tile >= a.products[index + 1].first_tile) ++index;
  const Product& product = a.products[index];
  int first_block = (tile - product.first_tile) * blocks_per_tile<T>(product.factors);
  Job job{product.factors,
          product.ending,
          a.input,
          a.blocks,
          first_block,
          first_row,
          min(T::kRows, a.rows - first_row),
          nullptr,
          1};
  if (kFirst != kSecond && product.second_format) {
    multiply_tile<kSecond, T>(job);
  } else {
    multiply_tile<kFirst, T>(job);
  }
  finish_tile<T>(job);
}

// One layer of every expert, for the rows that were routed to it.
template <Format kFormat, class T>
DEVICE void multiply_experts(const ExpertArguments& a) {
  wait_for_previous_kernel();
  int across = int(gridDim.x) / a.tile_count;
  ExpertTile tile = a.tiles[blockIdx.x / across];
  if (tile.count == 0) return;
  Factors factors = a.experts[tile.expert];
  if (!factors.weights) return;
  Job job{factors,
          a.ending,
          a.input,
          a.blocks,
          int(blockIdx.x) % across * blocks_per_tile<T>(factors),
          tile.first,
          tile.count,
          a.routes,
          a.routes_per_input};
  multiply_tile<kFormat, T>(job);
  finish_tile<T>(job);
}

}  // namespace leadout
