// Exactly sum((code - zero) * activation), over a block or half of one, for a tile of rows and
// outputs. Integer sums are exact, so each instruction set adds in the order that suits it.
#pragma once

#include "integer_block.h"

namespace leadout {
namespace {

#if defined(LEADOUT_MADDUBS)
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using WrappingShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

template <class Vector>
LEADOUT_INLINE Vector pinned(Vector value) {
  asm volatile("" : "+v"(value));
  return value;
}
#endif

// -zero * sum(activations) over one part of a block.
template <Format kFormat>
LEADOUT_INLINE Ints zero_term(const QuantizedBlock& row, int part) {
  constexpr Layout kLayout = layout_of(kFormat);
  if constexpr (!kLayout.zero || has_signed_codes(kLayout)) {
    return Ints{};
  } else if constexpr (kLayout.parts == 2) {
    Ints term = Ints{} + row.half_zero_terms[part];
#if defined(LEADOUT_MADDUBS)
    return Ints(Shorts(term) >> __builtin_ctz(32 / kLayout.zero));
#else
    return term >> __builtin_ctz(32 / kLayout.zero);
#endif
  } else if constexpr (kLayout.zero == 8) {
    return Ints{} + row.zero_terms[0];
  } else {
    return (Ints{} + row.zero_terms[1]) >> __builtin_ctz(128 / kLayout.zero);
  }
}

#if defined(LEADOUT_MADDUBS)
// Without VNNI, x86 multiplies bytes into 16-bit sums of two products, which must be widened before
// they overflow. Half a block of six-bit codes would overflow, but not once its zero is taken off.
// So the halves' zero terms are two 16-bit sums as well, and the additions may wrap on the way.
template <Format kFormat>
struct Dot {
  static constexpr Layout kLayout = layout_of(kFormat);
  static constexpr int kGroupsAtOnce = kLayout.parts == 2          ? 4
                                       : has_signed_codes(kLayout) ? 1
                                                                   : 128 >> kLayout.code_bits();
  Ints sum;
  WrappingShorts pairs;

  LEADOUT_INLINE static WrappingShorts multiply(Words codes, Ints four) {
    // One factor must be unsigned, so signed codes hand their signs to the activations.
#if defined(LEADOUT_AVX512)
    __m512i left = __m512i(codes), right = __m512i(four);
    if (has_signed_codes(kLayout))
      right = _mm512_mask_sub_epi8(right, _mm512_movepi8_mask(left), __m512i{}, right),
      left = _mm512_abs_epi8(left);
    return WrappingShorts(_mm512_maddubs_epi16(left, right));
#else
    __m256i left = __m256i(codes), right = __m256i(four);
    if (has_signed_codes(kLayout))
      right = _mm256_sign_epi8(right, left), left = _mm256_abs_epi8(left);
    return WrappingShorts(_mm256_maddubs_epi16(left, right));
#endif
  }

  LEADOUT_INLINE Ints widened() const {
#if defined(LEADOUT_AVX512)
    return Ints(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(1)));
#else
    return Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
#endif
  }

  LEADOUT_INLINE void start(const QuantizedBlock&, int) {}

  LEADOUT_INLINE void add(int group, Words codes, const QuantizedBlock& row) {
    constexpr int kPartGroups = kGroups / kLayout.parts;
    WrappingShorts products = multiply(codes, Ints{} + load<int32_t>(row.codes + 4 * group));
    pairs = group % kGroupsAtOnce ? pairs + products : products;
    // Left alone, the compiler makes all the products before it adds any, and spills them.
    if ((group + 1) % kGroupsAtOnce) return void(pairs = pinned(pairs));
    Ints term = zero_term<kFormat>(row, group / kPartGroups);
    if (kLayout.parts == 2) pairs += WrappingShorts(term);
    sum = group % kPartGroups < kGroupsAtOnce ? widened() : sum + widened();
    if (kLayout.parts == 1 && group == kGroups - 1) sum += term;
    sum = pinned(sum);
  }
};
#else
template <Format kFormat>
struct Dot {
  Ints sum;

  LEADOUT_INLINE void start(const QuantizedBlock& row, int part) {
    sum = zero_term<kFormat>(row, part);
  }

