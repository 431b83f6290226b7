// Every hardware instruction that the kernels use. emulator/hardware.h defines the same names for
// a CPU.
#pragma once

#include <cstdint>

#define DEVICE __device__ __forceinline__
// Without the 1, the compiler saves registers by working out addresses again in every iteration.
#define KERNEL(threads, Arguments)                 \
  extern "C" __global__ __launch_bounds__(threads, \
                                          1) void run(const __grid_constant__ Arguments arguments)

DEVICE uint8_t* shared_memory() {
  extern __shared__ __align__(16) uint8_t bytes[];
  return bytes;
}
DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE int from_lane(int value, int lane) { return __shfl_sync(~0u, value, lane); }
DEVICE float from_lane_xor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE int warp_max(int value) { return __reduce_max_sync(~0u, value); }
DEVICE int warp_sum(int value) { return __reduce_add_sync(~0u, value); }
DEVICE int atomic_add(int* to, int value) { return atomicAdd(to, value); }
DEVICE void atomic_add(int64_t* to, int64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(to), static_cast<unsigned long long>(value));
}
DEVICE void atomic_max(int* to, int value) { atomicMax(to, value); }
DEVICE int count_bits(uint32_t word) { return __popc(word); }
DEVICE float as_float(uint32_t bits) { return __uint_as_float(bits); }
DEVICE uint32_t as_bits(float value) { return __float_as_uint(value); }

// Each of the selector's four low nibbles picks one of the eight bytes of `low` and `high`.
DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  return __byte_perm(low, high, selector);
}

DEVICE float from_half(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// d = a * b + start on the tensor cores, for 16 x 32 by 32 x 8 signed bytes. It is exact.
DEVICE void multiply_32(int (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, int start) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%10,%10,%10,%10};"
      : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(start));
}

// The same, but it adds the product to d.
DEVICE void accumulate_32(int (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// multiply_32 for 16 x 16 by 16 x 8.
DEVICE void multiply_16(int (&d)[4], uint32_t a0, uint32_t a1, uint32_t b, int start) {
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
      "{%7,%7,%7,%7};"
      : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
      : "r"(a0), "r"(a1), "r"(b), "r"(start));
}

// Reads four matrices of 8 x 8 16-bit values from shared memory. `address(8 * m + r)` is that of
// row r of matrix m. From each matrix, lane 4 * g + t gets column g of rows 2 * t and 2 * t + 1.
template <class Address>
DEVICE uint4 load_transposed(Address address) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(uint32_t(__cvta_generic_to_shared(address(threadIdx.x % 32))))
               : "memory");
  return words;
}

// Starts copying 16 bytes from global to shared memory. The condition costs no branch.
DEVICE void copy_async(void* to, const void* from, bool condition = true) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(
          uint32_t(__cvta_generic_to_shared(to))),
      "l"(__cvta_generic_to_global(from)), "r"(int(condition))
      : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for this thread's copies, except those of the last `kPending` commits.
template <int kPending>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// With overlapping launches, a kernel starts while the one before it still runs, and may touch only
// weights until it has waited. Every thread must wait, or its kernel could end before an earlier
// one.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
