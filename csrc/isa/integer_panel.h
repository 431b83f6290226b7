// Rows times one panel of integer weights. A block's sum is exact, and blocks are added in order.
#pragma once

#include "simd.h"

namespace leadout {
namespace {

// A vector of outputs of one block, from output j, unpacked into registers.
template <Format kFormat>
struct IntegerBlock {
  static constexpr Layout kLayout = layout_of(kFormat);
  Words codes[8];
  Floats scale, second;  // `second` is the minimum, or the scale of the block's second half

  LEADOUT_INLINE void unpack(const uint8_t* header, const uint8_t* block, int j) {
    auto plane = [&](int index) { return load<Words>(block + 128 * index + 4 * j); };
#pragma GCC unroll 8
    for (int group = 0; group < 8; ++group) {
      if constexpr (kLayout.bits == 8) {
        codes[group] = plane(group);
      } else {
        codes[group] = plane(group / 2) >> (group % 2 * 4) & 0x0f0f0f0fu;
        if constexpr (kLayout.bits > 4) {
          constexpr int kExtra = kLayout.bits - 4;
          int at = group * kExtra % 8;
          Words high = plane(4 + group * kExtra / 8);
          high = at < 4 ? high << (4 - at) : high >> (at - 4);
          codes[group] |= high & (kExtra == 1 ? 0x10101010u : 0x30303030u);
        }
      }
    }
    const uint8_t* scales = block + kLayout.code_bytes();
    if constexpr (kLayout.two_level) {
      constexpr bool kSplit = kLayout.split_scales();
      scale = load_halves(header + 2 * j) * load_bytes<kSplit>(scales + j);
      second =
          load_halves(header + (kSplit ? 0 : 64) + 2 * j) * load_bytes<kSplit>(scales + 32 + j);
    } else {
      scale = load_halves(scales + 2 * j);
      second = kLayout.has_minimum ? load_halves(scales + 64 + 2 * j) : Floats{};
    }
  }

  LEADOUT_INLINE Floats add_product(const QuantizedBlock& in, Floats sum) const {
    constexpr int kBits = kLayout.bits;
    if constexpr (kLayout.split_scales()) {
      Ints first = dot<kBits, 4>(codes, in.codes, in.half_zero_terms[0]);
      Ints last = dot<kBits, 4>(codes + 4, in.codes + 16, in.half_zero_terms[1]);
      return fma(fma(to_floats(last), second, to_floats(first) * scale), splat(in.scale), sum);
    } else {
      int32_t zero_term = kLayout.zero ? in.zero_terms[least(kBits - 4, 3)] : 0;
      sum = fma(to_floats(dot<kBits, 8>(codes, in.codes, zero_term)), scale * in.scale, sum);
      return kLayout.has_minimum ? fma(second, splat(in.total), sum) : sum;
    }
  }

  LEADOUT_INLINE float weight(int input, int lane) const {
    int code = int(codes[input / 4][lane] >> (input % 4 * 8) & 0xff) - kLayout.zero;
    if (kLayout.split_scales()) return (input < 16 ? scale : second)[lane] * float(code);
    return scale[lane] * float(code) + second[lane];
  }
};

// One run of blocks. `in` is [block][row], and `sums` is [row][kBlock], added to.
template <Format kFormat>
void multiply_integer_panel(const uint8_t* run, int blocks, const QuantizedBlock* in, int rows,
                            float* sums, const uint8_t* ahead) {
  constexpr Layout kLayout = layout_of(kFormat);
  constexpr int kVectors = kSums >= 24 ? 2 : 1;  // two share their broadcasts, if registers allow
  constexpr int kPasses = kPanelVectors / kVectors;
  constexpr int kLines = (int(kLayout.run_bytes()) / 64 + kRun * kPasses - 1) / (kRun * kPasses);
  const uint8_t* block = run + kLayout.header_bytes();
  for (; blocks > 0; --blocks, block += kLayout.block_bytes(), in += rows) {
    for (int j = 0; j < kBlock; j += kVectors * kLanes) {
#pragma GCC unroll 32
      for (int line = 0; line < kLines; ++line, ahead += 64) prefetch(ahead);
      IntegerBlock<kFormat> weights[kVectors];
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) weights[v].unpack(run, block, j + v * kLanes);
      for (int row = 0; row < rows; ++row) {
        float* out = sums + row * kBlock + j;
        Floats updated[kVectors];
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v)
          updated[v] = weights[v].add_product(in[row], load<Floats>(out + v * kLanes));
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v) store(out + v * kLanes, updated[v]);
      }
    }
  }
}

}  // namespace
}  // namespace leadout
