// Runs a kernel on a CPU, with a fiber for each of a block's threads.
//
// It is built to expose mistakes. Shared memory starts as NaN. An asynchronous copy poisons its
// target, and lands only when it is waited for. Blocks, warps and lanes run in shuffled orders,
// each as far ahead as its barriers allow. It cannot show a race between blocks or between
// launches.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

struct Index {
  unsigned x, y, z;
};

struct Kernel {
  void (*run)(const void* arguments);
  size_t argument_bytes;
  unsigned most_threads;
};

// What the running thread sees.
struct Running {
  Index thread, block, threads, blocks;
  uint8_t* shared;
  uint32_t offered[32][6], received[32][4];  // by the lanes of its warp, when they meet
};
extern Running running;

// Why a thread stops. All the lanes of a warp must stop for the same reason.
enum class Meeting { Warp, Shuffle, Max, Sum, Multiply, Block, End };

void meet(Meeting);
void start_copy(void* to, const void* from);
void commit_copies();
void land_copies(int pending);
void note_wait();
[[noreturn]] void fail(const char* rule);

// Returns null, or the rule that the kernel broke.
const char* launch(const Kernel&, Index blocks, unsigned threads, size_t shared_bytes,
                   const void* arguments);

}  // namespace emulator
