// The few operations that GCC and Clang's vector extensions cannot express.
#pragma once

#include <cstring>

#include "../layout.h"

#if defined(LEADOUT_AVX512) || defined(LEADOUT_AVX2)
#include <immintrin.h>
#elif defined(LEADOUT_NEON)
#include <arm_neon.h>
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

// Calls visit<count>(), which turns a count from 1 to kMost into a template argument.
template <int kMost, class Visitor>
LEADOUT_INLINE void with_count(int count, Visitor visit) {
  if (count == kMost) return visit.template operator()<kMost>();
  if constexpr (kMost > 1) with_count<kMost - 1>(count, visit);
}

// Subtracting zero keeps the sign of -0.0, and compiles to nothing.
LEADOUT_INLINE Floats splat(float value) { return value - Floats{}; }
LEADOUT_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
LEADOUT_INLINE Ints to_ints(Floats values) { return __builtin_convertvector(values, Ints); }
LEADOUT_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
LEADOUT_INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
LEADOUT_INLINE Floats magnitude(Floats a) { return Floats(Words(a) & 0x7fffffffu); }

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
LEADOUT_INLINE Floats load_bytes(const void* from) {
#if defined(LEADOUT_AVX512)
  __m128i bytes = load<__m128i>(from);
  return to_floats(Ints(kSigned ? _mm512_maskz_cvtepi8_epi32(0xffff, bytes)
                                : _mm512_maskz_cvtepu8_epi32(0xffff, bytes)));
#elif defined(LEADOUT_AVX2)
  __m128i bytes = _mm_loadl_epi64(static_cast<const __m128i*>(from));
  return to_floats(Ints(kSigned ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes)));
#else
  return to_floats(kSigned ? __builtin_convertvector(load<SignedBytes>(from), Ints)
                           : __builtin_convertvector(load<Bytes>(from), Ints));
#endif
}

// Exactly sum((code - zero) * activation) over four or eight groups, each four bytes to a lane.
template <int kBits>
struct Dot {
  Ints sum;
#if defined(LEADOUT_AVX2)
  __m256i pairs;
#endif

  // `zero_term` is -zero * sum(activations).
  LEADOUT_INLINE void start(int32_t zero_term) {
#if (defined(LEADOUT_AVX2) && !defined(LEADOUT_AVXVNNI)) || defined(LEADOUT_NEON)
    if (kBits == 8) zero_term = 0;  // there the zero comes off the codes instead
#endif
    sum = Ints{} + zero_term;
  }

  LEADOUT_INLINE void add([[maybe_unused]] int group, Words codes, Ints four) {
#if defined(LEADOUT_AVX512)
    sum = Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(four)));
#elif defined(LEADOUT_AVXVNNI)
    sum = Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(codes), __m256i(four)));
#elif defined(LEADOUT_AVX2)
    // maddubs sums pairs into 16 bits and saturates. Eight-bit codes go in as magnitudes, and
    // narrower ones are widened before 16 bits could overflow.
    constexpr int kSafe = kBits == 8 ? 1 : 128 >> kBits;
    __m256i centred = __m256i(codes ^ 0x80808080u);
    __m256i products = kBits == 8 ? _mm256_maddubs_epi16(_mm256_abs_epi8(centred),
                                                         _mm256_sign_epi8(__m256i(four), centred))
                                  : _mm256_maddubs_epi16(__m256i(codes), __m256i(four));
    pairs = group % kSafe == 0 ? products : _mm256_add_epi16(pairs, products);
    if (group % kSafe == kSafe - 1) sum += Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#elif defined(LEADOUT_NEON)
    sum = vdotq_s32(sum, int8x16_t(kBits == 8 ? codes ^ 0x80808080u : codes), int8x16_t(four));
#else
    for (int shift = 0; shift < 32; shift += 8)
      sum += Ints(codes >> shift & 0xff) * (four << (24 - shift) >> 24);
#endif
  }
};

}  // namespace
}  // namespace leadout
