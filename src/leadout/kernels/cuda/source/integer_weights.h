// How integer weights lie on a GPU: as large as on the CPU, but in the order of the tensor cores'
// fragments, so that a lane reads 16 bytes at a time.
//
// A matrix is [panel][run][half of the panel]. A half has 16 outputs, and holds its codes, then
// its scales, then the run's factors. Lane 4 * g + t has the codes of outputs g and g + 8, in four
// registers a block: register 2 * h + o has inputs 16 * h + 4 * t and on, of output g + 8 * o.
#pragma once

#include "arithmetic.h"
#include "shared/layout.h"
#include "shared/levels.h"

namespace leadout {

struct Scale {
  float step, minimum;
};

template <Format kFormat>
struct IntegerWeights {
  static constexpr int kBits = layout_of(kFormat).bits, kParts = layout_of(kFormat).parts;
  static constexpr int kZero = layout_of(kFormat).zero;
  static constexpr bool kTwoLevel = layout_of(kFormat).two_level;
  static constexpr bool kHasMinimum = layout_of(kFormat).has_minimum;
  static constexpr Table kTable = layout_of(kFormat).table;
  static constexpr int kScaleBytes = layout_of(kFormat).scale_bytes();
  static constexpr int kRunBytes = int(layout_of(kFormat).run_bytes()), kHalfBytes = kRunBytes / 2;
  static constexpr int kScales = 512 * kBits, kFactors = kScales + 128 * kScaleBytes;
  static constexpr int kFactorBytes = layout_of(kFormat).header_bytes() / 16;  // for each g
  // A code that has a zero is stored as the top bits of a signed byte, which subtracts the zero for
  // free. Its dot products are then too large by this power of two.
  static constexpr int kShift = kZero && kTable == Table::None ? 8 - kBits : 0;

  // Offsets of a lane's words of codes, and of the words of scales that the four lanes of a g
  // share. A block's scales are [step or part, minimum or part][o].
  static DEVICE int code_word(int lane, int word) {
    return (word / 4 * 32 + lane) * 16 + word % 4 * 4;
  }
  static DEVICE int scale_word(int g, int word) {
    return kScales + (word / 4 * 8 + g) * 16 + word % 4 * 4;
  }

  // A code is split into fields of 8, 4, 2 and 1 bits, so that none straddles a byte. Calls
  // visit(word, shift, lowest bit of the code, mask) for each field of a register of the run.
  template <class Visit>
  static DEVICE void for_fields(int index, Visit visit) {
    int low = 0;
#pragma unroll
    for (int width = 8; width > 0; width /= 2) {
      if (!(kBits & width)) continue;
      int per_word = 8 / width;
      visit(4 * low + index / per_word, index % per_word * width, low,
            ((1u << width) - 1) * 0x01010101u);
      low += width;
    }
  }

  static constexpr uint32_t levels(int first) {
    uint32_t bytes = 0;
    for (int i = 0; i < 4; ++i) bytes |= uint32_t(level_of(kTable, first + i) & 255) << 8 * i;
    return bytes;
  }

  // Register `index` of the run, as four signed bytes. Codes that index a table lie side by side,
  // as the selector of permute_bytes.
  template <class Word>
  static DEVICE uint32_t codes(int index, Word word) {
    if constexpr (kTable != Table::None) {
      constexpr uint32_t k0 = levels(0), k4 = levels(4), k8 = levels(8), k12 = levels(12);
      uint32_t both = word(index / 2), within = (both & 0x77777777u) >> index % 2 * 16;
      uint32_t side = (0x32103210u | (both >> 1 & 0x44444444u)) >> index % 2 * 16;
      return permute_bytes(permute_bytes(k0, k4, within), permute_bytes(k8, k12, within), side);
    }
    uint32_t bytes = 0;
    for_fields(index, [&](int at, int shift, int low, uint32_t mask) {
      int up = low + kShift;
      bytes |= (up > shift ? word(at) << (up - shift) : word(at) >> (shift - up)) & mask << up;
    });
    return bytes;
  }

  // Byte `index` of `word`, less `zero`, times a factor. The product is exact. One fused operation
  // gives it, but always as +0 where it is zero. That cannot change a sum that is not zero itself.
  template <bool kSignedZero>
  static DEVICE float multiple(uint32_t word, int index, float zero, float factor) {
    float biased = as_float(permute_bytes(word, 0x47000000u, 0x7404 + 16 * index));  // 2^15 + byte
    float bias = 0x1p15f + zero;
    return kSignedZero ? (biased - bias) * factor : fmaf(biased, factor, -bias * factor);
  }

  // `factors` are the run's, for the same output.
  template <bool kSignedZero, class Word>
  static DEVICE Scale scale(int block, int part, int o, Scale factors, Word word) {
    int at = 2 * kScaleBytes * block;
    if constexpr (kTable == Table::Fp4) {
      return {as_float((word(at / 4) >> 8 * (at % 4 + o) & 255) << 23), 0};
    } else if constexpr (!kTwoLevel) {
      return {from_half(uint16_t(word(at / 4) >> 16 * o)),
              kHasMinimum ? from_half(uint16_t(word(at / 4 + 1) >> 16 * o)) : 0};
    } else if constexpr (!kHasMinimum) {  // signed multiples, stored plus 128
      return {multiple<kSignedZero>(word(at / 4), at % 4 + 2 * part + o, 128, factors.step), 0};
    } else if constexpr (kParts == 1) {
      return {multiple<kSignedZero>(word(block), o, 0, factors.step),
              multiple<kSignedZero>(word(block), 2 + o, 0, factors.minimum)};
    } else {
      return {
          multiple<kSignedZero>(word(block) & 0x0f0f0f0fu, 2 * part + o, 0, factors.step),
          multiple<kSignedZero>(word(block) >> 4 & 0x0f0f0f0fu, 2 * part + o, 0, factors.minimum)};
    }
  }

  static DEVICE Scale factors(const uint8_t* half, int g, int o) {
    if constexpr (!kTwoLevel) return {};
    const uint8_t* own = half + kFactors + g * kFactorBytes;
    uint2 words = kHasMinimum ? load<uint2>(own) : uint2{load<uint32_t>(own), 0};
    return {from_half(uint16_t(words.x >> 16 * o)), from_half(uint16_t(words.y >> 16 * o))};
  }
};

}  // namespace leadout
