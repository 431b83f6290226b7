// Cuts one layer's attention into tasks for the threads.
#pragma once

#include <algorithm>

#include "batch.h"
#include "checks.h"

namespace leadout {

// How many rows, and how many query heads of one key head, go into one task.
struct AttentionSplit {
  int rows, heads;
};

// Queries in one task read each key once, so tasks are cut finer only while threads would be idle.
inline AttentionSplit split_attention(int key_heads, int sharing, int spans, int rows,
                                      int threads) {
  constexpr int kQueriesTogether = 36;  // their scores stay in cache
  AttentionSplit split{std::clamp(kQueriesTogether / sharing, 1, std::max(rows, 1)), sharing};
  auto tasks = [&] {
    return key_heads * spans * (sharing / split.heads) * ((rows + split.rows - 1) / split.rows);
  };
  while (tasks() < threads && split.rows > 1) --split.rows;
  while (tasks() < threads && split.heads > 1)
    while (sharing % --split.heads) continue;
  return split;
}

inline void run_attention(Cpu& cpu, Scratch& scratch, const Batch& batch, const RowSet& set,
                          Attention attention, int group, Sees sees, Rows queries, Rows out) {
  struct Piece {
    int first, last;
    PageTable pages;
  };
  const CacheShape& cache = attention.cache;
  const Place* places = (sees == Sees::Ancestors ? set.own : set.source).data();
  int most_rows = 0, most_slots = batch.slots_seen(set, group, sees, attention.window);
  for (const RowSet::Stretch& span : set.stretches)
    most_rows = std::max(most_rows, span.last - span.first);
  AttentionSplit split = split_attention(cache.heads, attention.query_heads / cache.heads,
                                         int(set.stretches.size()), most_rows, cpu.pool.size());
  std::vector<Piece> pieces;
  for (const RowSet::Stretch& span : set.stretches) {
    PageTable pages = (sees == Sees::Ancestors ? span.pages : span.source_pages)[group];
    for (int first = span.first; first < span.last; first += split.rows)
      pieces.push_back({first, std::min(first + split.rows, span.last), pages});
  }
  attention.heads_together = split.heads;
  auto attend = cache.is_q8() ? cpu.kernels.attend_q8 : cpu.kernels.attend;
  int together = split.rows * split.heads;
  size_t floats = cache.is_q8() ? q8_attention_scratch(together, cache.head_size, most_slots)
                                : attention_scratch(together, cache.head_size, most_slots);
  floats += -floats % kBlock;
  float* memory = scratch.floats(cpu.pool.size() * floats);
  int count = int(pieces.size());
  cpu.pool.run(attention.query_heads / split.heads * count, [&](int task, int thread) {
    auto [first, last, pages] = pieces[task % count];
    attend(attention, task / count * split.heads, queries, out, pages, places, first, last,
           memory + thread * floats);
  });
}

}  // namespace leadout
