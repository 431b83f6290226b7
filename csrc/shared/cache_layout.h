// How cached keys and values lie in memory. The same on every device.
#pragma once

#include "layout.h"

namespace leadout {

// Attention layers of one shape, which share their pages. A page holds kBlock slots as
// [layer][head][keys, values]. Keys are [dimension][slot] and values are
// [block of dimensions][slot][kBlock], so that both can be multiplied like float weights.
struct CacheShape {
  int layers, heads, head_size;
  int element_bytes;  // 2 for f16, or 4 for f32

  LEADOUT_INLINE size_t half_bytes() const {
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
