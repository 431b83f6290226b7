// Attention over the 8-bit cache, which shared/q8_cache.h describes.
#pragma once

#include "../shared/q8_cache.h"
#include "q8_products.h"
#include "rows.h"

namespace leadout {
namespace {

LEADOUT_INLINE Ints lane_numbers() {
  Ints numbers;
  LEADOUT_UNROLL
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// In place: each step turns pairs (a, b) that lie `half` apart into (a + b, a - b).
void hadamard(Q8Head head, float* x) {
  int padded = head.blocks * kBlock;
  for (int i = 0; i < padded; i += kLanes) {
    Floats own = load<Floats>(x + i);
    for_each_index<__builtin_ctz(kLanes)>([&]<int kStep>() LEADOUT_BODY {
      constexpr int kHalf = 1 << kStep;
      Floats other;
      LEADOUT_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) other[lane] = own[lane ^ kHalf];
      own = (lane_numbers() & kHalf) == 0 ? own + other : other - own;
    });
    store(x + i, own);
  }
  for (int half = kLanes; half < head.hadamard_size(); half *= 2) {
    for (int i = 0; i < padded; i += kLanes) {
      if (i & half) continue;
      Floats a = load<Floats>(x + i), b = load<Floats>(x + i + half);
      store(x + i, a + b), store(x + i + half, a - b);
    }
  }
}

// Transforms `factor` times one head of a row, and hands each block's codes to `write`. Returns
// their scale.
template <class Write>
LEADOUT_INLINE float quantize_head(Rows rows, int row, int head, int size, float factor,
                                   float largest_code, Write write) {
  int blocks = blocks_in(size), padded = blocks * kBlock;
  float x[kMaxHeadSize];
  gather(rows, row, head * size, size, x);
  for (int i = size; i < padded; ++i) x[i] = 0;
  for (int i = 0; i < padded; i += kLanes)
    store(x + i, smaller(larger(load<Floats>(x + i) * factor, splat(-kLargestInput)),
                         splat(kLargestInput)));
  hadamard({blocks}, x);
  Floats peaks{};
  for (int i = 0; i < padded; i += kLanes) peaks = larger(magnitude(load<Floats>(x + i)), peaks);
  float peak = largest_lane(peaks), inverse = peak > 1e-30f ? largest_code / peak : 0;
  for (int block = 0; block < blocks; ++block) {
    Ints codes[kPanelVectors];
    for (int v = 0; v < kPanelVectors; ++v)
      codes[v] = to_ints(nearest(load<Floats>(x + block * kBlock + v * kLanes) * inverse));
    write(block, codes);
  }
  return peak / largest_code;
}

void store_q8(const CacheShape& cache, int layer, int head, Rows keys, Rows values, PageTable table,
              const Place* places, int first, int last) {
  Q8Head layout = cache.q8();
  for (int row = first; row < last; ++row) {
    int slot = places[row].slot % kBlock;
    uint8_t* page = table.of_slot(places[row].slot) + cache.keys_offset(layer, head);
    for (int of_value = 0; of_value < 2; ++of_value) {
      auto write = [&](int block, const Ints(&codes)[kPanelVectors]) LEADOUT_BODY {
        uint8_t bytes[kBlock], *to = page + layout.code(of_value, slot, block * kBlock);
        for (int v = 0; v < kPanelVectors; ++v)
          store(bytes + v * kLanes, __builtin_convertvector(codes[v], Bytes));
        if (of_value) {
          for (int i = 0; i < kBlock; ++i) to[4 * i] = bytes[i];
        } else {
          for (int i = 0; i < kBlock; i += 4) std::memcpy(to + i * kBlock, bytes + i, 4);
        }
      };
      float scale = quantize_head(of_value ? values : keys, row, head, cache.head_size, 1,
                                  kLargestCode, write);
      store(page + layout.scale(of_value, slot), scale / float(layout.hadamard_size()));
    }
  }
}

// One task of attention: a few rows, and a few of the query heads that share one head of the cache.
class Q8Task {
 public:
  Q8Task(const Attention& attention, int first_head, PageTable table, const Place* places, int rows,
         float* scratch)
      : attention_(attention),
        layout_(attention.cache.q8()),
        table_(table),
        places_(places),
        first_head_(first_head),
        sharing_(attention.heads_together),
        count_(rows * sharing_) {
    const CacheShape& cache = attention.cache;
    offset_ =
        cache.keys_offset(attention.layer, first_head / (attention.query_heads / cache.heads));
    for (int row = 0; row < rows; ++row) {
      View view(places[row], attention.window);
      first_page_ = least(first_page_, view.first_slot() / kBlock);
      end_page_ = greatest(end_page_, blocks_in(view.end_slot()));
      common_first_ = greatest(common_first_, view.first_position);
      common_end_ = least(common_end_, view.first_position + view.run_length);
    }
    int cells = count_ * layout_.blocks * kBlock;
    queries_ = reinterpret_cast<Query*>(scratch);
    long_sums_ = reinterpret_cast<int64_t*>(queries_ + count_);
    sums_ = reinterpret_cast<int32_t*>(long_sums_ + cells);
    scores_ = reinterpret_cast<float*>(sums_ + cells);
    query_rows_ = reinterpret_cast<CodeRow*>(scores_of(end_page_));
    query_high_rows_ = query_rows_ + count_ * layout_.blocks;
    weight_rows_ = query_high_rows_ + (kCodeBytes == 1) * count_ * layout_.blocks;
    high_rows_ = weight_rows_ + count_ * kPagesTogether;
    high_queries_ = reinterpret_cast<int*>(high_rows_ + count_);
    std::memset(scratch, 0, (scores_ - scratch) * sizeof(float));
  }

