// Exact products of rows of codes with the 8-bit cache's tiles (see shared/cache_layout.h).
#pragma once

#include "../shared/cache_layout.h"
#include "simd.h"

namespace leadout {
namespace {

// Each instruction set defines:
// - CodeRow, which holds kBlock codes as it reads them: as bytes where it has a dot product of
//   bytes, and else as 16-bit numbers;
// - part_of and add_part, which multiply a group of four terms in kGroupParts instructions.
// Rows of queries are signed, and rows of weights are not.
#if defined(LEADOUT_NEON)
constexpr int kCodeBytes = 1, kRowsTogether = 8;
// A low byte is read as signed, so a code must gain this before its high byte is taken.
constexpr int kHighByteRounding = 128;
constexpr int kTileOffset = 0;

struct CodeRow {
  uint8_t bytes[kBlock];

  LEADOUT_INLINE void set(const Ints (&codes)[kPanelVectors]) {
    LEADOUT_UNROLL
    for (int v = 0; v < kPanelVectors; v += 4) {
      int16x8_t first = vuzp1q_s16(int16x8_t(codes[v]), int16x8_t(codes[v + 1]));
      int16x8_t second = vuzp1q_s16(int16x8_t(codes[v + 2]), int16x8_t(codes[v + 3]));
      store(bytes + v * kLanes, vuzp1q_s8(int8x16_t(first), int8x16_t(second)));
    }
  }
};

template <bool kSigned>
LEADOUT_INLINE Ints part_of(Ints codes, int) {
  return codes;
}

template <bool kSigned, int kGroup>
LEADOUT_INLINE Ints add_part(Ints sum, Ints codes, const uint8_t* terms, int) {
  return vdotq_laneq_s32(sum, int8x16_t(codes), load<int8x16_t>(terms), kGroup);
}
#elif (defined(LEADOUT_AVX512) || defined(LEADOUT_AVX2)) && !defined(LEADOUT_MADDUBS)
constexpr int kCodeBytes = 1, kRowsTogether = kSums / 2, kHighByteRounding = 0;
// VNNI needs one unsigned factor. So beside signed rows, a tile's codes count as this much larger.
constexpr int kTileOffset = 128;

struct CodeRow {
  uint8_t bytes[kBlock];

  LEADOUT_INLINE void set(const Ints (&codes)[kPanelVectors]) {
#if defined(LEADOUT_AVX512)
    for (int v = 0; v < kPanelVectors; ++v)
      store(bytes + v * kLanes, __builtin_convertvector(codes[v], Bytes));
#else
    // Packing works within 16-byte lanes, so a shuffle restores the order of the fours.
    auto pack = [&](int v) LEADOUT_BODY {
      return _mm256_packus_epi32(__m256i(codes[v] & 255), __m256i(codes[v + 1] & 255));
    };
    store(bytes, _mm256_permutevar8x32_epi32(_mm256_packus_epi16(pack(0), pack(2)),
                                             _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
#endif
  }
};

template <bool kSigned>
LEADOUT_INLINE Ints part_of(Ints codes, int) {
  return kSigned ? Ints(Words(codes) ^ 0x80808080u) : codes;
}

template <bool kSigned, int kGroup>
LEADOUT_INLINE Ints add_part(Ints sum, Ints codes, const uint8_t* terms, int) {
  Ints four = Ints{} + load<int32_t>(terms + 4 * kGroup);
  Ints left = kSigned ? codes : four, right = kSigned ? four : codes;
#if defined(LEADOUT_AVX512)
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(left), "x"(right));
#endif
  return sum;
}
#else
constexpr int kCodeBytes = 2, kRowsTogether = kSums / 2, kHighByteRounding = 0, kTileOffset = 0;

// Of each four, the two even codes and then the two odd ones.
struct CodeRow {
  uint8_t bytes[2 * kBlock];

