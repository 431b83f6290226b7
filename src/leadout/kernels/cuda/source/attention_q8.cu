// Attention over the 8-bit cache (see shared/q8_cache.h), in four launches: quantize the queries,
// find their peaks, sum the values, and finish. All sums are exact, so warps split a context among
// themselves and meet in atomics. Scores are computed twice and never stored.
//
// Both products run on the tensor cores, with the low bytes of eight queries as rows 0 to 7 and
// their high bytes as rows 8 to 15. Lane 4 * g + t works for query g. It supplies terms 8 * t to
// 8 * t + 7 of a block and receives the columns with those numbers, so the scores that it gets are
// the ones whose weights it supplies.
#include "attention.h"
#include "hadamard.h"

namespace leadout {

constexpr int kWarpQueries = 8, kOwn = 8;  // kOwn terms or columns of a block for each lane

struct Q8Query {
  int64_t total;
  int peak, estimate;  // as `ordered` gives them
  float scale, padding;
};

struct Softmax {
  float peak, unit;  // `unit` is what a weight's code of 1 stands for

  DEVICE explicit Softmax(const Q8Query& query) {
    peak = from_ordered(query.peak);
    unit = exponential(from_ordered(query.estimate) - peak) / kEstimateCode;
  }
};

DEVICE float sink_of(const AttentionArguments& a, int head) {
  return a.sinks ? a.sinks[head] : -infinity();
}

// A warp takes one head of one row.
DEVICE void quantize_queries(const Q8AttentionArguments& q) {
  const AttentionArguments& a = q.attention;
  wait_for_previous_kernel();
  int index = int(blockIdx.x) * warps() + warp(), row = index / a.heads, head = index % a.heads;
  if (row >= a.rows.count) return;
  int size = a.cache.head_size;
  size_t start = size_t(index) * blocks_in(size) * kBlock;
  const float* x = a.queries + size_t(row) * blocks_in(a.heads * size) * kBlock + head * size;
  float scale = quantize_head(
      size, kLargestWideCode, [&](int i) { return x[i] * a.scale; },
      [&](int i, int code) {
        // Each four low bytes are followed by their high bytes, as in a fragment.
        uint8_t* low = q.codes + 2 * start + i / 4 * 8 + i % 4;
        low[0] = uint8_t(code), low[4] = uint8_t((code + 128) >> 8);
        q.sums[start + i] = 0;
      });
  if (lane() == 0)
    static_cast<Q8Query*>(q.queries)[index] = {0, ordered(sink_of(a, head)), ordered(-infinity()),
                                               scale, 0};
}

// Adds the product of `rows` and a tile. The results are read with `column_sum`.
DEVICE void multiply_tile(int (&sums)[4][4], const uint32_t (&rows)[4], const uint8_t* tile) {
  const uint8_t* own = tile + lane() % 4 * kOwn * kBlock + lane() / 4 * 16;
  uint4 first = load<uint4>(own), second = load<uint4>(own + 4 * kBlock);
#pragma unroll
  for (int j = 0; j < 4; ++j) accumulate_32(sums[j], rows, word_of(first, j), word_of(second, j));
}

template <class Integer>
DEVICE Integer column_sum(const int (&sums)[4][4], int own) {
  return sums[own % 4][own / 4] + Integer(256) * sums[own % 4][own / 4 + 2];
}

// What one warp does: eight queries, over its share of their pages. The grid's y is groups of rows,
// and its z is the cache's heads. Along x, warps go by queries, then by parts of a head, and then
// by shares, so that those of one block read the same pages.
struct Share {
  const AttentionArguments& a;
  Q8Head layout;
  RowGroup rows;
  int first_query, part, number;
  // A lane without a query of its own repeats the last one, and writes nothing.
  bool exists;
  int row, head, index;

  DEVICE Share(const Q8AttentionArguments& q, int parts)
      : a(q.attention), layout{blocks_in(a.cache.head_size)} {
    int sharing = a.heads / a.cache.heads, id = int(blockIdx.x) * warps() + warp();
    int tiles = (a.group_rows * sharing + kWarpQueries - 1) / kWarpQueries;
    first_query = id % tiles * kWarpQueries, part = id / tiles % parts, number = id / tiles / parts;
    rows = a.rows.tables->at<RowGroup>(a.rows.tables->groups[a.scored])[blockIdx.y];
    int n = min(first_query + lane() / 4, rows.count * sharing - 1);
    exists = n == first_query + lane() / 4;
    row = rows.first + n / sharing, head = int(blockIdx.z) * sharing + n % sharing;
    index = row * a.heads + head;
  }

  // Calls use(page, scores, positions, value scales) with the lane's own slots of each page. A slot
  // that the query does not see scores minus infinity. Returns whether there was a page.
  template <class Use>
  DEVICE bool for_each_page(const Q8AttentionArguments& q, Use use) const {
    if (number >= q.shares || first_query >= rows.count * (a.heads / a.cache.heads)) return false;
    View view = view_of(a, row);
    HeadPages pages = pages_of(a, row, int(blockIdx.z));
    int first = -warp_max(-view.first_slot()) / kBlock, end = blocks_in(warp_max(view.end_slot()));
    int each = max((end - first + q.shares - 1) / q.shares, q.least_pages);
    first += number * each, end = min(end, first + each);
    const uint8_t* codes =
        q.codes + 2 * (size_t(index) * layout.blocks * kBlock + lane() % 4 * kOwn);
    float scale = static_cast<const Q8Query*>(q.queries)[index].scale;
    int own_position = entry_of(a.rows, row).position;

#pragma unroll 1
    for (int at = first; at < end; ++at) {
      const uint8_t* page = pages.page(at) + pages.keys;
      float scores[kOwn], scales[kOwn];
      read_scales(scores, page, false), read_scales(scales, page, true);
      int dots[4][4] = {}, positions[kOwn], slot = at * kBlock + lane() % 4 * kOwn;
#pragma unroll 4
      for (int block = 0; block < layout.blocks; ++block) {
        uint4 query = load<uint4>(codes + block * 2 * kBlock);
        multiply_tile(dots, {query.x, query.y, query.z, query.w},
                      page + block * Q8Head::kTileBytes);
      }
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        scores[i] = float(column_sum<int>(dots, i)) * (scores[i] * scale);
        positions[i] = slot + i;
      }
      if (a.bias || slot < view.first_position ||
          slot + kOwn > view.first_position + view.run_length) {
#pragma unroll
        for (int i = 0; i < kOwn; ++i) {
          positions[i] = position_of(view, slot + i);
          if (a.bias) scores[i] += bias_of(a, head, positions[i] - own_position);
          if (positions[i] < 0) scores[i] = -infinity();
        }
      }
      use(page, scores, positions, scales);
    }
    return first < end;
  }

