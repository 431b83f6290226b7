// How weights and activations lie in memory. The same on every instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

// Forced, so that no copy compiled for a wider instruction set can be linked into other code.
#define LEADOUT_INLINE [[gnu::always_inline]] inline

namespace leadout {

// Outputs in a panel, inputs in a block and slots in a cache page. One size for all three lets a
// matmul's output be the next one's input, and a page of keys be multiplied like weights.
constexpr int kBlock = 32;
// Blocks that share a second-level scale in the K formats.
constexpr int kRun = 8;

LEADOUT_INLINE constexpr int blocks_in(int count) { return (count + kBlock - 1) / kBlock; }
LEADOUT_INLINE constexpr int least(int a, int b) { return a < b ? a : b; }

// Named as in GGUF, but for Q6_0, which is ours: Q4_0's scheme with six bits.
enum class Format { F32, BF16, F16, Q8_0, Q6_0, Q5_0, Q4_0, Q5_1, Q4_1, Q6_K, Q5_K, Q4_K };

// A matrix is a list of panels, a panel a list of runs, a run a header and up to kRun blocks.
//
// Float block: [input][output]. bf16 puts outputs j and j + 16 in one 32-bit word.
// Integer block: `bits` planes of 128 bytes, each [output][4 inputs], then scales by output.
//   8 bits: plane g holds inputs 4g to 4g + 3 ("group g").
//   Fewer: plane g / 2 holds the low nibbles of groups g and g + 1; later planes hold the rest.
// A weight is scale * (code - zero) + minimum.
struct Layout {
  int bits;
  int zero = 0;
  bool has_minimum = false;
  bool two_level = false;  // 8-bit scales in the block, times f16 factors in the run's header

  LEADOUT_INLINE constexpr bool integer() const { return bits <= 8; }
  LEADOUT_INLINE constexpr bool split_scales() const { return two_level && !has_minimum; }
  LEADOUT_INLINE constexpr int code_bytes() const { return bits * kBlock * kBlock / 8; }
  LEADOUT_INLINE constexpr int block_bytes() const {
    return code_bytes() + (!integer() ? 0 : has_minimum && !two_level ? 128 : 64);
  }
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
      return {6, 32, false, true};
    case Format::Q5_K:
      return {5, 0, true, true};
    case Format::Q4_K:
      return {4, 0, true, true};
  }
  return {0};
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
  float total;                 // scale * sum(codes), which multiplies a minimum
  int32_t zero_terms[4];       // -zero * sum(codes), for zeros of 8, 16, 32 and 128
  int32_t half_zero_terms[2];  // the same for each half, with a zero of 32
};

}  // namespace leadout
