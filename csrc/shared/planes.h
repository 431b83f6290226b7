// How the codes of an integer block are spread over its planes.
//
// A plane is one 32-bit word for each output. Group g is inputs 4g to 4g + 3, a byte each, and is
// read as the XOR of up to three shifted planes, masked to `bits` bits of each byte. A shifted
// plane also brings in bits of earlier groups. The writer cancels those, so that the reader needs
// one mask for a group, not one for each piece. That halves the instructions that unpack five and
// six bits.
#pragma once

#include "layout.h"

namespace leadout {

constexpr int kGroups = kBlock / 4;
constexpr int kPlaneBytes = 4 * kBlock;

// `plane >> shift` supplies the bits `mask` of a code. An unused piece has no mask.
struct Piece {
  int plane, shift;
  uint32_t mask;
};

struct Pieces {
  Piece each[3];
};

LEADOUT_INLINE constexpr Pieces pieces_of(int bits, int group) {
  if (bits == 6) {
    int first = group / 4 * 3;
    if (group % 4 < 3) return {{{first + group % 4, 0, 63}}};
    return {{{first, 2, 48}, {first + 1, 4, 12}, {first + 2, 6, 3}}};
  }
  if (bits == 5) {
    if (group < 5) return {{{group, 0, 31}}};
    if (group < 7) return {{{2 * (group - 5), 5, 7}, {2 * (group - 5) + 1, 2, 24}}};
    return {{{4, 5, 7}, {1, 4, 8}, {3, 3, 16}}};
  }
  if (bits == 3) {
    if (group < 6) return {{{group / 2, group % 2 * 3, 7}}};
    return {{{group - 6, 6, 3}, {2, group - 2, 4}}};
  }
  return {{{group * bits / 8, group * bits % 8, (1u << bits) - 1}}};
}

// One group's codes, for as many outputs as a Word holds. `planes` points at the first of them.
template <int kBits, class Word>
LEADOUT_INLINE Word read_group(const uint8_t* planes, int group) {
  Pieces pieces = pieces_of(kBits, group);
  Word codes{};
#pragma GCC unroll 3
  for (int i = 0; i < 3; ++i) {
    if (!pieces.each[i].mask) break;
    Word plane;
    __builtin_memcpy(&plane, planes + kPlaneBytes * pieces.each[i].plane, sizeof plane);
    codes ^= plane >> pieces.each[i].shift;
  }
  return codes & ((1u << kBits) - 1) * 0x01010101u;
}

// `codes` is [group][output].
template <int kBits>
void write_planes(const uint32_t (&codes)[kGroups][kBlock], uint8_t* to) {
  uint32_t planes[kBits][kBlock] = {};
#pragma GCC unroll 8
  for (int group = 0; group < kGroups; ++group) {
    Pieces pieces = pieces_of(kBits, group);
    for (int output = 0; output < kBlock; ++output) {
      const auto* own = reinterpret_cast<const uint8_t*>(planes) + 4 * output;
      uint32_t missing = codes[group][output] ^ read_group<kBits, uint32_t>(own, group);
#pragma GCC unroll 3
      for (Piece piece : pieces.each)
        planes[piece.plane][output] |= (missing & piece.mask * 0x01010101u) << piece.shift;
    }
  }
  __builtin_memcpy(to, planes, sizeof planes);
}

}  // namespace leadout
