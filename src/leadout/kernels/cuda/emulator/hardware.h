// The names of source/hardware.h, for a CPU. It includes little, because every kernel compiles it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "threads.h"

#define DEVICE inline
#define KERNEL(threads, Arguments)                                                              \
  static void run(const Arguments& arguments);                                                  \
  extern "C" const emulator::Kernel emulated_kernel{                                            \
      [](const void* given) { run(*static_cast<const Arguments*>(given)); }, sizeof(Arguments), \
      threads};                                                                                 \
  static void run(const Arguments& arguments)

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};

#define threadIdx emulator::running.thread
#define blockIdx emulator::running.block
#define blockDim emulator::running.threads
#define gridDim emulator::running.blocks
#define fmaf __builtin_fmaf
#define logf __builtin_logf
#define log1pf __builtin_log1pf
#define sqrtf __builtin_sqrtf

DEVICE int min(int a, int b) { return a < b ? a : b; }
DEVICE int max(int a, int b) { return a > b ? a : b; }
DEVICE float as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
DEVICE uint32_t as_bits(float value) { return __builtin_bit_cast(uint32_t, value); }
DEVICE int count_bits(uint32_t word) { return __builtin_popcount(word); }

DEVICE uint8_t* shared_memory() { return emulator::running.shared; }
DEVICE void sync_block() { emulator::meet(emulator::Meeting::Block); }
DEVICE void sync_warp() { emulator::meet(emulator::Meeting::Warp); }

namespace emulator {

template <class... Words>
inline const uint32_t* exchange(Meeting meeting, Words... words) {
  uint32_t* own = running.offered[threadIdx.x % 32];
  ((*own++ = uint32_t(words)), ...);
  meet(meeting);
  return running.received[threadIdx.x % 32];
}

}  // namespace emulator

DEVICE int from_lane(int value, int lane) {
  return int(*emulator::exchange(emulator::Meeting::Shuffle, value, lane));
}
DEVICE float from_lane_xor(float value, int mask) {
  return as_float(uint32_t(from_lane(int(as_bits(value)), int(threadIdx.x % 32) ^ mask)));
}
DEVICE int warp_max(int value) { return int(*emulator::exchange(emulator::Meeting::Max, value)); }
DEVICE int warp_sum(int value) { return int(*emulator::exchange(emulator::Meeting::Sum, value)); }

DEVICE int atomic_add(int* to, int value) { return (*to += value) - value; }
DEVICE void atomic_add(int64_t* to, int64_t value) { *to += value; }
DEVICE void atomic_max(int* to, int value) { *to = max(*to, value); }

DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint64_t bytes = uint64_t(high) << 32 | low;
  auto pick = [&](int i) { return uint32_t(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i; };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

DEVICE float from_half(uint16_t bits) { return float(__builtin_bit_cast(_Float16, bits)); }

DEVICE void multiply_32(int (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, int start) {
  const uint32_t* dots =
      emulator::exchange(emulator::Meeting::Multiply, a[0], a[1], a[2], a[3], b0, b1);
  for (int i = 0; i < 4; ++i) d[i] = start + int(dots[i]);
}

DEVICE void accumulate_32(int (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  int dots[4];
  multiply_32(dots, a, b0, b1, 0);
  for (int i = 0; i < 4; ++i) d[i] += dots[i];
}

// Its fragments are the first halves of the larger instruction's.
DEVICE void multiply_16(int (&d)[4], uint32_t a0, uint32_t a1, uint32_t b, int start) {
  multiply_32(d, {a0, a1, 0, 0}, b, 0, start);
}

// A lane works out the addresses that the others would supply, so the warp need not meet.
template <class Address>
DEVICE uint4 load_transposed(Address address) {
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  auto element = [&](int row) -> uint32_t {
    if (uintptr_t(address(row)) % 16) emulator::fail("a matrix's row is misaligned");
    return reinterpret_cast<const uint16_t*>(address(row))[g];
  };
  auto word = [&](int m) { return element(8 * m + 2 * t) | element(8 * m + 2 * t + 1) << 16; };
  return {word(0), word(1), word(2), word(3)};
}

DEVICE void copy_async(void* to, const void* from, bool condition = true) {
  if (condition) emulator::start_copy(to, from);
}
DEVICE void commit_copies() { emulator::commit_copies(); }
template <int kPending>
DEVICE void wait_for_copies() {
  emulator::land_copies(kPending);
}
DEVICE void wait_for_previous_kernel() { emulator::note_wait(); }