  void read_queries(Rows in, int first_row) {
    for (int n = 0; n < count_; ++n) {
      Query& query = queries_[n];
      Ints sum{};
      auto write = [&](int block, const Ints(&codes)[kPanelVectors]) LEADOUT_BODY {
        query_rows_[block * count_ + n].set(codes);
        if constexpr (kCodeBytes == 1) {
          Ints highs[kPanelVectors];
          for (int v = 0; v < kPanelVectors; ++v) highs[v] = (codes[v] + 128) >> 8;
          query_high_rows_[block * count_ + n].set(highs);
        }
        for (Ints each : codes) sum += each;
      };
      query.scale =
          quantize_head(in, first_row + n / sharing_, head_of(n), attention_.cache.head_size,
                        attention_.scale, kLargestWideCode, write);
      for (int i = 0; i < kLanes; ++i) query.excess += kTileOffset * uint32_t(sum[i]);
      query.peaks = query.estimates = splat(-kInfinity);
    }
  }

  void score() {
    for (int page = first_page_; page < end_page_; ++page) {
      const uint8_t *keys = keys_of(page), *ahead = prefetch_scales(page + kKeysAhead);
      Tile tiles[kMaxHeadSize / kBlock];
      for (int block = 0; block < layout_.blocks; ++block)
        tiles[block] = {keys + block * Q8Head::kTileBytes, ahead + block * Q8Head::kTileBytes};
      auto* dots = reinterpret_cast<int32_t*>(scores_of(page));
      multiply_tiles<true>({tiles, layout_.blocks, 0, query_rows_, count_},
                           [dots](int row, int column, Ints sum)
                               LEADOUT_BODY { store(dots + row * kBlock + column, sum); });
      if constexpr (kCodeBytes == 1)
        multiply_tiles<true>({tiles, layout_.blocks, 0, query_high_rows_, count_},
                             [dots](int row, int column, Ints sum) LEADOUT_BODY {
                               add(dots + row * kBlock + column, Words(sum) << 8);
                             });
      is_common(page) && !attention_.bias ? scale_scores<true>(page) : scale_scores<false>(page);
    }
    for (int n = 0; n < count_; ++n) {
      Query& query = queries_[n];
      float peak = largest_lane(query.peaks);
      query.peak = sink(n) > peak ? sink(n) : peak;
      query.unit = exp(splat(largest_lane(query.estimates) - query.peak))[0] / kEstimateCode;
      query.inverse = query.unit > 0 ? 1 / query.unit : 0;
    }
  }

