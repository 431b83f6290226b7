#include "costs.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace leadout::drafting {
namespace {

using State = RowCosts::State;
constexpr int kStates = RowCosts::kStates;

constexpr std::array<int, kStates> kKnots = {1, 2, 4, 6, 8, 10, 12, 16, 24, 32, kMaxRows};
// A slope is 0 where rows are free, and 1 where they cost in proportion. They start low, so that
// the planner tries drafts and measures what they cost.
constexpr State kFirstState = {0, 0.02, 0.04, 0.1, 0.2, 0.3, 0.4, 0.55, 0.7, 0.8, 0.9};
constexpr State kFirstFlatState = {0, 0.02, 0.02, 0.04, 0.04, 0.06, 0.06, 0.1, 0.1, 0.1, 0.4};
constexpr double kSlopeSpread = 0.25, kLeastSlope = 0.01;

constexpr double kNoise = 0.06;        // of one timing
constexpr double kLevelDrift = 0.015;  // per pass, as the context grows and other programs run
constexpr double kSlopeDrift = 0.005;
constexpr int kMaxSkipped = 3;  // timings in a row that only confirm the last

// For each count of rows: a 1 for the level, then log(rows) split over the stretches between knots.
const auto kBasis = [] {
  std::array<State, kMaxRows + 1> basis{};
  for (int rows = 0; rows <= kMaxRows; ++rows) {
    basis[rows][0] = 1;
    for (int i = 1; i < kStates; ++i)
      basis[rows][i] = std::log(double(std::clamp(rows, kKnots[i - 1], kKnots[i])) / kKnots[i - 1]);
  }
  return basis;
}();

double dot(const State& a, const State& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

}  // namespace

RowCosts::RowCosts(bool flat) : state_(flat ? kFirstFlatState : kFirstState) {
  covariance_[0][0] = 1;
  // Neighbouring slopes are correlated: if row 3 is costly, row 5 probably is too.
  for (int i = 1; i < kStates; ++i)
    for (int j = 1; j < kStates; ++j)
      covariance_[i][j] = kSlopeSpread * kSlopeSpread * std::pow(0.6, std::abs(i - j));
}

void RowCosts::observe(int rows, double seconds) {
  // Repeats of one timing would make the filter overconfident, so most are skipped.
  bool expected = rows == last_rows_ && std::abs(seconds - (*this)(rows)) < kNoise * seconds;
  if (expected && skipped_++ < kMaxSkipped) return;
  last_rows_ = rows, skipped_ = 0;

  const State& basis = kBasis[std::clamp(rows, 0, kMaxRows)];
  double measured = std::log(std::max(1e-9, seconds) / std::max(1.0, double(rows) / kMaxRows));
  if (!known()) state_[0] = measured - dot(basis, state_);
  most_rows_ = std::max({most_rows_, rows, 1});
  State shared;
  for (int i = 0; i < kStates; ++i) {
    covariance_[i][i] += i ? kSlopeDrift * kSlopeDrift : kLevelDrift * kLevelDrift;
    shared[i] = dot(covariance_[i], basis);
  }
  double variance = dot(basis, shared) + kNoise * kNoise, surprise = measured - dot(basis, state_);
  // Noise only adds time, so a much faster pass means that earlier ones stalled.
  if (surprise < -1) {
    state_[0] += surprise;
  } else {
    double bound = 2.5 * std::sqrt(variance), precision = 1 / variance;
    for (int i = 0; i < kStates; ++i) {
      state_[i] += shared[i] * precision * std::clamp(surprise, -bound, bound);
      for (int j = 0; j < kStates; ++j) covariance_[i][j] -= shared[i] * shared[j] * precision;
    }
  }

  double at_knot = state_[0];
  seconds_[0] = seconds_[1] = std::exp(at_knot);
  for (int i = 1; i < kStates; ++i) {
    double slope = std::max(state_[i], kLeastSlope);
    for (int count = kKnots[i - 1] + 1; count <= kKnots[i]; ++count)
      seconds_[count] = std::exp(at_knot + slope * kBasis[count][i]);
    at_knot += slope * kBasis[kKnots[i]][i];
  }
}

}  // namespace leadout::drafting
