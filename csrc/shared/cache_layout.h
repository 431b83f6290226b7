// How cached keys and values lie in memory. The same on every device.
#pragma once

#include "layout.h"

namespace leadout {

// One head's part of a page of the 8-bit cache: the keys' codes, the keys' scales, the values'
// scales, and the values' codes. Codes lie in tiles, one for each block of dimensions. A tile is
// [group][column][4], with four terms of one sum side by side: a key's dimensions, or one dimension
// of four slots' values.
struct Q8Head {
  static constexpr int kTileBytes = kBlock * kBlock, kScalesBytes = kBlock * 4;
  int blocks;

  LEADOUT_INLINE int half_bytes() const { return blocks * kTileBytes + kScalesBytes; }
  LEADOUT_INLINE int scale(bool of_value, int slot) const {
    return blocks * kTileBytes + of_value * kScalesBytes + 4 * slot;
  }
  LEADOUT_INLINE int code(bool of_value, int slot, int dimension) const {
    int term = of_value ? slot : dimension % kBlock, column = of_value ? dimension % kBlock : slot;
    return of_value * (half_bytes() + kScalesBytes) + dimension / kBlock * kTileBytes +
           (term / 4 * kBlock + column) * 4 + term % 4;
  }
  // The transform works on pieces of this size. Applied twice, it multiplies by that size.
  LEADOUT_INLINE int hadamard_size() const { return (blocks & -blocks) * kBlock; }
};

// Attention layers of one shape, which share their pages. A page holds kBlock slots as
// [layer][head][keys, values]. Keys are [dimension][slot] and values are
// [block of dimensions][slot][kBlock], so that both can be multiplied like float weights.
// In the 8-bit cache, a head's part is a Q8Head instead.
struct CacheShape {
  int layers, heads, head_size;
  int element_bytes;  // 1 for q8, 2 for f16, or 4 for f32

  LEADOUT_INLINE bool is_q8() const { return element_bytes == 1; }
  LEADOUT_INLINE Q8Head q8() const { return {blocks_in(head_size)}; }
  LEADOUT_INLINE size_t half_bytes() const {
    if (is_q8()) return q8().half_bytes();
    return size_t(blocks_in(head_size)) * kBlock * kBlock * element_bytes;
  }
  LEADOUT_INLINE size_t keys_offset(int layer, int head) const {
    return (size_t(layer) * heads + head) * 2 * half_bytes();
  }
  LEADOUT_INLINE size_t page_bytes() const { return keys_offset(layers, 0); }
};

// One sequence's pages for one CacheShape. Those before `first` have left the sliding window.
struct PageTable {
  uint8_t* const* addresses;
  int first, count;

  LEADOUT_INLINE uint8_t* of_slot(int slot) const { return addresses[slot / kBlock - first]; }
};

// Where a row's key is stored, and which slots it sees: the first `prefix`, then `branch`.
struct Place {
  int slot, position, prefix, branch_length;
  const int* branch;
};

// The slots that a row sees, in order of position: a run of its prefix, then the end of its branch.
struct View {
  int first_position, run_length, branch_length;
  const int* branch;

  LEADOUT_INLINE View(const Place& place, int window) {
    int length = place.prefix + place.branch_length;
    first_position = window && place.position >= window ? place.position + 1 - window : 0;
    run_length = place.prefix - least(place.prefix, first_position);
    branch_length = length - first_position - run_length;
    branch = place.branch + (place.branch_length - branch_length);
  }
  LEADOUT_INLINE int first_slot() const { return run_length ? first_position : branch[0]; }
  LEADOUT_INLINE int end_slot() const {
    return branch_length ? branch[branch_length - 1] + 1 : first_position + run_length;
  }
};

}  // namespace leadout
