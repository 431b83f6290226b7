// Finds a row's keys and values.
#pragma once

#include "ending.h"
#include "shared/cache_layout.h"

namespace leadout {

// One head of one layer, in the pages of one sequence.
struct HeadPages {
  const uint64_t* addresses;
  size_t keys, values;  // their offsets in a page

  // `table` is a RowEntry's `pages` or `source_pages`.
  DEVICE HeadPages(const PassTables* tables, int table, const CachePlace& place, int head) {
    CacheShape shape{0, place.heads, place.head_size, place.element_bytes};
    addresses = tables->at<uint64_t>(tables->at<int>(table)[place.group]);
    keys = shape.keys_offset(place.layer, head), values = keys + shape.half_bytes();
  }

  DEVICE uint8_t* page(int number) const { return reinterpret_cast<uint8_t*>(addresses[number]); }
};

}  // namespace leadout
