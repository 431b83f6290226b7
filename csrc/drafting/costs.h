// What a pass costs on this machine, learnt from the passes that run anyway.
#pragma once

#include <array>

namespace leadout::drafting {

constexpr int kMaxRows = 64;

// A Kalman filter on log(seconds): a level that drifts fast, plus slopes by rows that drift slowly.
// A slow spell of the machine then moves the whole curve and leaves its shape.
class RowCosts {
 public:
  // With `flat`, the first guess is that extra rows are nearly free, as they are on a GPU.
  explicit RowCosts(bool flat = false);

  bool known() const { return most_rows_ > 0; }
  int most_rows() const { return most_rows_; }  // of any pass that was timed

  // Seconds for a pass of this many rows; 0 before any was timed.
  double operator()(int rows) const {
    return rows <= kMaxRows ? seconds_[rows < 0 ? 0 : rows] : seconds_.back() * rows / kMaxRows;
  }

  void observe(int rows, double seconds);

  static constexpr int kStates = 11;  // the level, and a slope for each stretch of rows
  using State = std::array<double, kStates>;

 private:
  int most_rows_ = 0, last_rows_ = 0, skipped_ = 0;
  State state_{};
  std::array<State, kStates> covariance_{};
  std::array<double, kMaxRows + 1> seconds_{};
};

}  // namespace leadout::drafting
