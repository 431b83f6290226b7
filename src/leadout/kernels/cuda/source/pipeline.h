// Streams data through shared memory. No float sum may be split among threads, so bandwidth comes
// from having many copies under way, not from many short sums.
#pragma once

#include "arithmetic.h"

namespace leadout {

// Groups of `kThreads` threads each copy the first `bytes` of at most `kMost`.
template <int kThreads, int kMost>
DEVICE void copy_bytes(uint8_t* to, const uint8_t* from, unsigned thread, int bytes = kMost) {
  int own = int(16 * (thread % kThreads));
  to += own, from += own;
#pragma unroll
  for (int at = 0; at < kMost; at += 16 * kThreads)
    copy_async(to + at, from + at, at + own < bytes);
}

// Calls fetch(step, stage), which starts copies, `kStages - 1` steps before use(step, stage).
// It begins with the steps that are fetched before any is used.
template <int kStages, class Fetch>
DEVICE void start_pipeline(int steps, Fetch fetch) {
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) {
    if (step < steps) fetch(step, step);
    commit_copies();
  }
}

template <int kStages, class Fetch, class Use>
DEVICE void run_pipeline(int steps, Fetch fetch, Use use) {
#pragma unroll 1
  for (int step = 0, stage = 0, spare = kStages - 1; step < steps; ++step) {
    wait_for_copies<kStages - 2>();
    sync_block();  // this step's data has arrived, and no warp still reads the last step's
    if (step + kStages - 1 < steps) fetch(step + kStages - 1, spare);
    commit_copies();
    use(step, stage);
    spare = stage, stage = stage + 1 == kStages ? 0 : stage + 1;
  }
}

}  // namespace leadout
