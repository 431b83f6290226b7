// What attention does alike for every format of the cache.
#pragma once

#include "cache.h"

namespace leadout {

DEVICE View view_of(const AttentionArguments& a, int row) {
  const RowEntry& e = entry_of(a.rows, row);
  if (a.sees_source) return View({e.slot, e.position, e.source_length, 0, nullptr}, a.window);
  return View({e.slot, e.position, e.prefix, e.branch_length, a.rows.tables->at<int>(e.branch)},
              a.window);
}

DEVICE HeadPages pages_of(const AttentionArguments& a, int row, int cache_head) {
  const RowEntry& e = entry_of(a.rows, row);
  return HeadPages(a.rows.tables, a.sees_source ? e.source_pages : e.pages, a.cache, cache_head);
}

// The position of a slot that the row sees, or else -1.
DEVICE int position_of(const View& view, int slot) {
  int run_end = view.first_position + view.run_length;
  if (slot >= view.first_position && slot < run_end) return slot;
  int low = 0, high = view.branch_length;
  while (low < high) {
    int middle = (low + high) / 2;
    if (view.branch[middle] == slot) return run_end + middle;
    view.branch[middle] < slot ? low = middle + 1 : high = middle;
  }
  return -1;
}

// `distance` is the key's position minus the query's.
DEVICE float bias_of(const AttentionArguments& a, int head, int distance) {
  return a.bias[head * (2 * a.reach + 1) + a.reach + max(-a.reach, min(distance, a.reach))];
}

// A whole warp writes one block of a head.
DEVICE void write_result(const AttentionArguments& a, int row, int head, int block, float value) {
  int size = a.cache.head_size, start = head * size, column = block * kBlock;
  if (size % kBlock == 0) return finish(a.ending, row, (start + column) / kBlock, lane(), value);
  // Such heads do not line up with blocks, so the host asks for nothing but floats.
  int width = a.heads * size, padded = a.ending.blocks * kBlock;
  float* out = a.ending.floats + size_t(row) * padded;
  if (column + lane() < size) out[start + column + lane()] = value;
  if (start + column == 0 && width + lane() < padded) out[width + lane()] = 0;
}

}  // namespace leadout
