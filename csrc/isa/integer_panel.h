// Rows times one panel of integer weights. A block's sum is exact, and blocks are added in order.
#pragma once

#include "prefetch.h"
#include "simd.h"

namespace leadout {
namespace {

// A vector of outputs of one block, from output j, unpacked into registers.
template <Format kFormat>
struct IntegerBlock {
  static constexpr Layout kLayout = layout_of(kFormat);
  Words codes[8];
  Floats scale, second;  // `second` is the minimum, or the scale of the block's second half

  LEADOUT_INLINE static Words read_codes(const uint8_t* block, int j, int group) {
    auto plane = [&](int index) { return load<Words>(block + 128 * index + 4 * j); };
    if constexpr (kLayout.bits == 8) return plane(group);
    Words codes = plane(group / 2) >> (group % 2 * 4) & 0x0f0f0f0fu;
    if constexpr (kLayout.bits == 5 || kLayout.bits == 6) {
      constexpr int kExtra = kLayout.bits - 4;
      int at = group * kExtra % 8;
      Words high = plane(4 + group * kExtra / 8);
      high = at < 4 ? high << (4 - at) : high >> (at - 4);
      codes |= high & (kExtra == 1 ? 0x10101010u : 0x30303030u);
    }
    return codes;
  }

  LEADOUT_INLINE void unpack(const uint8_t* header, const uint8_t* block, int j) {
#pragma GCC unroll 8
    for (int group = 0; group < 8; ++group) codes[group] = read_codes(block, j, group);
    read_scales(header, block, j);
  }

  LEADOUT_INLINE void read_scales(const uint8_t* header, const uint8_t* block, int j) {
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

  // Adds the dot product of this block, or of one half of it, to a row's sums.
  LEADOUT_INLINE Floats add(Floats sums, Ints dot, const QuantizedBlock& row, int half) const {
    sums = fma(to_floats(dot), (half ? second : scale) * row.scale, sums);
    return kLayout.has_minimum ? fma(second, splat(row.total), sums) : sums;
  }

  LEADOUT_INLINE float weight(int input, int lane) const {
    int code = int(codes[input / 4][lane] >> (input % 4 * 8) & 0xff) - kLayout.zero;
    if (kLayout.split_scales()) return (input < 16 ? scale : second)[lane] * float(code);
    return scale[lane] * float(code) + second[lane];
  }
};

// Two vectors of outputs share their broadcasts, and several rows hide the latency of a dot
// product, where the registers allow.
constexpr int kIntegerVectors = kSums >= 24 ? 2 : 1;
#if defined(LEADOUT_AVXVNNI)
constexpr int kIntegerRows = 4;
#else
constexpr int kIntegerRows = kSums >= 24 ? 4 : 1;
#endif

template <Format kFormat, int kRows>
LEADOUT_INLINE void integer_tile(const IntegerBlock<kFormat>* weights, const QuantizedBlock* in,
                                 float* sums) {
  constexpr Layout kLayout = layout_of(kFormat);
  constexpr int kParts = kLayout.split_scales() ? 2 : 1, kCells = kRows * kIntegerVectors;
#pragma GCC unroll 2
  for (int part = 0; part < kParts; ++part) {
    Dot<kLayout.bits> dots[kCells];
#pragma GCC unroll 8
    for (int cell = 0; cell < kCells; ++cell) {
      const QuantizedBlock& row = in[cell / kIntegerVectors];
      dots[cell].start(kParts == 2    ? row.half_zero_terms[part]
                       : kLayout.zero ? row.zero_terms[least(kLayout.bits - 4, 3)]
                                      : 0);
    }
#pragma GCC unroll 8
    for (int step = 0; step < 8 / kParts; ++step) {
      int group = 4 * part + step;
#pragma GCC unroll 8
      for (int cell = 0; cell < kCells; ++cell)
        dots[cell].add(group, weights[cell % kIntegerVectors].codes[group],
                       Ints{} + load<int32_t>(in[cell / kIntegerVectors].codes + 4 * group));
    }
    Floats updated[kCells];
    auto at = [&](int cell) {
      return sums + cell / kIntegerVectors * kBlock + cell % kIntegerVectors * kLanes;
    };
#pragma GCC unroll 8
    for (int cell = 0; cell < kCells; ++cell) {
      updated[cell] = weights[cell % kIntegerVectors].add(load<Floats>(at(cell)), dots[cell].sum,
                                                          in[cell / kIntegerVectors], part);
    }
#pragma GCC unroll 8
    for (int cell = 0; cell < kCells; ++cell) store(at(cell), updated[cell]);
  }
}

// One run of blocks. `in` is [block][row], and `sums` is [row][kBlock], added to.
template <Format kFormat, class Prefetcher>
[[gnu::noinline]] void multiply_integer_panel(const uint8_t* run, int blocks,
                                              const QuantizedBlock* in, int rows, float* sums,
                                              Prefetcher& shared) {
  constexpr Layout kLayout = layout_of(kFormat);
  const uint8_t* block = run + kLayout.header_bytes();
  Prefetcher prefetcher = shared;
  fetch_next(prefetcher, kLayout.header_bytes());
  for (; blocks > 0; --blocks, block += kLayout.block_bytes(), in += rows) {
    fetch_next(prefetcher, kLayout.block_bytes());
    for (int j = 0; j < kBlock; j += kIntegerVectors * kLanes) {
      IntegerBlock<kFormat> weights[kIntegerVectors];
#pragma GCC unroll 2
      for (int v = 0; v < kIntegerVectors; ++v) weights[v].unpack(run, block, j + v * kLanes);
      int row = 0;
      if constexpr (kIntegerRows == 4) {
        for (; row + 4 <= rows; row += 4)
          integer_tile<kFormat, 4>(weights, in + row, sums + row * kBlock + j);
        if (rows & 2)
          integer_tile<kFormat, 2>(weights, in + row, sums + row * kBlock + j), row += 2;
      }
      for (; row < rows; ++row)
        integer_tile<kFormat, 1>(weights, in + row, sums + row * kBlock + j);
    }
  }
  shared = prefetcher;
}

}  // namespace
}  // namespace leadout
