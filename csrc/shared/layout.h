// How weights and activations lie in memory. The same on every instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

// Forced, so that no copy compiled for a wider instruction set can be linked into other code.
#if defined(__CUDACC__)
#define LEADOUT_INLINE __forceinline__
#else
#define LEADOUT_INLINE [[gnu::always_inline]] inline
#endif

namespace leadout {

// Outputs in a panel, inputs in a block and slots in a cache page. One size for all three lets a
// matmul's output be the next one's input, and a page of keys be multiplied like weights.
constexpr int kBlock = 32;
// Blocks that share a second-level scale in the K formats.
constexpr int kRun = 8;

LEADOUT_INLINE constexpr int blocks_in(int count) { return (count + kBlock - 1) / kBlock; }
LEADOUT_INLINE constexpr int least(int a, int b) { return a < b ? a : b; }

// Named as in GGUF, but for Q6_0, which is ours: Q4_0's scheme with six bits.
// clang-format off
enum class Format {
  F32, BF16, F16, Q8_0, Q6_0, Q5_0, Q4_0, Q5_1, Q4_1, Q6_K, Q5_K, Q4_K, Q3_K, Q2_K,
  IQ4_NL, IQ4_XS, MXFP4
};
// clang-format on
constexpr int kFormats = int(Format::MXFP4) + 1;

// What a four-bit index stands for, in the formats whose levels are not evenly spaced.
enum class Table { None, NonLinear, Fp4 };

// A matrix is a list of panels, a panel a list of runs, a run a header and up to kRun blocks.
//
// Float block: [input][output]. bf16 puts outputs j and j + 16 in one 32-bit word.
// Integer block: `bits` planes of 128 bytes (see planes.h), then scales by output.
// A weight is scale * (code - zero) + minimum.
struct Layout {
  int bits;
  int zero = 0;
  bool has_minimum = false;
  bool two_level = false;  // small integers in the block, times f16 factors in the run's header
  int parts = 1;           // 2 if each half of a block has its own scale and minimum
  Table table = Table::None;

  LEADOUT_INLINE constexpr bool integer() const { return bits <= 8; }
  // True if floats can be quantized to this format.
  LEADOUT_INLINE constexpr bool symmetric() const {
    return zero && !two_level && table == Table::None;
  }
  // The width of a code once it has been looked up.
  LEADOUT_INLINE constexpr int code_bits() const {
    return table == Table::NonLinear ? 8 : table == Table::Fp4 ? 5 : bits;
  }
  LEADOUT_INLINE constexpr int code_bytes() const { return bits * kBlock * kBlock / 8; }
  // For one output of one block. MXFP4's scale is an exponent, and Q2_K's integers are nibbles.
  LEADOUT_INLINE constexpr int scale_bytes() const {
    if (!integer()) return 0;
    if (two_level) return has_minimum ? 2 : parts;
    return table == Table::Fp4 ? 1 : has_minimum ? 4 : 2;
  }
  LEADOUT_INLINE constexpr int block_bytes() const { return code_bytes() + kBlock * scale_bytes(); }
  LEADOUT_INLINE constexpr int header_bytes() const {
    return !two_level ? 0 : has_minimum ? 128 : 64;
  }
  LEADOUT_INLINE constexpr size_t run_bytes() const {
    return header_bytes() + kRun * block_bytes();
  }
  LEADOUT_INLINE constexpr size_t block_offset(int block) const {
    return block / kRun * run_bytes() + header_bytes() + block % kRun * block_bytes();
  }
};

LEADOUT_INLINE constexpr Layout layout_of(Format format) {
  switch (format) {
    case Format::F32:
      return {32};
    case Format::BF16:
    case Format::F16:
      return {16};
    case Format::Q8_0:
      return {8, 128};
    case Format::Q6_0:
      return {6, 32};
    case Format::Q5_0:
      return {5, 16};
    case Format::Q4_0:
      return {4, 8};
    case Format::Q5_1:
      return {5, 0, true};
    case Format::Q4_1:
      return {4, 0, true};
    case Format::Q6_K:
      return {6, 32, false, true, 2};
    case Format::Q5_K:
      return {5, 0, true, true};
    case Format::Q4_K:
      return {4, 0, true, true};
    case Format::Q3_K:
      return {3, 4, false, true, 2};
    case Format::Q2_K:
      return {2, 0, true, true, 2};
    case Format::IQ4_NL:
      return {4, 128, false, false, 1, Table::NonLinear};
    case Format::IQ4_XS:
      return {4, 128, false, true, 1, Table::NonLinear};
    case Format::MXFP4:
      return {4, 16, false, false, 1, Table::Fp4};
  }
  return {0};
}

// Calls visit<format>(), which turns a format into a template argument.
template <int kIndex = 0, class Visitor>
LEADOUT_INLINE void with_format(Format format, Visitor visit) {
  if (format == Format(kIndex)) return visit.template operator()<Format(kIndex)>();
  if constexpr (kIndex + 1 < kFormats) with_format<kIndex + 1>(format, visit);
}

struct Weights {
  Format format;
  int outputs, inputs;
  size_t panel_bytes;
  uint8_t* data;
};

// Activations, as [block][row][kBlock]. Columns past `width` hold zeros.
struct Rows {
  float* data;
  int count, width;

  LEADOUT_INLINE float* block(int index, int row) const {
    return data + (size_t(index) * count + row) * kBlock;
  }
};

// One block of one row of activations in 8 bits, with the sums that the integer formats need.
struct alignas(64) QuantizedBlock {
  int8_t codes[kBlock];
  float scale;
  float total;           // scale * sum(codes), which multiplies a minimum
  float half_totals[2];  // the same for each half
  // -zero * sum(codes), for zeros of 8 and 128, and for each half with a zero of 32. The terms for
  // other zeros are shifts of these. See isa/dot_products.h for the halves' form without VNNI.
  int32_t zero_terms[2], half_zero_terms[2];
};

}  // namespace leadout
