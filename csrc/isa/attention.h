// Attention over a paged cache. The softmax runs in order of position, and a slot that a row does
// not see adds an exact zero, so a tree's node gets the bits that it would get in a chain.
#pragma once

#include "float_panel.h"
#include "rows.h"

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

// Turns one query's scores into weights, in place, and returns their sum. The scores start at the
// slot `skipped`.
float weigh(const Attention& attention, int query_head, const Place& place, Rows scores,
            int skipped, int query, float* by_position) {
  auto at = [&](int slot) -> float& {
    return scores.block((slot - skipped) / kBlock, query)[slot % kBlock];
  };
  auto clear = [&](int block) {
    std::memset(scores.block(block, query), 0, kBlock * sizeof(float));
  };
  View view(place, attention.window);
  int start = view.first_slot() - skipped, seen = view.run_length + view.branch_length;
  float* of_branch = by_position + view.run_length;
  gather(scores, query, start, view.run_length, by_position);
  for (int i = 0; i < view.branch_length; ++i) of_branch[i] = at(view.branch[i]);
  if (attention.bias) {
    int reach = attention.bias_reach, own = place.position - view.first_position;
    const float* bias = attention.bias + query_head * (2 * reach + 1) + reach;
    for (int key = 0; key < seen; ++key)
      by_position[key] += bias[-least(reach, -least(reach, key - own))];
  }
  float peak = maximum(by_position, seen);
  float sink = attention.sinks ? attention.sinks[query_head] : -kInfinity;
  peak = sink > peak ? sink : peak;
  float total = exponentiate(by_position, peak, 1, by_position, seen);
  if (attention.sinks) total += exp(splat(sink - peak))[0];
  for (int block = 0; block < blocks_in(start); ++block) clear(block);
  for (int block = (start + view.run_length) / kBlock; block < blocks_in(scores.width); ++block)
    clear(block);
  scatter(scores, query, start, view.run_length, by_position);
  for (int i = 0; i < view.branch_length; ++i) at(view.branch[i]) = of_branch[i];
  return total;
}

template <Format kFormat>
void attend_as(const Attention& attention, int first_head, Rows all_queries, Rows out,
               PageTable table, const Place* places, int first, int last, float* scratch) {
  const CacheShape& cache = attention.cache;
  int size = cache.head_size, sharing = attention.heads_together;
  int head = first_head / (attention.query_heads / cache.heads);
  int count = (last - first) * sharing, skipped = __INT_MAX__, end = 0;
  for (int row = first; row < last; ++row) {
    View view(places[row], attention.window);
    skipped = least(skipped, view.first_slot() / kBlock * kBlock);  // pages before every window
    end = view.end_slot() > end ? view.end_slot() : end;
  }
  int slots = end - skipped;
  int pages = blocks_in(slots), blocks = blocks_in(size);
  size_t stride = size_t(count) * kBlock;
  Rows queries{scratch, count, size}, mixed{queries.block(blocks, 0), count, size};
  Rows scores{mixed.block(blocks, 0), count, slots};
  float* by_position = scores.block(pages, 0);
  float* totals = by_position + pages * kBlock;
  std::memset(mixed.data, 0, (blocks + pages) * stride * sizeof(float));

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
    return table.of_slot(skipped + step % pages * kBlock) +
           cache.keys_offset(attention.layer, head) + step / pages * cache.half_bytes();
  };
  constexpr int kAhead = 2;
  for (int page = 0; page < pages; ++page) {
    Along prefetcher(visit(page + kAhead));
    multiply_float_panel<kFormat>({visit(page), size, queries.data, stride, scores.block(page, 0)},
                                  count, prefetcher);
  }
  for (int query = 0; query < count; ++query)
    totals[query] = weigh(attention, head_of(query), places[row_of(query)], scores, skipped, query,
                          by_position);
  for (int page = 0; page < pages; ++page) {
    Along prefetcher(visit(pages + page + kAhead));
    for (int block = 0; block < blocks; ++block)
      multiply_float_panel<kFormat>({visit(pages + page) + block * layout_of(kFormat).block_bytes(),
                                     least(kBlock, slots - page * kBlock), scores.block(page, 0),
                                     stride, mixed.block(block, 0)},
                                    count, prefetcher);
  }

  for (int query = 0; query < count; ++query) {
    gather(mixed, query, 0, size, one);
    // Adding zero settles the sign of a zero, which the unseen slots could have flipped.
    for (int i = 0; i < size; ++i) one[i] = one[i] / totals[query] + 0.0f;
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
