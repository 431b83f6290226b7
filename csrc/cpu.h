// One instruction set's kernels, and the threads that run them.
#pragma once

#include "kernel_set.h"
#include "memory.h"
#include "thread_pool.h"

namespace leadout {

struct Cpu {
  Cpu(const KernelSet& set, int threads) : kernels(set), pool(threads) {}

  // Reads the buffer once on all threads, each in `streams` streams, prefetching `ahead` bytes.
  void read(const Buffer& buffer, int streams, int ahead) {
    constexpr size_t kPiece = size_t{8} << 20;
    pool.run(int(buffer.size() / kPiece), [&](int piece, int) {
      kernels.read_memory(buffer.data() + piece * kPiece, kPiece, streams, ahead);
    });
  }

  const KernelSet& kernels;
  ThreadPool pool;
};

}  // namespace leadout
