// The few operations that GCC and Clang's vector extensions cannot express.
#pragma once

#include <cstring>

#include "../shared/layout.h"

#if defined(LEADOUT_AVX512) || defined(LEADOUT_AVX2)
#include <immintrin.h>
#elif defined(LEADOUT_NEON)
#include <arm_neon.h>
#endif

#if defined(LEADOUT_AVX512BW) || (defined(LEADOUT_AVX2) && !defined(LEADOUT_AVXVNNI))
#define LEADOUT_MADDUBS  // x86 without VNNI
#endif

namespace leadout {
namespace {

// kSums is how many vectors of running sums fit in registers beside a tile's operands.
#if defined(LEADOUT_AVX512)
constexpr int kLanes = 16, kRegisters = 32, kSums = 24;
#elif defined(LEADOUT_AVX2)
constexpr int kLanes = 8, kRegisters = 16, kSums = 12;
#elif defined(LEADOUT_NEON)
constexpr int kLanes = 4, kRegisters = 32, kSums = 24;
#else
constexpr int kLanes = 4, kRegisters = 16, kSums = 8;
#endif
constexpr int kPanelVectors = kBlock / kLanes;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));
using SignedBytes = int8_t __attribute__((vector_size(kLanes)));

LEADOUT_INLINE constexpr int greatest(int a, int b) { return a > b ? a : b; }

template <class T>
LEADOUT_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
LEADOUT_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Calls visit<count>(), which turns a count from kLeast to kMost into a template argument.
template <int kMost, int kLeast = 1, class Visitor>
LEADOUT_INLINE void with_count(int count, Visitor visit) {
  if (count == kMost) return visit.template operator()<kMost>();
  if constexpr (kMost > kLeast) with_count<kMost - 1, kLeast>(count, visit);
}

// For a lambda that must be inlined, and for a loop whose arrays must become registers.
#define LEADOUT_BODY __attribute__((always_inline))
#define LEADOUT_UNROLL _Pragma("GCC unroll 32")

// Calls visit<0>() to visit<kCount - 1>(). GCC unrolls a loop only after it has decided which
// arrays become registers, so an array that a loop indexes may get a second copy on the stack.
template <int kCount, class Visitor>
LEADOUT_INLINE void for_each_index(const Visitor& visit) {
  if constexpr (kCount > 1) for_each_index<kCount - 1>(visit);
  visit.template operator()<kCount - 1>();
}

alignas(64) constexpr float kZeros[kBlock] = {};

// Subtracting zero keeps the sign of -0.0, and compiles to nothing.
LEADOUT_INLINE Floats splat(float value) { return value - Floats{}; }
LEADOUT_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
LEADOUT_INLINE Ints to_ints(Floats values) { return __builtin_convertvector(values, Ints); }
LEADOUT_INLINE Floats magnitude(Floats a) { return Floats(Words(a) & 0x7fffffffu); }

// A NaN in either gives `b`. x86 has instructions for exactly that, but GCC compares and blends.
LEADOUT_INLINE Floats larger(Floats a, Floats b) {
#if defined(LEADOUT_AVX512)
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(LEADOUT_AVX2)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

LEADOUT_INLINE Floats smaller(Floats a, Floats b) {
#if defined(LEADOUT_AVX512)
  return _mm512_maskz_min_ps(0xffff, a, b);
#elif defined(LEADOUT_AVX2)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

LEADOUT_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(LEADOUT_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(LEADOUT_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(LEADOUT_NEON)
  return vfmaq_f32(c, a, b);
#else
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
#endif
}

// fma(a, b, sum) for a sum that lives in a register. GCC would copy it from one to another.
LEADOUT_INLINE Floats accumulate(Floats sum, Floats a, Floats b) {
#if defined(LEADOUT_AVX512)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return fma(a, b, sum);
#endif
}

// Finite values only: weights are checked when packed, and the cache clamps.
LEADOUT_INLINE Floats load_halves(const void* from) {
#if defined(LEADOUT_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif defined(LEADOUT_AVX2)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(LEADOUT_NEON)
  return vcvt_f32_f16(vreinterpret_f16_u16(load<uint16x4_t>(from)));
#else
  Words bits = __builtin_convertvector(load<Halves>(from), Words);
  return Floats((bits & 0x7fff) << 13 | (bits & 0x8000) << 16) * 0x1p112f;
#endif
}

template <bool kSigned>
LEADOUT_INLINE Ints load_bytes(const void* from) {
#if defined(LEADOUT_AVX512)
  __m128i bytes = load<__m128i>(from);
  return Ints(kSigned ? _mm512_maskz_cvtepi8_epi32(0xffff, bytes)
                      : _mm512_maskz_cvtepu8_epi32(0xffff, bytes));
#elif defined(LEADOUT_AVX2)
  __m128i bytes = _mm_loadl_epi64(static_cast<const __m128i*>(from));
  return Ints(kSigned ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#elif defined(LEADOUT_NEON)
  uint8x8_t bytes = vreinterpret_u8_u32(vdup_n_u32(load<uint32_t>(from)));
  return kSigned ? Ints(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(bytes)))))
                 : Ints(vmovl_u16(vget_low_u16(vmovl_u8(bytes))));
#else
  return kSigned ? __builtin_convertvector(load<SignedBytes>(from), Ints)
                 : __builtin_convertvector(load<Bytes>(from), Ints);
#endif
}

// Replaces each byte, which must be under 16, with that entry of the table.
LEADOUT_INLINE Words look_up(const uint8_t (&table)[16], Words indices) {
#if defined(LEADOUT_AVX512)
  __m512i entries = _mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table));
  return Words(_mm512_shuffle_epi8(entries, __m512i(indices)));
#elif defined(LEADOUT_AVX2)
  __m256i entries = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return Words(_mm256_shuffle_epi8(entries, __m256i(indices)));
#elif defined(LEADOUT_NEON)
  return Words(vqtbl1q_u8(load<uint8x16_t>(table), uint8x16_t(indices)));
#else
  uint8_t bytes[sizeof indices];
  store(bytes, indices);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<Words>(bytes);
#endif
}

}  // namespace
}  // namespace leadout
