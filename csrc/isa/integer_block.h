// The codes and scales of one block of integer weights, a vector of outputs at a time.
#pragma once

#include "../shared/levels.h"
#include "../shared/planes.h"
#include "simd.h"

namespace leadout {
namespace {

// Only VNNI multiplies unsigned bytes of any size by signed ones. Elsewhere the zero comes off
// eight-bit codes as they are read.
LEADOUT_INLINE constexpr bool has_signed_codes([[maybe_unused]] Layout layout) {
#if defined(LEADOUT_MADDUBS) || defined(LEADOUT_NEON)
  return layout.code_bits() == 8;
#else
  return false;
#endif
}

struct CodeTable {
  uint8_t codes[16] = {};

  constexpr explicit CodeTable(Layout layout) {
    for (int i = 0; i < 16; ++i)
      codes[i] = uint8_t(level_of(layout.table, i) + (has_signed_codes(layout) ? 0 : layout.zero));
  }
};

struct Scale {
  Floats step, minimum;
};

// The second-level scales of a run, widened once for all its blocks.
template <Format kFormat>
struct RunFactors {
  Scale each[kPanelVectors];

  LEADOUT_INLINE explicit RunFactors(const uint8_t* header) {
    constexpr Layout kLayout = layout_of(kFormat);
    if constexpr (kLayout.two_level) {
#pragma GCC unroll 8
      for (int v = 0; v < kPanelVectors; ++v) {
        each[v].step = load_halves(header + 2 * v * kLanes);
        if (kLayout.has_minimum) each[v].minimum = load_halves(header + 2 * (kBlock + v * kLanes));
      }
    }
  }
};

// Reads a block where it lies. Its vectors of outputs are numbered from `first`.
template <Format kFormat>
struct PackedBlock {
  static constexpr Layout kLayout = layout_of(kFormat);
  static constexpr CodeTable kTable{kLayout};
  const RunFactors<kFormat>& factors;
  const uint8_t* data;
  int first;

  LEADOUT_INLINE PackedBlock(const RunFactors<kFormat>& own, const uint8_t* run, int index,
                             int vector)
      : factors(own),
        data(run + kLayout.header_bytes() + index * kLayout.block_bytes()),
        first(vector) {}

  LEADOUT_INLINE Words codes(int vector, int group) const {
    Words stored = read_group<kLayout.bits, Words>(data + 4 * (first + vector) * kLanes, group);
    if (kLayout.table != Table::None) return look_up(kTable.codes, stored);
    return has_signed_codes(kLayout) ? stored ^ 0x80808080u : stored;
  }

  LEADOUT_INLINE Scale scale(int vector, int part) const {
    const uint8_t* scales = data + kLayout.code_bytes();
    int j = (first + vector) * kLanes;
    if constexpr (kLayout.table == Table::Fp4) {
      return {Floats(load_bytes<false>(scales + j) << 23), Floats{}};
    } else if constexpr (!kLayout.two_level) {
      return {load_halves(scales + 2 * j),
              kLayout.has_minimum ? load_halves(scales + 2 * (kBlock + j)) : Floats{}};
    } else {
      const Scale& factor = factors.each[first + vector];
      Ints step = load_bytes<!kLayout.has_minimum>(scales + part * kBlock + j);
      if (!kLayout.has_minimum) return {factor.step * to_floats(step), Floats{}};
      Ints minimum = kLayout.parts == 2 ? step >> 4 : load_bytes<false>(scales + kBlock + j);
      if (kLayout.parts == 2) step &= 15;
      return {factor.step * to_floats(step), factor.minimum * to_floats(minimum)};
    }
  }

  LEADOUT_INLINE void read_weights(int lane, float* to) const {
    for (int group = 0; group < kGroups; ++group) {
      Scale own = scale(0, group * kLayout.parts / kGroups);
      uint32_t four = codes(0, group)[lane];
      for (int i = 0; i < 4; ++i, four >>= 8) {
        int code = has_signed_codes(kLayout) ? int8_t(four) : uint8_t(four) - kLayout.zero;
        float weight = own.step[lane] * float(code);
        *to++ = kLayout.parts == 2 && !kLayout.has_minimum ? weight : weight + own.minimum[lane];
      }
    }
  }
};

// The vectors of a block that one tile spans, unpacked by the first tile for those that follow.
template <Format kFormat, int kVectors>
struct UnpackedBlock {
  Words codes[kGroups][kVectors];
  Scale scales[layout_of(kFormat).parts][kVectors];
};

template <Format kFormat, int kVectors>
struct UnpackedView {
  const UnpackedBlock<kFormat, kVectors>& kept;

  LEADOUT_INLINE Words codes(int vector, int group) const { return kept.codes[group][vector]; }
  LEADOUT_INLINE Scale scale(int vector, int part) const { return kept.scales[part][vector]; }
};

// Reads a packed block, and keeps what it reads.
template <Format kFormat, int kVectors>
struct UnpackingBlock {
  PackedBlock<kFormat> packed;
  UnpackedBlock<kFormat, kVectors>& kept;

  LEADOUT_INLINE Words codes(int vector, int group) const {
    Words read = packed.codes(vector, group);
    kept.codes[group][vector] = read;
#if defined(LEADOUT_I8MM)
    // The matrix instruction takes eight inputs of two outputs, not four inputs of four.
    if (group % 2) {
      Words before = kept.codes[group - 1][vector];
      kept.codes[group - 1][vector] = vzip1q_u32(before, read);
      kept.codes[group][vector] = vzip2q_u32(before, read);
    }
#endif
    return read;
  }

  LEADOUT_INLINE Scale scale(int vector, int part) const {
    Scale read = packed.scale(vector, part);
    kept.scales[part][vector].step = read.step;
    if (layout_of(kFormat).has_minimum) kept.scales[part][vector].minimum = read.minimum;
    return read;
  }
};

}  // namespace
}  // namespace leadout
