// Turns the scores of one attention task into weights, a page of slots at a time, so that each page
// is handled while it is in the first-level cache.
#pragma once

#include "../kernel_set.h"
#include "math.h"

namespace leadout {
namespace {

// Call `scan` for each page as its scores are written, then `find_peaks`, then `weigh` for each
// page in order, and then `total`.
//
// A query's total is defined as a LaneSum whose lanes count from the first position that it sees.
// Here a weight goes to the lane of its position modulo kBlock. That only rotates the lanes, and
// LaneSum::total pairs them in a way that no rotation changes.
class Softmax {
 public:
  int skipped = __INT_MAX__;  // the slots of the pages that lie before every row's window
  Rows scores;                // a row for each query, and a column for each later slot

  Softmax(const Attention& attention, int first_head, const Place* places, int rows, float* scratch)
      : attention_(attention), first_head_(first_head), places_(places) {
    int end = 0, common_first = 0, common_end = __INT_MAX__;
    for (int row = 0; row < rows; ++row) {
      View view(places[row], attention.window);
      skipped = least(skipped, view.first_slot() / kBlock * kBlock);
      end = greatest(end, view.end_slot());
      common_first = greatest(common_first, view.first_position);
      common_end = least(common_end, view.first_position + view.run_length);
    }
    int count = rows * attention.heads_together;
    lanes_ = scratch;
    scores = {lanes_ + count * kBlock, count, end - skipped};
    pages_ = blocks_in(scores.width);
    peaks_ = scores.block(pages_, 0);
    seen_ = peaks_ + count;
    first_common_ = blocks_in(common_first) - skipped / kBlock;
    end_common_ = (common_end - skipped) / kBlock;
    if (attention.bias || first_common_ >= end_common_) first_common_ = end_common_ = 0;
    for (int query = 0; query < count; ++query) store(lanes_of(query), splat(-kInfinity));
  }

  LEADOUT_INLINE void scan(int page) {
    if (!is_common(page)) return;
    const float* score = scores.block(page, 0);
    Floats sum{};
    for (float *lanes = lanes_, *end = lanes_of(scores.count); lanes < end; lanes += kBlock) {
      Floats peaks = load<Floats>(score), own_sum = peaks;
      LEADOUT_UNROLL
      for (int v = 1; v < kPanelVectors; ++v) {
        Floats x = load<Floats>(score + v * kLanes);
        peaks = larger(x, peaks), own_sum += x;
      }
      store(lanes, larger(peaks, load<Floats>(lanes)));
      sum += own_sum, score += kBlock;
    }
    scanned_sum_ += sum;
  }

  void find_peaks() {
    // `scan` drops a NaN, which must become its query's peak. The masked path keeps it.
    for (int lane = 0; lane < kLanes; ++lane)
      if (scanned_sum_[lane] != scanned_sum_[lane]) first_common_ = end_common_ = 0;
    for (int query = 0; query < scores.count; ++query) {
      View view = view_of(query);
      if (attention_.bias) add_bias(query, view);
      for_other_pages([&](int page) {
        uint32_t bits = run_bits(view, page);
        store(seen(page, query), bits), store(seen(page, query) + 1, bits);
      });
      for (int i = 0; i < view.branch_length; ++i) {
        float* bits = seen((view.branch[i] - skipped) / kBlock, query);
        store(bits, load<uint32_t>(bits) | 1u << view.branch[i] % kBlock);
      }
      Floats peaks = load<Floats>(lanes_of(query));
      for_other_pages([&](int page) {
        uint32_t bits = load<uint32_t>(seen(page, query));
        LEADOUT_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          Floats x = load<Floats>(scores.block(page, query) + v * kLanes);
          peaks = raised(peaks, select(bits, v, x, splat(-kInfinity)));
        }
      });
      store(lanes_of(query), peaks);
      float peak = maximum(lanes_of(query), kLanes);
      peaks_[query] = sink(query) > peak ? sink(query) : peak;
      std::memset(lanes_of(query), 0, kBlock * sizeof(float));
    }
  }

  // A slot that a query does not see gets a weight of zero.
  LEADOUT_INLINE void weigh(int page) const {
    constexpr int kTogether = greatest(4 / kPanelVectors, 1);  // four vectors hide the latency
    const int count = scores.count;
    float *own = scores.block(page, 0), *lanes = lanes_;
    const float *peak = peaks_, *end = peak + count;
    if (is_common(page)) {
      for (; end - peak >= kTogether; peak += kTogether) {
        weigh_whole<kTogether>(own, peak, lanes);
        own += kTogether * kBlock, lanes += kTogether * kBlock;
      }
      for (; peak < end; ++peak, own += kBlock, lanes += kBlock) weigh_whole<1>(own, peak, lanes);
    } else {
      for (int query = 0; query < count; ++query) weigh_masked(page, query);
    }
  }

