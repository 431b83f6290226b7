// Products with a block of float weights, which lies as on the CPU: [input][32 outputs]. Pages of
// keys and values have that layout too. Each sum is one chain over the inputs, so tensor cores
// cannot help.
#pragma once

#include "arithmetic.h"
#include "shared/layout.h"

namespace leadout {

template <Format kFormat>
struct FloatWeights {
  static constexpr int kBlockBytes = layout_of(kFormat).block_bytes();

  // The output whose sums this lane holds.
  static DEVICE int column() {
    if (kFormat == Format::F32) return lane();
    int place = lane() % 4 * 8 + lane() / 4;
    return kFormat == Format::BF16 ? place / 2 + place % 2 * 16 : place;
  }

  static DEVICE float widen(uint32_t word, int half) {
    if (kFormat == Format::BF16) return as_float(half ? word & 0xffff0000u : word << 16);
    return from_half(uint16_t(word >> 16 * half));
  }

  // This lane's weights for eight inputs, from shared memory.
  static DEVICE void load_eight(const uint8_t* block, int input, float (&weights)[8]) {
    if constexpr (kFormat == Format::F32) {
#pragma unroll
      for (int i = 0; i < 8; ++i) weights[i] = load<float>(block + 128 * (input + i) + 4 * lane());
    } else {
      // Rows 2 * t and 2 * t + 1 of matrix m are outputs 8 * t and on, of inputs 2 * m and 2 * m
      // + 1.
      uint4 words = load_transposed([&](int row) {
        return block + 64 * input + 64 * (row / 8 * 2 + row % 2) + 16 * (row % 8 / 2);
      });
#pragma unroll
      for (int i = 0; i < 8; ++i) weights[i] = widen(word_of(words, i / 2), i % 2);
    }
  }

  // Adds 32 inputs to the sums of some panels and rows. The strides are of bytes and of floats.
  template <int kPanels, int kRows>
  static DEVICE void multiply(const uint8_t* blocks, int panel_stride, const float* rows,
                              int row_stride, float (&sums)[kPanels][kRows]) {
#pragma unroll
    for (int input = 0; input < kBlock; input += 8) {
      float weights[kPanels][8];
#pragma unroll
      for (int p = 0; p < kPanels; ++p) load_eight(blocks + p * panel_stride, input, weights[p]);
#pragma unroll
      for (int i = 0; i < 8; i += 4) {
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          float4 x = load<float4>(rows + r * row_stride + input + i);
#pragma unroll
          for (int p = 0; p < kPanels; ++p) {
            const float* w = weights[p] + i;
            sums[p][r] =
                fmaf(w[3], x.w, fmaf(w[2], x.z, fmaf(w[1], x.y, fmaf(w[0], x.x, sums[p][r]))));
          }
        }
      }
    }
  }
};

}  // namespace leadout