  void mix() {
    for (int first = first_page_; first < end_page_; first += kPagesTogether) {
      int pages = least(kPagesTogether, end_page_ - first);
      Tile tiles[kPagesTogether];
      for (int i = 0, page = first; i < pages; ++i, ++page) {
        tiles[i] = {keys_of(page) + layout_.code(true, 0, 0),
                    prefetch_scales(page + kPagesTogether + end_page_ - first_page_)};
        CodeRow* rows = weight_rows_ + i * count_;
        int highs = is_common(page) ? weigh<true>(page, rows) : weigh<false>(page, rows);
        if constexpr (kCodeBytes == 1) add_high_bytes(tiles[i], highs);
      }
      for (int block = 0; block < layout_.blocks; ++block)
        multiply_tiles<false>({tiles, pages, block * Q8Head::kTileBytes, weight_rows_, count_},
                              [sums = sums_of(block)](int row, int column, Ints sum)
                                  LEADOUT_BODY { add(sums + row * kBlock + column, Words(sum)); });
      if (first + pages == end_page_ || (first + pages - first_page_) % kPagesIn32Bits == 0)
        carry();
    }
  }

  void write_results(Rows out, int first_row) const {
    int size = attention_.cache.head_size;
    for (int n = 0; n < count_; ++n) {
      float x[kMaxHeadSize];
      for (int block = 0; block < layout_.blocks; ++block)
        for (int i = 0; i < kBlock; ++i)
          x[block * kBlock + i] = float(long_sums_[(block * count_ + n) * kBlock + i]);
      hadamard(layout_, x);
      const Query& query = queries_[n];
      float total = float(query.total) / kTotalUnits + exp(splat(sink(n) - query.peak))[0];
      float factor = query.unit / total;
      for (int i = 0; i < size; ++i) x[i] *= factor;
      scatter(out, first_row + n / sharing_, head_of(n) * size, size, x);
      if (head_of(n) == 0) clear_padding(out, first_row + n / sharing_);
    }
  }

 private:
  static constexpr int kKeysAhead = 2, kPagesTogether = 4, kPagesIn32Bits = 512 / kBlock;

  struct alignas(64) Query {
    Floats peaks, estimates;     // the largest scores, and the largest plus ln(value's scale)
    Ints totals[kPanelVectors];  // since the last carry
    int64_t total;
    uint32_t excess;  // what kTileOffset adds to each of its dot products
    float scale, peak;
    float unit, inverse;  // what a weight's code of 1 stands for, and one over that
  };
  static_assert(sizeof(Query) + (kPagesTogether + 1) * sizeof(CodeRow) + sizeof(int) <=
                kQ8QueryFloats * sizeof(float));

  // The sums may wrap on the way to a result that fits.
  LEADOUT_INLINE static void add(int32_t* to, Words sum) { store(to, load<Words>(to) + sum); }

  int32_t* sums_of(int block) const { return sums_ + block * count_ * kBlock; }
  int head_of(int n) const { return first_head_ + n % sharing_; }
  float sink(int n) const { return attention_.sinks ? attention_.sinks[head_of(n)] : -kInfinity; }
  const uint8_t* keys_of(int page) const { return table_.of_slot(page * kBlock) + offset_; }
  float* scores_of(int page) const {
    return scores_ + size_t(page - first_page_) * count_ * kBlock;
  }
  // Whether every row sees all of the page, with each slot at the position of its own number.
  bool is_common(int page) const {
    return page * kBlock >= common_first_ && (page + 1) * kBlock <= common_end_;
  }

  // The walk is every page's keys and then every page's values, with `step` counted on past the
  // last page. Returns the step's codes.
  const uint8_t* prefetch_scales(int step) const {
    int pages = end_page_ - first_page_;
    bool of_value = step >= end_page_;
    const uint8_t* page = keys_of(least(step - of_value * pages, end_page_ - 1));
    for (int at = layout_.scale(of_value, 0); at < layout_.code(true, 0, 0); at += 64)
      __builtin_prefetch(page + at);
    return page + layout_.code(of_value, 0, 0);
  }

