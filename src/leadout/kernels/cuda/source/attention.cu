// Attention over a paged cache, in two launches: the scores, and then their softmax and the sum of
// the values. An online softmax or a split sum would change the bits. As on the CPU, both work by
// slot, and a slot that a row does not see adds an exact zero.
//
// A thread block has four warps, and takes one head of the cache for `4 * kQueries` queries of a
// group of rows. The grid's y is groups by parts of a group, and its z is the cache's heads.
#include "attention.h"
#include "float_weights.h"
#include "pipeline.h"

namespace leadout {

constexpr int kChunkPages = 4, kChunk = kChunkPages * kBlock;
constexpr uint32_t kUnseen = 0xffa5a5a5u;  // a NaN that no arithmetic produces

template <int kQueries>
struct Queries {
  const AttentionArguments& a;
  int sharing, group, first;  // `first` is this warp's first query in the group
  RowGroup rows;
  int first_page, last_page, chunks;

  DEVICE explicit Queries(const AttentionArguments& arguments) : a(arguments) {
    sharing = a.heads / a.cache.heads;
    int parts = (a.group_rows * sharing + 4 * kQueries - 1) / (4 * kQueries);
    group = int(blockIdx.y) / parts, first = (int(blockIdx.y) % parts * 4 + warp()) * kQueries;
    rows = a.rows.tables->template at<RowGroup>(
        a.rows.tables->groups[a.scored])[a.first_group + group];
    View own = view(rows.first + min(lane(), rows.count - 1));
    first_page = -warp_max(-own.first_slot()) / kBlock;
    last_page = (warp_max(own.end_slot()) - 1) / kBlock;
    chunks = (last_page - first_page) / kChunkPages + 1;
  }

  DEVICE bool exists(int n) const { return first + n < rows.count * sharing; }
  DEVICE bool block_has_any() const { return exists(-warp() * kQueries); }
  DEVICE int row(int n) const { return rows.first + (first + n) / sharing; }
  DEVICE int head(int n) const { return int(blockIdx.z) * sharing + (first + n) % sharing; }
  // Its number in the scores and the peaks.
  DEVICE size_t index(int n) const {
    return (size_t(group) * a.cache.heads + blockIdx.z) * a.group_rows * sharing + first + n;
  }

  DEVICE View view(int of_row) const { return view_of(a, of_row); }
  DEVICE HeadPages pages() const { return pages_of(a, rows.first, int(blockIdx.z)); }