  LEADOUT_INLINE void set(const Ints (&codes)[kPanelVectors]) {
#if defined(LEADOUT_AVX512)
    // Packing works within 16-byte lanes, so the last shuffle restores the order of the fours.
    __m512i packed = _mm512_packs_epi32(__m512i(codes[0]), __m512i(codes[1]));
    packed = _mm512_shufflehi_epi16(_mm512_shufflelo_epi16(packed, 0xd8), 0xd8);
    store(bytes,
          _mm512_maskz_permutexvar_epi64(0xff, _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), packed));
#elif defined(LEADOUT_AVX2)
    for (int v = 0; v < kPanelVectors; v += 2) {
      __m256i packed = _mm256_packs_epi32(__m256i(codes[v]), __m256i(codes[v + 1]));
      packed = _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(packed, 0xd8), 0xd8);
      store(bytes + 2 * v * kLanes, _mm256_permute4x64_epi64(packed, 0xd8));
    }
#else
    for (int v = 0; v < kPanelVectors; ++v) {
      Ints four{codes[v][0], codes[v][2], codes[v][1], codes[v][3]};
      store(bytes + 2 * v * kLanes, __builtin_convertvector(four, Halves));
    }
#endif
  }
};

// The parts are the even and the odd terms, as pairs of 16-bit numbers.
template <bool kSigned>
LEADOUT_INLINE Ints part_of(Ints codes, int part) {
  using Signed = int16_t __attribute__((vector_size(4 * kLanes)));
  using Unsigned = uint16_t __attribute__((vector_size(4 * kLanes)));
  return Ints(Signed(part ? Unsigned(codes) : Unsigned(codes) << 8) >> 8);
}

template <bool kSigned, int kGroup>
LEADOUT_INLINE Ints add_part(Ints sum, Ints codes, const uint8_t* terms, int part) {
  Ints pair = Ints{} + load<int32_t>(terms + 8 * kGroup + 4 * part);
#if defined(LEADOUT_AVX512)
  sum += Ints(_mm512_madd_epi16(__m512i(codes), __m512i(pair)));
  asm volatile("" : "+v"(sum));  // or the compiler makes all the products first, and spills them
#elif defined(LEADOUT_AVX2)
  sum += Ints(_mm256_madd_epi16(__m256i(codes), __m256i(pair)));
  asm volatile("" : "+x"(sum));
#else
  sum += (codes << 16 >> 16) * (pair << 16 >> 16) + (codes >> 16) * (pair >> 16);
#endif
  return sum;
}
#endif
constexpr int kGroupParts = kCodeBytes;

LEADOUT_INLINE bool any_set(Ints values) {
#if defined(LEADOUT_AVX512)
  return _mm512_test_epi32_mask(__m512i(values), __m512i(values));
#elif defined(LEADOUT_AVX2)
  return !_mm256_testz_si256(__m256i(values), __m256i(values));
#elif defined(LEADOUT_NEON)
  return vmaxvq_u32(Words(values));
#else
  return values[0] | values[1] | values[2] | values[3];
#endif
}

struct Tile {
  const uint8_t *codes, *ahead;  // `ahead` is a later tile, to prefetch
};

struct TileProduct {
  const Tile* tiles;
  int tile_count;       // the sums run over all of them
  int offset;           // in bytes, from each of their addresses
  const CodeRow* rows;  // [tile][row]
  int count;            // of rows
};

// kRows rows by two vectors of columns.
template <bool kSigned, int kRows, class Write>
LEADOUT_INLINE void multiply_tile_rows(const TileProduct& product, int first, int column,
                                       const Write& write) {
  constexpr int kTerms = 16;  // in one turn of the inner loop
  Ints sums[2 * kRows];
  for_each_index<2 * kRows>([&]<int kCell>() LEADOUT_BODY { sums[kCell] = Ints{}; });
  const CodeRow* rows = product.rows + first;
  for (int tile = 0; tile < product.tile_count; ++tile, rows += product.count) {
    const uint8_t* codes = product.tiles[tile].codes + product.offset + 4 * column;
    const uint8_t* ahead = product.tiles[tile].ahead + product.offset + 4 * column;
#pragma GCC unroll 1
    for (int term = 0; term < kBlock; term += kTerms) {
      for_each_index<kTerms / 4 * kGroupParts>([&]<int kStep>() LEADOUT_BODY {
        constexpr int kGroup = kStep / kGroupParts, kPart = kStep % kGroupParts;
        int at = (term + 4 * kGroup) * kBlock;
        // On Zen 5, decoding is a tenth faster if these go to the first-level cache.
        if (kPart == 0) __builtin_prefetch(ahead + at);
        if (kPart == 0 && kLanes == 16) __builtin_prefetch(ahead + at + 64);
        Ints parts[] = {part_of<kSigned>(load<Ints>(codes + at), kPart),
                        part_of<kSigned>(load<Ints>(codes + at + 4 * kLanes), kPart)};
        for_each_index<2 * kRows>([&]<int kCell>() LEADOUT_BODY {
          sums[kCell] = add_part<kSigned, kGroup>(sums[kCell], parts[kCell % 2],
                                                  rows[kCell / 2].bytes + term * kCodeBytes, kPart);
        });
        // On x86 a tile is cheaper to load again than to keep.
        if (kLanes >= 8) asm volatile("" ::: "memory");
      });
    }
  }
  for_each_index<2 * kRows>([&]<int kCell>() LEADOUT_BODY {
    write(first + kCell / 2, column + kCell % 2 * kLanes, sums[kCell]);
  });
}

// Calls write(row, column, sums) for each vector of the product.
template <bool kSigned, class Write>
__attribute__((noinline)) void multiply_tiles(const TileProduct product, const Write write) {
  for (int first = 0, rows; first < product.count; first += rows) {
    // Few rows cannot hide an instruction's latency, so the last two tiles share theirs evenly.
    int left = product.count - first;
    rows = left <= kRowsTogether ? left : least(kRowsTogether, (left + 1) / 2);
    with_count<kRowsTogether>(rows, [&]<int kRows>() LEADOUT_BODY {
#pragma GCC unroll 1
      for (int column = 0; column < kBlock; column += 2 * kLanes)
        multiply_tile_rows<kSigned, kRows>(product, first, column, write);
    });
  }
}

}  // namespace
}  // namespace leadout