  // The sum of a query's weights. Those of its branch are added only now, because their slots are
  // not their positions.
  float total(int query) const {
    View view = view_of(query);
    float* lanes = lanes_of(query);
    for (int i = 0; i < view.branch_length; ++i)
      lanes[(view.first_position + view.run_length + i) % kBlock] += score(query, view.branch[i]);
    // As in `exponentiate`, scores of minus infinity pad the last block. They weigh nothing, unless
    // the peak is minus infinity or NaN.
    if (!(peaks_[query] > -kInfinity)) {
      float padding = exp(splat(-kInfinity - peaks_[query]))[0];
      for (int i = view.run_length + view.branch_length; i % kBlock; ++i)
        lanes[(view.first_position + i) % kBlock] += padding;
    }
    float sum = LaneSum::total(lanes);
    return attention_.sinks ? sum + exp(splat(sink(query) - peaks_[query]))[0] : sum;
  }

 private:
  // The larger of each pair. A NaN in either stays.
  LEADOUT_INLINE static Floats raised(Floats peaks, Floats x) {
    return x == x ? larger(x, peaks) : x;
  }

  // For vector `v` of a page: `set` in the slots whose bit is set, and `clear` in the others.
  LEADOUT_INLINE static Floats select(uint32_t bits, int v, Floats set, Floats clear) {
    Words own;
    LEADOUT_UNROLL
    for (int i = 0; i < kLanes; ++i) own[i] = 1u << (v * kLanes + i);
    return (own & bits) == 0 ? clear : set;
  }

  LEADOUT_INLINE View view_of(int query) const {
    return {places_[query / attention_.heads_together], attention_.window};
  }
  LEADOUT_INLINE int head_of(int query) const {
    return first_head_ + query % attention_.heads_together;
  }
  LEADOUT_INLINE float sink(int query) const {
    return attention_.sinks ? attention_.sinks[head_of(query)] : -kInfinity;
  }
  LEADOUT_INLINE float& score(int query, int slot) const {
    return scores.block((slot - skipped) / kBlock, query)[slot % kBlock];
  }
  LEADOUT_INLINE float* lanes_of(int query) const { return lanes_ + query * kBlock; }
  LEADOUT_INLINE float* seen(int page, int query) const {
    return seen_ + 2 * (size_t(page) * scores.count + query);
  }
  LEADOUT_INLINE bool is_common(int page) const {
    return page >= first_common_ && page < end_common_;
  }

  template <class Visit>
  LEADOUT_INLINE void for_other_pages(Visit visit) const {
    for (int page = 0; page < first_common_; ++page) visit(page);
    for (int page = end_common_; page < pages_; ++page) visit(page);
  }

  // A bit for each slot of a page that is in the view's run.
  LEADOUT_INLINE uint32_t run_bits(const View& view, int page) const {
    auto below = [&](int slot) {
      int count = greatest(least(slot - skipped - page * kBlock, kBlock), 0);
      return uint32_t((uint64_t{1} << count) - 1);
    };
    return below(view.first_position + view.run_length) & ~below(view.first_position);
  }

  void add_bias(int query, const View& view) const {
    int reach = attention_.bias_reach, own = places_[query / attention_.heads_together].position;
    const float* bias = attention_.bias + head_of(query) * (2 * reach + 1) + reach;
    auto at = [&](int position) { return bias[greatest(least(position - own, reach), -reach)]; };
    int end = view.first_position + view.run_length;
    for (int slot = view.first_position; slot < end; ++slot) score(query, slot) += at(slot);
    for (int i = 0; i < view.branch_length; ++i) score(query, view.branch[i]) += at(end + i);
  }

  template <int kVectors>
  LEADOUT_INLINE static void exponentiate(const float* own, const float* peaks,
                                          Floats (&weights)[kVectors]) {
    LEADOUT_UNROLL
    for (int v = 0; v < kVectors; ++v)
      weights[v] = load<Floats>(own + v * kLanes) - peaks[v / kPanelVectors];
    exp_each(weights);
  }

  template <int kQueries>
  LEADOUT_INLINE static void weigh_whole(float* own, const float* peaks, float* lanes) {
    Floats weights[kQueries * kPanelVectors];
    exponentiate(own, peaks, weights);
    LEADOUT_UNROLL
    for (int v = 0; v < kQueries * kPanelVectors; ++v) {
      store(own + v * kLanes, weights[v]);
      store(lanes + v * kLanes, load<Floats>(lanes + v * kLanes) + weights[v]);
    }
  }

  LEADOUT_INLINE void weigh_masked(int page, int query) const {
    float *own = scores.block(page, query), *lanes = lanes_of(query);
    uint32_t all = load<uint32_t>(seen(page, query)), run = load<uint32_t>(seen(page, query) + 1);
    Floats weights[kPanelVectors];
    exponentiate(own, peaks_ + query, weights);
    LEADOUT_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      store(own + v * kLanes, select(all, v, weights[v], Floats{}));
      store(lanes + v * kLanes,
            load<Floats>(lanes + v * kLanes) + select(run, v, weights[v], Floats{}));
    }
  }

  Floats scanned_sum_{};  // NaN if any score of a common page is
  const Attention& attention_;
  int first_head_;
  const Place* places_;
  // The common pages lie whole in every query's run, and have no bias. They need no mask.
  int pages_, first_common_, end_common_;
  float* lanes_;  // [query][kBlock]: the largest scores so far, and later the sums of the weights
  float* peaks_;  // [query]
  // [page][query][2]: a bit for each slot that the query sees, and for each in its run. Not filled
  // for the common pages.
  float* seen_;
};

}  // namespace
}  // namespace leadout