  // The position of each slot of a page, or -1 where the query does not see it.
  void find_positions(int n, int page, Ints (&positions)[kPanelVectors]) const {
    View view(places_[n / sharing_], attention_.window);
    int end = view.first_position + view.run_length;
    for (int v = 0; v < kPanelVectors; ++v) {
      Ints slots = lane_numbers() + (page * kBlock + v * kLanes);
      positions[v] = (slots >= view.first_position) & (slots < end) ? slots : Ints{} - 1;
    }
    for (int i = 0; i < view.branch_length; ++i)
      if (int slot = view.branch[i]; slot / kBlock == page)
        positions[slot % kBlock / kLanes][slot % kLanes] = end + i;
  }

  Floats bias_at(int n, Ints positions) const {
    int reach = attention_.bias_reach, own = places_[n / sharing_].position;
    const float* bias = attention_.bias + head_of(n) * (2 * reach + 1) + reach;
    Floats found;
    for (int i = 0; i < kLanes; ++i)
      found[i] = bias[greatest(least(positions[i] - own, reach), -reach)];
    return found;
  }

  // Turns a page's dot products into scores, in place.
  template <bool kPlain>
  void scale_scores(int page) {
    Floats scales[kPanelVectors], logs[kPanelVectors];
    LEADOUT_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      scales[v] = load<Floats>(keys_of(page) + layout_.scale(false, v * kLanes));
      Ints bits = load<Ints>(keys_of(page) + layout_.scale(true, v * kLanes));
      logs[v] = fma(to_floats(bits), splat(kLogSlope), splat(kLogOffset));
    }
    Ints positions[kPanelVectors] = {};
    float* scores = scores_of(page);
    Query* queries = queries_;
    for (int n = 0, count = count_; n < count; ++n, scores += kBlock) {
      if (!kPlain && n % sharing_ == 0) find_positions(n, page, positions);
      Floats peaks = queries[n].peaks, estimates = queries[n].estimates;
      float scale = queries[n].scale;
      uint32_t excess = kTileOffset ? queries[n].excess : 0;
      LEADOUT_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        Floats x = to_floats(Ints(load<Words>(scores + v * kLanes) - excess)) * (scales[v] * scale);
        if constexpr (!kPlain) {
          if (attention_.bias) x += bias_at(n, positions[v]);
          x = positions[v] < 0 ? splat(-kInfinity) : x;
        }
        store(scores + v * kLanes, x);
        peaks = larger(x, peaks), estimates = larger(x + logs[v], estimates);
      }
      queries[n].peaks = peaks, queries[n].estimates = estimates;
    }
  }

