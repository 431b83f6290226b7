// Reads the quantized blocks of GGUF files, as ggml defines them, without changing a value.
#pragma once

#include <cstring>

#include "layout.h"

namespace leadout {

// kBlock weights of one row, in the terms of our Layout.
struct StoredBlock {
  uint8_t codes[kBlock];
  uint16_t factors[2] = {};   // f16: the scale's and the minimum's
  uint8_t multiples[2] = {};  // in two-level formats: of the factors, or for each half
};

// Bytes for `inputs` weights, or 0 if they make no whole number of the format's blocks.
inline size_t stored_row_bytes(Format format, int inputs) {
  Layout layout = layout_of(format);
  if (!layout.integer()) return size_t(inputs) * layout.bits / 8;
  int weights = layout.two_level ? kRun * kBlock : kBlock;
  int scale_bytes =
      layout.two_level ? (layout.has_minimum ? 16 : 18) : (layout.has_minimum ? 4 : 2);
  return inputs % weights ? 0
                          : size_t(inputs / weights) * (weights * layout.bits / 8 + scale_bytes);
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
  const uint8_t* nibbles = from + (layout.bits == 5 ? 4 : 0);
  for (int i = 0; i < 16; ++i)
    block.codes[i] = nibbles[i] & 15, block.codes[16 + i] = nibbles[i] >> 4;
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

inline StoredBlock read_stored_block(Format format, const uint8_t* row, int index) {
  Layout layout = layout_of(format);
  StoredBlock block;
  if (!layout.two_level) {
    read_plain_block(layout, row + stored_row_bytes(format, index * kBlock), block);
    return block;
  }
  const uint8_t* run = row + stored_row_bytes(format, index / kRun * kRun * kBlock);
  layout.has_minimum ? read_k_block(layout, run, index % kRun, block)
                     : read_q6_k_block(run, index % kRun, block);
  return block;
}

}  // namespace leadout