  LEADOUT_INLINE void add(int group, Words codes, const QuantizedBlock& row) {
#if defined(LEADOUT_NEON)
    // One load serves four groups. The lane has to be a literal.
    auto weights = int8x16_t(codes), sixteen = load<int8x16_t>(row.codes + group / 4 * 16);
    sum = group % 4 == 0   ? vdotq_laneq_s32(sum, weights, sixteen, 0)
          : group % 4 == 1 ? vdotq_laneq_s32(sum, weights, sixteen, 1)
          : group % 4 == 2 ? vdotq_laneq_s32(sum, weights, sixteen, 2)
                           : vdotq_laneq_s32(sum, weights, sixteen, 3);
#else
    Ints four = Ints{} + load<int32_t>(row.codes + 4 * group);
    Ints total = sum;
#if defined(LEADOUT_AVX512)
    // With the intrinsic, GCC copies the sum to another register around every other instruction.
    asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(codes), "v"(four));
#elif defined(LEADOUT_AVX2)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(total) : "x"(codes), "x"(four));
#else
    for (int shift = 0; shift < 32; shift += 8)
      total += Ints(codes >> shift & 0xff) * (four << (24 - shift) >> 24);
#endif
    sum = total;
#endif
  }
};
#endif

#if defined(LEADOUT_I8MM)
// Two rows by two outputs by eight inputs in one instruction. An odd last row is paired with
// itself.
template <Format kFormat, int kRows, int kVectors, class Hook>
LEADOUT_INLINE void dot_products(const UnpackedView<kFormat, kVectors>& block,
                                 const QuantizedBlock* in, int part,
                                 Dot<kFormat> (&dots)[kRows][kVectors], const Hook& before_group) {
  constexpr int kPartGroups = kGroups / layout_of(kFormat).parts, kPairs = (kRows + 1) / 2;
  Ints squares[kPairs][2 * kVectors];
  LEADOUT_UNROLL
  for (int step = 0; step < kPartGroups / 2; ++step) {
    int group = part * kPartGroups + 2 * step;
    before_group(group), before_group(group + 1);
    LEADOUT_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const QuantizedBlock &upper = in[2 * pair], &lower = in[least(2 * pair + 1, kRows - 1)];
      auto a = load<int64x2_t>(upper.codes + group / 4 * 16);
      auto b = load<int64x2_t>(lower.codes + group / 4 * 16);
      auto both = int8x16_t(group % 4 ? vzip2q_s64(a, b) : vzip1q_s64(a, b));
      auto start = Ints(vzip1q_s64(int64x2_t(zero_term<kFormat>(upper, part)),
                                   int64x2_t(zero_term<kFormat>(lower, part))));
      LEADOUT_UNROLL
      for (int i = 0; i < 2 * kVectors; ++i) {
        auto codes = int8x16_t(block.codes(i / 2, group + i % 2));
        squares[pair][i] = vmmlaq_s32(step ? squares[pair][i] : start, both, codes);
      }
    }
  }
  LEADOUT_UNROLL
  for (int cell = 0; cell < kRows * kVectors; ++cell) {
    int r = cell / kVectors, v = cell % kVectors;
    auto left = int64x2_t(squares[r / 2][2 * v]), right = int64x2_t(squares[r / 2][2 * v + 1]);
    dots[r][v].sum = Ints(r % 2 ? vzip2q_s64(left, right) : vzip1q_s64(left, right));
  }
}
#endif

template <Format kFormat, int kRows, int kVectors, class Block, class Hook>
LEADOUT_INLINE void dot_products(const Block& block, const QuantizedBlock* in, int part,
                                 Dot<kFormat> (&dots)[kRows][kVectors], const Hook& before_group) {
  constexpr int kPartGroups = kGroups / layout_of(kFormat).parts;
  LEADOUT_UNROLL
  for (int cell = 0; cell < kRows * kVectors; ++cell) {
    dots[cell / kVectors][cell % kVectors].start(in[cell / kVectors], part);
  }
  LEADOUT_UNROLL
  for (int step = 0; step < kPartGroups; ++step) {
    int group = part * kPartGroups + step;
    before_group(group);
    Words codes[kVectors];
    LEADOUT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      codes[v] = block.codes(v, group);
    }
    LEADOUT_UNROLL
    for (int cell = 0; cell < kRows * kVectors; ++cell) {
      int r = cell / kVectors, v = cell % kVectors;
      dots[r][v].add(group, codes[v], in[r]);
    }
    // On x86 a plane is cheaper to load again than to keep. This also keeps the prefetches apart.
    if (kLanes >= 8) asm volatile("" ::: "memory");
  }
}

}  // namespace
}  // namespace leadout