  // Turns a page's scores into the codes of its weights, and adds to the totals. Where a CodeRow
  // holds bytes, `out` gets the low ones. Returns how many queries have high ones too.
  template <bool kCommon>
  int weigh(int page, CodeRow* out) {
    auto dither = [](Ints positions) LEADOUT_BODY {
      return to_floats(Ints(Words(positions) * kGoldenRatio >> 8)) * 0x1p-24f;
    };
    Floats scales[kPanelVectors], dithers[kPanelVectors];
    LEADOUT_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      scales[v] = load<Floats>(keys_of(page) + layout_.scale(true, v * kLanes));
      dithers[v] = dither(lane_numbers() + (page * kBlock + v * kLanes));
    }
    const float* scores = scores_of(page);
    Query* queries = queries_;
    CodeRow* high_rows = high_rows_;
    int *high_queries = high_queries_, highs = 0;
    auto weigh_queries = [&]<int kQueries>(int first) LEADOUT_BODY {
      Floats weights[kQueries * kPanelVectors];
      LEADOUT_UNROLL
      for (int i = 0; i < kQueries * kPanelVectors; ++i)
        weights[i] = load<Floats>(scores + first * kBlock + i * kLanes) -
                     queries[first + i / kPanelVectors].peak;
      exp_each(weights);
      for_each_index<kQueries>([&]<int kQuery>() LEADOUT_BODY {
        Query& query = queries[first + kQuery];
        Ints codes[kPanelVectors];
        LEADOUT_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          Floats weight = weights[kQuery * kPanelVectors + v];
          query.totals[v] += to_ints(fma(weight, splat(kTotalUnits), dithers[v]));
          Floats code = fma(weight * scales[v], splat(query.inverse), dithers[v]);
          codes[v] = to_ints(smaller(code, splat(kLargestWideCode)));
        }
        out[first + kQuery].set(codes);
        if constexpr (kCodeBytes == 1) {
          Ints all{};
          LEADOUT_UNROLL
          for (Ints& code : codes) code = (code + kHighByteRounding) >> 8, all |= code;
          high_rows[highs].set(codes), high_queries[highs] = first + kQuery;
          highs += any_set(all);  // a branch here would often be mispredicted
        }
      });
    };
    // Each step of an exponential waits for the one before, so several advance together.
    constexpr int kTogether = greatest(4 / kPanelVectors, 1);
    int n = 0, count = count_;
    for (; kCommon && kTogether > 1 && n + kTogether <= count; n += kTogether)
      weigh_queries.template operator()<kTogether>(n);
    for (; n < count; ++n) {
      if (!kCommon && n % sharing_ == 0) {
        Ints positions[kPanelVectors];
        find_positions(n, page, positions);
        LEADOUT_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) dithers[v] = dither(positions[v]);
      }
      weigh_queries.template operator()<1>(n);
    }
    return highs;
  }

  // In a long context, most of a query's pages have only weights that fit in their low bytes.
  void add_high_bytes(const Tile& tile, int count) {
    for (int block = 0; count && block < layout_.blocks; ++block)
      multiply_tiles<false>(
          {&tile, 1, block * Q8Head::kTileBytes, high_rows_, count},
          [sums = sums_of(block), queries = high_queries_](int row, int column, Ints sum)
              LEADOUT_BODY { add(sums + queries[row] * kBlock + column, Words(sum) << 8); });
  }

  // Moves the 32-bit sums into the 64-bit ones, before they can overflow.
  void carry() {
    int64_t* to = long_sums_;
    int32_t* from = sums_;
    for (int i = 0, cells = count_ * layout_.blocks * kBlock; i < cells; ++i)
      to[i] += from[i], from[i] = 0;
    for (int n = 0; n < count_; ++n) {
      int32_t totals[kBlock];
      std::memcpy(totals, queries_[n].totals, sizeof totals);
      std::memset(queries_[n].totals, 0, sizeof totals);
      for (int32_t total : totals) queries_[n].total += total;
    }
  }

  const Attention& attention_;
  Q8Head layout_;
  PageTable table_;
  const Place* places_;
  size_t offset_;  // of the head in a page
  int first_head_, sharing_, count_;
  int first_page_ = __INT_MAX__, end_page_ = 0;
  int common_first_ = 0, common_end_ = __INT_MAX__;  // the slots in the run of every row
  Query* queries_;
  int64_t* long_sums_;        // [block][query][kBlock]
  int32_t* sums_;             // the same, since the last carry
  float* scores_;             // [page][query][kBlock]
  CodeRow* query_rows_;       // [block][query]
  CodeRow* query_high_rows_;  // their high bytes, where a CodeRow holds bytes
  CodeRow* weight_rows_;      // [page][query], for kPagesTogether pages
  CodeRow* high_rows_;        // one page's high bytes, for the queries that have any
  int* high_queries_;         // the numbers of those queries
};

void attend_q8(const Attention& attention, int first_head, Rows queries, Rows out, PageTable table,
               const Place* places, int first, int last, float* scratch) {
  Q8Task task(attention, first_head, table, places + first, last - first, scratch);
  task.read_queries(queries, first);
  task.score();
  task.mix();
  task.write_results(out, first);
}

}  // namespace
}  // namespace leadout
