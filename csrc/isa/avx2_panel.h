// The sums of integer_panel.h, in the order that suits AVX2 without VNNI. Sixteen registers cannot
// hold two vectors' unpacked blocks, so these tiles hold the sums and unpack one group at a time.
// That halves the broadcasts, and on Zen 3 saves a quarter of a pass of two to five rows.
#pragma once

#include "integer_panel.h"

namespace leadout {
namespace {

// Five and six bits take too long to unpack again for every tile.
constexpr bool has_avx2_tiles([[maybe_unused]] Format format) {
#if defined(LEADOUT_AVX2) && !defined(LEADOUT_AVXVNNI)
  return layout_of(format).bits == 4 || layout_of(format).bits == 8;
#else
  return false;
#endif
}

// One run of blocks, with the arguments of multiply_integer_panel.
template <Format kFormat>
void multiply_avx2_panel(const uint8_t* run, int blocks, const QuantizedBlock* in, int rows,
                         float* sums, Along& prefetcher);

#if defined(LEADOUT_AVX2) && !defined(LEADOUT_AVXVNNI)
constexpr int avx2_tile_rows(Format format) { return layout_of(format).bits == 8 ? 4 : 5; }

// Two vectors of outputs from output j, over one block.
template <Format kFormat, int kRows>
LEADOUT_INLINE void avx2_tile(const uint8_t* run, const uint8_t* block, int j,
                              const QuantizedBlock* in, float* sums) {
  constexpr Layout kLayout = layout_of(kFormat);
  Dot<kLayout.bits> dots[kRows][2];
#pragma GCC unroll 10
  for (int cell = 0; cell < 2 * kRows; ++cell) dots[cell / 2][cell % 2].start(0);
#pragma GCC unroll 8
  for (int group = 0; group < 8; ++group) {
    Words codes[] = {IntegerBlock<kFormat>::read_codes(block, j, group),
                     IntegerBlock<kFormat>::read_codes(block, j + kLanes, group)};
#pragma GCC unroll 5
    for (int r = 0; r < kRows; ++r) {
      Ints four = Ints{} + load<int32_t>(in[r].codes + 4 * group);
#pragma GCC unroll 2
      for (int v = 0; v < 2; ++v) {
        dots[r][v].add(group, codes[v], four);
        // Left alone, the compiler makes all the products before it adds any, and spills them.
        if (kLayout.bits == 8 || group == 7) {
          asm volatile("" : "+x"(dots[r][v].sum));
        } else {
          asm volatile("" : "+x"(dots[r][v].pairs));
        }
      }
    }
    asm volatile("" ::: "memory");  // nor may it keep a plane or a broadcast for later
  }
  IntegerBlock<kFormat> weights[2];
  weights[0].read_scales(run, block, j), weights[1].read_scales(run, block, j + kLanes);
#pragma GCC unroll 5
  for (int r = 0; r < kRows; ++r) {
    int32_t zero_term = kLayout.bits == 4 && kLayout.zero ? in[r].zero_terms[0] : 0;
#pragma GCC unroll 2
    for (int v = 0; v < 2; ++v) {
      float* at = sums + r * kBlock + j + v * kLanes;
      store(at, weights[v].add(load<Floats>(at), dots[r][v].sum + zero_term, in[r], 0));
    }
  }
}

// kRows of the `rows`, over the whole run.
template <Format kFormat, int kRows>
[[gnu::noinline]] void avx2_strip(const uint8_t* run, int blocks, const QuantizedBlock* in,
                                  int rows, float* sums, Along::Cursor& shared) {
  constexpr Layout kLayout = layout_of(kFormat);
  constexpr int kLines = kLayout.block_bytes() / 64;
  const uint8_t* block = run + kLayout.header_bytes();
  Along::Cursor ahead = shared;
  for (int i = 0; i < kLayout.header_bytes(); i += 64) ahead.fetch();
  for (; blocks > 0; --blocks, block += kLayout.block_bytes(), in += rows) {
#pragma GCC unroll 9
    for (int line = 0; line < kLines - kLines / 2; ++line) ahead.fetch();
    avx2_tile<kFormat, kRows>(run, block, 0, in, sums);
#pragma GCC unroll 9
    for (int line = 0; line < kLines / 2; ++line) ahead.fetch();
    avx2_tile<kFormat, kRows>(run, block, 2 * kLanes, in, sums);
  }
  shared = ahead;
}

template <Format kFormat>
void multiply_avx2_panel(const uint8_t* run, int blocks, const QuantizedBlock* in, int rows,
                         float* sums, Along& prefetcher) {
  constexpr Layout kLayout = layout_of(kFormat);
  int strips = (rows + avx2_tile_rows(kFormat) - 1) / avx2_tile_rows(kFormat);
  // Every strip prefetches its share, so memory stays busy under the arithmetic.
  auto ahead = prefetcher.lines(0, (64 + strips - 1) / strips);
  prefetcher.position += kLayout.header_bytes() + blocks * kLayout.block_bytes();
  for (int row = 0; strips > 0; --strips) {
    int count = (rows - row + strips - 1) / strips;
    with_count<avx2_tile_rows(kFormat)>(count, [&]<int kRows>() {
      avx2_strip<kFormat, kRows>(run, blocks, in + row, rows, sums + row * kBlock, ahead);
    });
    row += count;
  }
}
#endif

}  // namespace
}  // namespace leadout
