// Reads the quantized blocks of GGUF files, as ggml defines them, without changing a value.
#pragma once

#include <cstring>

#include "shared/layout.h"

namespace leadout {

// kBlock weights of one row, in the terms of our Layout.
struct StoredBlock {
  uint8_t codes[kBlock];
  uint16_t factors[2] = {};   // f16: the scale's and the minimum's
  uint8_t multiples[2] = {};  // in two-level formats: of the factors, or for each half

  bool is_finite() const {
    return (factors[0] & 0x7c00) != 0x7c00 && (factors[1] & 0x7c00) != 0x7c00;
  }
};

// Bytes for `inputs` weights, or 0 if they make no whole number of the format's blocks.
inline size_t stored_row_bytes(Format format, int inputs) {
  Layout layout = layout_of(format);
  if (!layout.integer()) return size_t(inputs) * layout.bits / 8;
  int weights = layout.two_level ? kRun * kBlock : kBlock;
  int scale_bytes = !layout.two_level          ? layout.scale_bytes()
                    : format == Format::Q6_K   ? 18
                    : format == Format::Q3_K   ? 14
                    : format == Format::Q2_K   ? 20
                    : format == Format::IQ4_XS ? 8
                                               : 16;
  return inputs % weights ? 0
                          : size_t(inputs / weights) * (weights * layout.bits / 8 + scale_bytes);
}

inline void read_nibbles(const uint8_t* from, StoredBlock& block) {
  for (int i = 0; i < 16; ++i) block.codes[i] = from[i] & 15, block.codes[16 + i] = from[i] >> 4;
}

// Factors, then the fifth bits if any, then the codes.
inline void read_plain_block(Layout layout, const uint8_t* from, StoredBlock& block) {
  int factor_bytes = layout.has_minimum ? 4 : 2;
  std::memcpy(block.factors, from, factor_bytes);
  from += factor_bytes;
  if (layout.bits == 8) {
    for (int i = 0; i < kBlock; ++i) block.codes[i] = from[i] ^ 0x80;
    return;
  }
  read_nibbles(from + (layout.bits == 5 ? 4 : 0), block);
  if (layout.bits == 5)
    for (int i = 0; i < kBlock; ++i) block.codes[i] |= (from[i / 8] >> i % 8 & 1) << 4;
}

// Q4_K and Q5_K: factors, twelve bytes of six-bit multiples, the fifth bits if any, the nibbles.
inline void read_k_block(Layout layout, const uint8_t* from, int part, StoredBlock& block) {
  std::memcpy(block.factors, from, 4);
  block.factors[1] ^= 0x8000;  // GGUF subtracts this minimum
  const uint8_t* sixes = from + 4;
  for (int which = 0; which < 2; ++which) {
    uint8_t first = sixes[4 * which + part % 4];
    block.multiples[which] =
        part < 4 ? first & 63 : (sixes[4 + part] >> 4 * which & 15) | (first >> 6) << 4;
  }
  const uint8_t* nibbles = from + (layout.bits == 5 ? 48 : 16) + part / 2 * 32;
  for (int i = 0; i < kBlock; ++i) block.codes[i] = nibbles[i] >> part % 2 * 4 & 15;
  if (layout.bits == 5)
    for (int i = 0; i < kBlock; ++i) block.codes[i] |= (from[16 + i] >> part & 1) << 4;
}

// Q6_K: the nibbles, the top two bits, sixteen signed multiples, the factor.
inline void read_q6_k_block(const uint8_t* from, int part, StoredBlock& block) {
  const uint8_t* nibbles = from + part / 4 * 64 + part % 2 * 32;
  const uint8_t* tops = from + 128 + part / 4 * 32;
  for (int i = 0; i < kBlock; ++i)
    block.codes[i] = (nibbles[i] >> part % 4 / 2 * 4 & 15) | (tops[i] >> part % 4 * 2 & 3) << 4;
  std::memcpy(block.multiples, from + 192 + 2 * part, 2);
  std::memcpy(block.factors, from + 208, 2);
}

// Q3_K: the top bits, the low two bits, sixteen six-bit multiples with a zero of 32, the factor.
inline void read_q3_k_block(const uint8_t* from, int part, StoredBlock& block) {
  const uint8_t *lows = from + 32 + part / 4 * 32, *sixes = from + 96;
  for (int i = 0; i < kBlock; ++i)
    block.codes[i] = (lows[i] >> part % 4 * 2 & 3) | (from[i] >> part & 1) << 2;
  for (int half = 0, at = 2 * part; half < 2; ++half, ++at)
    block.multiples[half] =
        ((sixes[at % 8] >> at / 8 * 4 & 15) | (sixes[8 + at % 4] >> at / 4 * 2 & 3) << 4) - 32;
  std::memcpy(block.factors, from + 108, 2);
}

// Q2_K: sixteen bytes that each hold the scale's and the minimum's multiple, the codes, the
// factors.
inline void read_q2_k_block(const uint8_t* from, int part, StoredBlock& block) {
  std::memcpy(block.multiples, from + 2 * part, 2);
  for (int i = 0; i < kBlock; ++i)
    block.codes[i] = from[16 + part / 4 * 32 + i] >> part % 4 * 2 & 3;
  std::memcpy(block.factors, from + 80, 4);
  block.factors[1] ^= 0x8000;  // GGUF subtracts this minimum
}

// IQ4_XS: the factor, eight six-bit multiples with a zero of 32 (top bits first), the nibbles.
inline void read_iq4_xs_block(const uint8_t* from, int part, StoredBlock& block) {
  std::memcpy(block.factors, from, 2);
  int top = from[2 + part / 4] >> part % 4 * 2 & 3, low = from[4 + part / 2] >> part % 2 * 4 & 15;
  block.multiples[0] = (top << 4 | low) - 32;
  read_nibbles(from + 8 + 16 * part, block);
}

// MXFP4: an exponent, then the nibbles. Our levels are doubled, so the exponent goes down by one.
// The two lowest exponents, which mark empty blocks, become a scale of zero instead of a subnormal.
inline void read_mxfp4_block(const uint8_t* from, StoredBlock& block) {
  block.multiples[0] = from[0] ? from[0] - 1 : 0;
  if (from[0] > 252) block.factors[0] = 0x7c00;  // NaN, or so large that a weight overflows
  read_nibbles(from + 1, block);
}

inline StoredBlock read_stored_block(Format format, const uint8_t* row, int index) {
  Layout layout = layout_of(format);
  int part = layout.two_level ? index % kRun : 0;
  const uint8_t* from = row + stored_row_bytes(format, (index - part) * kBlock);
  StoredBlock block;
  format == Format::Q6_K     ? read_q6_k_block(from, part, block)
  : format == Format::Q3_K   ? read_q3_k_block(from, part, block)
  : format == Format::Q2_K   ? read_q2_k_block(from, part, block)
  : format == Format::IQ4_XS ? read_iq4_xs_block(from, part, block)
  : format == Format::MXFP4  ? read_mxfp4_block(from, block)
  : layout.two_level         ? read_k_block(layout, from, part, block)
                             : read_plain_block(layout, from, block);
  return block;
}

}  // namespace leadout