  // Each warp copies one page of a chunk. The last page stands in for any after it.
  DEVICE int own_page(int chunk) const {
    return min(first_page + kChunkPages * chunk + warp(), last_page);
  }
};

// The grid's x is chunks of slots. A lane owns one slot of each page, and each score is one chain.
template <Format kFormat, int kQueries, int kStages>
DEVICE void score(const AttentionArguments& a) {
  using W = FloatWeights<kFormat>;
  constexpr int kStageBytes = kChunkPages * W::kBlockBytes;
  wait_for_previous_kernel();
  Queries<kQueries> queries(a);
  int chunk = int(blockIdx.x);
  if (chunk >= queries.chunks || !queries.block_has_any()) return;
  int size = a.cache.head_size, blocks = blocks_in(size), padded = blocks * kBlock;
  HeadPages pages = queries.pages();
  const uint8_t* keys = pages.page(queries.own_page(chunk)) + pages.keys;
  auto fetch = [&](int block, int stage) {
    copy_bytes<32, W::kBlockBytes>(shared_memory() + stage * kStageBytes + warp() * W::kBlockBytes,
                                   keys + block * W::kBlockBytes, lane());
  };
  start_pipeline<kStages>(blocks, fetch);

  float* scaled = reinterpret_cast<float*>(shared_memory() + kStages * kStageBytes) +
                  warp() * kQueries * padded;
  size_t row_floats = blocks_in(a.heads * size) * kBlock;
#pragma unroll 2
  for (int i = lane(); i < padded; i += kBlock) {
    float values[kQueries];
#pragma unroll
    for (int n = 0; n < kQueries; ++n)
      values[n] =
          queries.exists(n) && i < size
              ? a.queries[queries.row(n) * row_floats + queries.head(n) * size + i] * a.scale
              : 0;
#pragma unroll
    for (int n = 0; n < kQueries; ++n) scaled[n * padded + i] = values[n];
  }

  float sums[kChunkPages][kQueries] = {};
  run_pipeline<kStages>(blocks, fetch, [&](int block, int stage) {
    if (queries.exists(0))
      W::multiply(shared_memory() + stage * kStageBytes, W::kBlockBytes, scaled + block * kBlock,
                  padded, sums);
  });

  int first_slot = queries.first_page * kBlock + chunk * kChunk;
#pragma unroll
  for (int n = 0; n < kQueries; ++n) {
    if (!queries.exists(n)) break;
    View view = queries.view(queries.row(n));
    float* scores = a.scores + queries.index(n) * a.slots + chunk * kChunk + W::column();
    int peak = ordered(-infinity());
#pragma unroll
    for (int p = 0; p < kChunkPages; ++p) {
      int position = position_of(view, first_slot + p * kBlock + W::column());
      float value = sums[p][n];
      if (a.bias && position >= 0)
        value += bias_of(a, queries.head(n), position - entry_of(a.rows, queries.row(n)).position);
      if (position >= 0) peak = max(peak, ordered(value));
      scores[p * kBlock] = position >= 0 ? value : as_float(kUnseen);
    }
    peak = warp_max(peak);
    if (lane() == 0) a.peaks[queries.index(n) * (a.slots / kChunk) + chunk] = peak;
  }
}

// The grid's x is groups of `kBlocks` blocks of a head. A lane owns one value of each block, whose
// sum is one chain over all the slots. Further queries are further chains, and so cost little.
template <Format kFormat, int kQueries, int kBlocks, int kStages>
DEVICE void mix(const AttentionArguments& a) {
  using W = FloatWeights<kFormat>;
  constexpr int kPageBytes = kBlocks * W::kBlockBytes, kScoresOffset = kChunkPages * kPageBytes;
  constexpr int kStageBytes = kScoresOffset + 4 * kQueries * kChunk * 4;
  [[maybe_unused]] constexpr int kUnrolled = kQueries * kBlocks <= 2 ? kChunkPages : 1;
  wait_for_previous_kernel();
  Queries<kQueries> queries(a);
  if (!queries.block_has_any()) return;
  int size = a.cache.head_size, first_block = int(blockIdx.x) * kBlocks;
  int blocks = min(kBlocks, blocks_in(size) - first_block);
  HeadPages pages = queries.pages();
  const float* scores = a.scores + queries.index(0) * a.slots;
  auto weights_in = [&](int stage) {
    return reinterpret_cast<float*>(shared_memory() + stage * kStageBytes + kScoresOffset) +
           warp() * kQueries * kChunk;
  };
  // A page's address is read one step early, so that no copy waits for it.
  const uint8_t* page = pages.page(queries.own_page(0));
  auto fetch = [&](int chunk, int stage) {
    copy_bytes<32, kPageBytes>(shared_memory() + stage * kStageBytes + warp() * kPageBytes,
                               page + pages.values + first_block * W::kBlockBytes, lane(),
                               blocks * W::kBlockBytes);
    page = pages.page(queries.own_page(chunk + 1));
#pragma unroll
    for (int n = 0; n < kQueries; ++n)
      if (queries.exists(n))
        copy_async(weights_in(stage) + n * kChunk + 4 * lane(),
                   scores + size_t(n) * a.slots + chunk * kChunk + 4 * lane());
  };
  start_pipeline<kStages>(queries.chunks, fetch);

  float peaks[kQueries] = {}, totals[kQueries] = {}, sums[kBlocks][kQueries] = {};
  int run_ends[kQueries] = {};
#pragma unroll
  for (int n = 0; n < kQueries; ++n) {
    if (!queries.exists(n)) break;
    int peak = kLowest;
    for (int chunk = lane(); chunk < queries.chunks; chunk += 32)
      peak = max(peak, a.peaks[queries.index(n) * (a.slots / kChunk) + chunk]);
    peaks[n] = from_ordered(warp_max(peak));
    if (a.sinks) peaks[n] = larger(a.sinks[queries.head(n)], peaks[n]);
    View view = queries.view(queries.row(n));
    run_ends[n] = view.run_length ? view.first_position + view.run_length : 0;
  }

  // The total's lane is a weight's position modulo 32. That is its slot's, except in a branch.
  run_pipeline<kStages>(queries.chunks, fetch, [&](int chunk, int stage) {
    if (!queries.exists(0)) return;
    float* weights = weights_in(stage);
    int slot = queries.first_page * kBlock + chunk * kChunk + lane();
#pragma unroll
    for (int i = 0; i < kQueries * kChunkPages; ++i) {
      int n = i / kChunkPages;
      float value = weights[i * kBlock + lane()], weight = exponential(value - peaks[n]);
      weights[i * kBlock + lane()] = weight = as_bits(value) == kUnseen ? 0 : weight;
      if (slot + i % kChunkPages * kBlock < run_ends[n]) totals[n] += weight;
    }
    sync_warp();
#pragma unroll kUnrolled
    for (int p = 0; p < kChunkPages; ++p)
      W::multiply(shared_memory() + stage * kStageBytes + p * kPageBytes, W::kBlockBytes,
                  weights + p * kBlock, kChunk, sums);
  });

  // Shared memory takes the results, so that the code which writes them out exists only once.
  sync_block();
  float* results = reinterpret_cast<float*>(shared_memory()) + warp() * kQueries * kBlocks * kBlock;
#pragma unroll
  for (int n = 0; n < kQueries; ++n) {
    if (!queries.exists(n)) break;
    View view = queries.view(queries.row(n));
    const float* by_slot = scores + size_t(n) * a.slots - queries.first_page * kBlock;
    for (int i = (lane() - view.first_position - view.run_length) & 31; i < view.branch_length;
         i += 32)
      totals[n] += exponential(by_slot[view.branch[i]] - peaks[n]);
    float total = lane_total(totals[n]);
    if (a.sinks) total += exponential(a.sinks[queries.head(n)] - peaks[n]);
    // Adding zero settles the sign of a zero, which the unseen slots could have flipped.
#pragma unroll
    for (int b = 0; b < kBlocks; ++b)
      results[(n * kBlocks + b) * kBlock + W::column()] = sums[b][n] / total + 0.0f;
  }
  sync_warp();
#pragma unroll 1
  for (int i = 0; i < kQueries * kBlocks && queries.exists(i / kBlocks); ++i) {
    int n = i / kBlocks;
    if (i % kBlocks < blocks)
      write_result(a, queries.row(n), queries.head(n), first_block + i % kBlocks,
                   results[i * kBlock + lane()]);
  }
}

}  // namespace leadout
