// One instruction set's kernels, and the threads that run them.
#pragma once

#include <algorithm>

#include "kernel_set.h"
#include "memory.h"
#include "thread_pool.h"

namespace leadout {

inline size_t floats_in(Rows rows) { return size_t(blocks_in(rows.width)) * kBlock * rows.count; }

struct Cpu {
  Cpu(const KernelSet& set, int threads) : kernels(set), pool(threads) {}

  // Reads the buffer once on all threads, each in `streams` streams, prefetching `ahead` bytes.
  void read(const Buffer& buffer, int streams, int ahead) {
    constexpr size_t kPiece = size_t{8} << 20;
    pool.run(int(buffer.size() / kPiece), [&](int piece, int) {
      kernels.read_memory(buffer.data() + piece * kPiece, kPiece, streams, ahead);
    });
  }

  // Keeps every thread's multipliers busy for some milliseconds. Returns the multiply-adds done.
  size_t multiply_in_registers(bool integer) {
    std::atomic<size_t> done{0};
    pool.run(32 * pool.size(), [&](int, int) { done += kernels.multiply_in_registers(integer); });
    return done;
  }

  // Calls work(first, last) over [0, items), on several threads if there are floats enough to pay.
  template <class Work>
  void share(int items, size_t floats, Work work) {
    int tasks = int(std::min<size_t>({size_t(items), floats / 4096, size_t(pool.size()) * 4}));
    if (tasks <= 1) return work(0, items);
    pool.run(tasks, [&](int task, int) {
      work(int(int64_t(items) * task / tasks), int(int64_t(items) * (task + 1) / tasks));
    });
  }

  const KernelSet& kernels;
  ThreadPool pool;
};

}  // namespace leadout