  DEVICE void read_scales(float (&scales)[kOwn], const uint8_t* page, bool of_value) const {
#pragma unroll
    for (int i = 0; i < kOwn; i += 4) {
      float4 four = load<float4>(page + layout.scale(of_value, lane() % 4 * kOwn + i));
      scales[i] = four.x, scales[i + 1] = four.y, scales[i + 2] = four.z, scales[i + 3] = four.w;
    }
  }
};

DEVICE void find_peaks(const Q8AttentionArguments& q) {
  wait_for_previous_kernel();
  Share share(q, 1);
  float peak = -infinity(), estimate = -infinity();
  auto use = [&](const uint8_t*, const float (&scores)[kOwn], const int (&)[kOwn],
                 const float (&scales)[kOwn]) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      float log = fmaf(float(int(as_bits(scales[i]))), kLogSlope, kLogOffset);
      peak = larger(scores[i], peak), estimate = larger(scores[i] + log, estimate);
    }
  };
  if (!share.for_each_page(q, use)) return;
#pragma unroll
  for (int mask = 1; mask < 4; mask *= 2) {
    peak = larger(from_lane_xor(peak, mask), peak);
    estimate = larger(from_lane_xor(estimate, mask), estimate);
  }
  if (!share.exists || lane() % 4) return;
  Q8Query& query = static_cast<Q8Query*>(q.queries)[share.index];
  atomic_max(&query.peak, ordered(peak)), atomic_max(&query.estimate, ordered(estimate));
}

// A part of a head is kBlocks of its blocks.
template <int kBlocks>
DEVICE void sum_values(const Q8AttentionArguments& q) {
  wait_for_previous_kernel();
  int blocks = blocks_in(q.attention.cache.head_size);
  Share share(q, (blocks + kBlocks - 1) / kBlocks);
  Q8Query& query = static_cast<Q8Query*>(q.queries)[share.index];
  Softmax softmax(query);
  float inverse = softmax.unit > 0 ? 1 / softmax.unit : 0;
  int sums[kBlocks][4][4] = {}, first_block = share.part * kBlocks;
  int64_t total = 0;
  auto use = [&](const uint8_t* page, const float (&scores)[kOwn], const int (&positions)[kOwn],
                 const float (&scales)[kOwn]) {
    uint32_t rows[4] = {};
    int own_total = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      float weight = exponential(scores[i] - softmax.peak);
      float dither = float(uint32_t(positions[i]) * kGoldenRatio >> 8) * 0x1p-24f;
      own_total += int(fmaf(weight, kTotalUnits, dither));
      auto code = uint32_t(smaller(fmaf(weight * scales[i], inverse, dither), kLargestWideCode));
      rows[i / 4 * 2] |= (code & 255) << i % 4 * 8;
      rows[i / 4 * 2 + 1] |= (code + 128) >> 8 << i % 4 * 8;
    }
    total += own_total;
#pragma unroll
    for (int b = 0; b < kBlocks; ++b)
      if (first_block + b < blocks)
        multiply_tile(sums[b], rows, page + share.layout.code(true, 0, (first_block + b) * kBlock));
  };
  if (!share.for_each_page(q, use) || !share.exists) return;
  if (share.part == 0) atomic_add(&query.total, total);
  int64_t* to = q.sums + (size_t(share.index) * blocks + first_block) * kBlock + lane() % 4 * kOwn;
#pragma unroll
  for (int i = 0; i < kBlocks * kOwn; ++i)
    if (first_block + i / kOwn < blocks)
      atomic_add(to + i / kOwn * kBlock + i % kOwn, column_sum<int64_t>(sums[i / kOwn], i % kOwn));
}

// A warp takes one head of one row.
DEVICE void finish_heads(const Q8AttentionArguments& q) {
  const AttentionArguments& a = q.attention;
  wait_for_previous_kernel();
  int index = int(blockIdx.x) * warps() + warp(), row = index / a.heads, head = index % a.heads;
  if (row >= a.rows.count) return;
  Q8Head layout{blocks_in(a.cache.head_size)};
  const int64_t* sums = q.sums + size_t(index) * layout.blocks * kBlock;
  float* x = own_head(layout);
  hadamard(layout, x, [&](int i) { return float(sums[i]); });
  const Q8Query& query = static_cast<const Q8Query*>(q.queries)[index];
  Softmax softmax(query);
  float total = float(query.total) / kTotalUnits + exponential(sink_of(a, head) - softmax.peak);
#pragma unroll 1
  for (int block = 0; block < layout.blocks; ++block)
    write_result(a, row, head, block, x[block * kBlock + lane()] * (softmax.unit / total));
}

}  // namespace leadout
