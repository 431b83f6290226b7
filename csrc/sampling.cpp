#include "sampling.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "float_mode.h"
#include "shared/scalar_math.h"

namespace leadout {
namespace {

constexpr double kNever = -std::numeric_limits<double>::infinity();

// Keeps the `count` best of the scores offered. Ids must come in rising order.
class Leaders {
 public:
  explicit Leaders(int count) : count_(std::max(count, 1)) {}

  double bar() const { return bar_; }

  void offer(double score, int id) {
    if (!(score > bar_)) return;
    entries_.emplace_back(-score, id);
    if (entries_.size() >= 2 * count_) cut();
  }

  Ranked ranked() {
    if (entries_.size() > count_) cut();
    std::sort(entries_.begin(), entries_.end());
    Ranked result;
    for (auto [negated, id] : entries_) result.ids.push_back(id), result.scores.push_back(-negated);
    return result;
  }

 private:
  void cut() {
    std::nth_element(entries_.begin(), entries_.begin() + (count_ - 1), entries_.end());
    entries_.resize(count_);
    bar_ = -entries_.back().first;
  }

  size_t count_;
  double bar_ = kNever;
  std::vector<std::pair<double, int>> entries_;
};

// Calls visit(id) for values above floor(). Most are not, and are passed over many at a time.
template <class Floor, class Visit>
void for_each_above(Values values, Floor floor, Visit visit) {
  int size = int(values.size());
  for (int start = 0; start < size; start += kBlock) {
    float bar = floor();
    int end = std::min(start + kBlock, size), above = 0;
#pragma GCC unroll 1
    for (int id = start; id < end; ++id) above |= -int(values[id] > bar);
    if (!above) continue;
    for (int id = start; id < end; ++id)
      if (values[id] > bar) visit(id);
  }
}

float finite_peak(const KernelSet& kernels, Values logits) {
  float peak = kernels.maximum(logits.data(), int(logits.size()));
  if (!std::isfinite(peak)) throw std::domain_error("no finite largest logit");
  return peak;
}

// The fewest likeliest tokens that hold `share` of the mass. Weights are binned by size, and only
// the bin in which the edge falls is sorted.
std::vector<int> nucleus(Values logits, Values weights, double mass, double share) {
  constexpr int kShift = 20, kBins = (0x3f800000 >> kShift) + 2;  // weights are at most 1
  auto bin_of = [&](int id) { return int(std::bit_cast<uint32_t>(weights[id]) >> kShift); };
  // All the tokens below this together hold less than what is to be cut.
  auto floor = float(0.5 * (1 - share) * mass / double(weights.size()));
  std::vector<int> kept, edge;
  std::vector<double> bins(kBins);
  for_each_above(
      weights, [&] { return floor; },
      [&](int id) { kept.push_back(id), bins[bin_of(id)] += weights[id]; });
  double missing = share * mass;
  int bin = kBins - 1;
  for (; bin > 0 && bins[bin] < missing; --bin) missing -= bins[bin];
  std::erase_if(kept, [&](int id) {
    if (bin_of(id) == bin) edge.push_back(id);
    return bin_of(id) <= bin;
  });
  std::stable_sort(edge.begin(), edge.end(), [&](int a, int b) { return logits[a] > logits[b]; });
  for (size_t i = 0; i < edge.size() && missing > 0; missing -= weights[edge[i++]])
    kept.push_back(edge[i]);
  return kept;
}

}  // namespace

double total(Values values) {
  StandardFloatMode mode;
  double lanes[8] = {};
  size_t whole = values.size() / 8 * 8;
  for (size_t i = 0; i < whole; i += 8)
    for (int lane = 0; lane < 8; ++lane) lanes[lane] += values[i + lane];
  double sum = 0;
  for (size_t i = whole; i < values.size(); ++i) sum += values[i];
  for (double lane : lanes) sum += lane;
  return sum;
}

void distribution(const KernelSet& kernels, Values logits, Truncation cut, float* probs) {
  StandardFloatMode mode;
  int size = int(logits.size());
  float peak = finite_peak(kernels, logits);
  if (cut.temperature == 0) {
    std::fill_n(probs, size, 0.0f);
    probs[top(logits, 1).ids[0]] = 1;
    return;
  }
  auto temperature = float(std::clamp(cut.temperature, 1e-30, 1e30));
  double mass = kernels.exponentiate(logits.data(), peak, temperature, probs, size);
  Values weights(probs, size);
  auto keep = [&](const std::vector<int>& ids) {
    std::vector<float> kept;
    for (int id : ids) kept.push_back(probs[id]);
    std::fill_n(probs, size, 0.0f);
    for (size_t i = 0; i < ids.size(); ++i) probs[ids[i]] = kept[i];
    mass = total(kept);
  };
  if (cut.top_k > 0 && cut.top_k < size) keep(top(logits, cut.top_k).ids);
  if (cut.top_p < 1) keep(nucleus(logits, weights, mass, cut.top_p));
  if (cut.min_p > 0) {
    auto floor = float(cut.min_p);  // the likeliest token's weight is 1
    for (int id = 0; id < size; ++id) probs[id] = probs[id] < floor ? 0 : probs[id];
    mass = total(weights);
  }
  auto inverse = float(1 / mass);
  for (int id = 0; id < size; ++id) probs[id] *= inverse;
}

void log_softmax(const KernelSet& kernels, Values logits, float* out) {
  StandardFloatMode mode;
  float peak = finite_peak(kernels, logits);
  auto log_mass =
      float(natural_log(kernels.exponentiate(logits.data(), peak, 1, out, int(logits.size()))));
  for (size_t id = 0; id < logits.size(); ++id) out[id] = (logits[id] - peak) - log_mass;
}

Ranked top(Values values, int count) {
  StandardFloatMode mode;
  if (count < 1) return {};
  Leaders leaders(count);
  for_each_above(
      values, [&] { return float(leaders.bar()); }, [&](int id) { leaders.offer(values[id], id); });
  return leaders.ranked();
}

double uniform(uint64_t key, uint64_t counter) {
  return (double(int64_t(mix(key, counter) >> 12)) + 0.5) * 0x1p-52;
}

Ranked gumbel_top(Values weights, uint64_t key, int count) {
  StandardFloatMode mode;
  if (count < 1) return {};
  // The largest log(w) - log(-log u) is the earliest arrival -log(u) / w. Since -log(u) is at
  // least 1 - u, most tokens are proved late without a logarithm.
  Leaders leaders(count);
  for_each_above(
      weights, [] { return 0.0f; },
      [&](int id) {
        double u = uniform(key, id);
        if (0.999 * (1 - u) <= -leaders.bar() * weights[id])
          leaders.offer(natural_log(u) / weights[id], id);
      });
  Ranked result = leaders.ranked();
  for (double& score : result.scores) score = -natural_log(-score);
  return result;
}

}  // namespace leadout
