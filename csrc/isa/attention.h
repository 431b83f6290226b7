// Attention over a paged cache. The softmax runs in order of position, and a slot that a row does
// not see adds an exact zero, so a tree's node gets the bits that it would get in a chain.
#pragma once

#include "float_panel.h"
#include "rows.h"
#include "softmax.h"

namespace leadout {
namespace {

template <class Element>
void store_as(const CacheShape& cache, int layer, int head, Rows keys, Rows values, PageTable table,
              const Place* places, int first, int last) {
  int size = cache.head_size, padded = blocks_in(size) * kBlock;
  float wide[kMaxHeadSize];
  Element narrow[kMaxHeadSize];
  for (int i = size; i < padded; ++i) wide[i] = 0;
  auto convert = [&](Rows from, int row) {
    gather(from, row, head * size, size, wide);
    for (int i = 0; i < padded; i += kLanes) {
      Floats x = load<Floats>(wide + i);
      if constexpr (sizeof(Element) == 2) {
        store(narrow + i, to_halves(x));
      } else {
        store(narrow + i, magnitude(x) < kInfinity ? x : Floats{});
      }
    }
  };
  for (int row = first; row < last; ++row) {
    int slot = places[row].slot % kBlock;
    auto* page = reinterpret_cast<Element*>(table.of_slot(places[row].slot) +
                                            cache.keys_offset(layer, head));
    // One key touches every line of the page's keys, and stores would wait for them in turn.
    if (row == first || slot == 0)
      for (size_t i = 0; i < 2 * cache.half_bytes(); i += 64)
        __builtin_prefetch(reinterpret_cast<uint8_t*>(page) + i, 1);
    convert(keys, row);
    for (int i = 0; i < size; ++i) page[i * kBlock + slot] = narrow[i];
    convert(values, row);
    for (int i = 0; i < padded; i += kBlock)
      std::memcpy(page + (padded + i + slot) * kBlock, narrow + i, kBlock * sizeof(Element));
  }
}

void store_keys(const CacheShape& cache, int layer, int head, Rows keys, Rows values,
                PageTable table, const Place* places, int first, int last) {
  (cache.element_bytes == 2 ? store_as<uint16_t> : store_as<float>)(cache, layer, head, keys,
                                                                    values, table, places, first,
                                                                    last);
}

template <Format kFormat>
void attend_as(const Attention& attention, int first_head, Rows all_queries, Rows out,
               PageTable table, const Place* places, int first, int last, float* scratch) {
  const CacheShape& cache = attention.cache;
  int size = cache.head_size, sharing = attention.heads_together;
  int head = first_head / (attention.query_heads / cache.heads);
  int count = (last - first) * sharing, blocks = blocks_in(size);
  size_t stride = size_t(count) * kBlock;
  Rows queries{scratch, count, size}, mixed{queries.block(blocks, 0), count, size};
  Softmax softmax(attention, first_head, places + first, last - first, mixed.block(blocks, 0));
  const Rows& scores = softmax.scores;
  int pages = blocks_in(scores.width);

  float one[kMaxHeadSize];
  auto row_of = [&](int query) { return first + query / sharing; };
  auto head_of = [&](int query) { return first_head + query % sharing; };
  for (int query = 0; query < count; ++query) {
    gather(all_queries, row_of(query), head_of(query) * size, size, one);
    for (int i = 0; i < size; ++i) one[i] *= attention.scale;
    scatter(queries, query, 0, size, one);
  }

  // The walk is every page's keys, then every page's values, then the next head's keys.
  auto visit = [&](int step) -> const uint8_t* {
    return table.of_slot(softmax.skipped + step % pages * kBlock) +
           cache.keys_offset(attention.layer, head) + step / pages * cache.half_bytes();
  };
  constexpr int kAhead = 2;
  for (int page = 0; page < pages; ++page) {
    Along prefetcher(visit(page + kAhead));
    multiply_float_panel<kFormat>(
        {visit(page), size, queries.data, stride, scores.block(page, 0), kZeros}, count,
        prefetcher);
    softmax.scan(page);
  }
  softmax.find_peaks();
  for (int page = 0; page < pages; ++page) {
    softmax.weigh(page);
    Along prefetcher(visit(pages + page + kAhead));
    for (int block = 0; block < blocks; ++block)
      multiply_float_panel<kFormat>(
          {visit(pages + page) + block * layout_of(kFormat).block_bytes(),
           least(kBlock, scores.width - page * kBlock), scores.block(page, 0), stride,
           mixed.block(block, 0), page ? nullptr : kZeros},
          count, prefetcher);
  }

  for (int query = 0; query < count; ++query) {
    gather(mixed, query, 0, size, one);
    float total = softmax.total(query);
    // Adding zero settles the sign of a zero, which the unseen slots could have flipped.
    for (int i = 0; i < size; ++i) one[i] = one[i] / total + 0.0f;
    scatter(out, row_of(query), head_of(query) * size, size, one);
    if (first_head == 0) clear_padding(out, row_of(query));
  }
}

void attend(const Attention& attention, int head, Rows queries, Rows out, PageTable table,
            const Place* places, int first, int last, float* scratch) {
  (attention.cache.element_bytes == 2 ? attend_as<Format::F16>
                                      : attend_as<Format::F32>)(attention, head, queries, out,
                                                                table, places, first, last,
                                                                scratch);
}

}  // namespace
}  // namespace leadout
