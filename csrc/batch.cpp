#include "batch.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace leadout {
namespace {

// Throws unless the pages hold slots [start, end).
std::vector<uint8_t*> addresses_of(const Pages& pages, const CacheShape& cache, int64_t start,
                                   int64_t end) {
  int64_t first = pages.first, count = int64_t(pages.numbers.size());
  if (first < 0 || start < first * kBlock || end < start || end > (first + count) * kBlock)
    throw std::invalid_argument("too few cache pages");
  std::vector<uint8_t*> addresses;
  addresses.reserve(count);
  for (int page : pages.numbers) addresses.push_back(pages.pool->address(page, cache.page_bytes()));
  return addresses;
}

template <class Element>
void move_slot(const CacheShape& cache, uint8_t* from_head, int from, uint8_t* to_head, int to) {
  auto *source = reinterpret_cast<Element*>(from_head),
       *target = reinterpret_cast<Element*>(to_head);
  int padded = blocks_in(cache.head_size) * kBlock;
  for (int i = 0; i < cache.head_size; ++i) target[i * kBlock + to] = source[i * kBlock + from];
  for (int i = padded; i < 2 * padded; i += kBlock)
    std::memmove(target + (i + to) * kBlock, source + (i + from) * kBlock,
                 kBlock * sizeof(Element));
}

void move_q8_slot(const CacheShape& cache, uint8_t* from_head, int from, uint8_t* to_head, int to) {
  Q8Head head = cache.q8();
  for (bool of_value : {false, true})
    std::memmove(to_head + head.scale(of_value, to), from_head + head.scale(of_value, from), 4);
  for (int first = 0; first < head.blocks * kBlock; first += kBlock) {
    uint8_t *source = from_head + head.code(false, from, first),
            *target = to_head + head.code(false, to, first);
    for (int i = 0; i < kBlock; i += 4) std::memmove(target + i * kBlock, source + i * kBlock, 4);
    source = from_head + head.code(true, from, first),
    target = to_head + head.code(true, to, first);
    for (int i = 0; i < kBlock; ++i) target[4 * i] = source[4 * i];
  }
}

}  // namespace

Batch::Batch(const std::vector<Span>& spans, const StateShapes& shapes) {
  const std::vector<CacheShape>& caches = shapes.attention;
  for (const Span& span : spans) {
    int count = int(span.tokens.size()), first_row = int(all.rows.size());
    int64_t length = int64_t(span.trunk) + int64_t(span.parents.size());
    if (span.trunk < 0 || count < 1 || count > length || span.scored < 0 || span.scored > count)
      throw std::invalid_argument("a span's counts disagree");
    for (int i = 0; i < int(span.parents.size()); ++i)
      if (span.parents[i] < -1 || span.parents[i] >= span.trunk + i)
        throw std::invalid_argument("a parent must come before its child");
    bool only_source = span.source_length && span.pages.empty();
    if ((!only_source && span.pages.size() != caches.size()) ||
        (span.source_length && span.source_pages.size() != caches.size()))
      throw std::invalid_argument("a span needs pages for each cache shape");
    auto table = [&](const Pages& pages, const CacheShape& cache, int64_t start, int64_t end) {
      return PageTable{addresses_.emplace_back(addresses_of(pages, cache, start, end)).data(),
                       pages.first, int(pages.numbers.size())};
    };
    RowSet::Stretch stretch{};
    for (size_t group = 0; group < span.pages.size(); ++group)
      stretch.pages.push_back(table(span.pages[group], caches[group], length - count, length));
    // Attention checks the start of what each row sees.
    for (size_t group = 0; span.source_length && group < caches.size(); ++group)
      stretch.source_pages.push_back(table(span.source_pages[group], caches[group],
                                           int64_t(span.source_length) - 1, span.source_length));

    for (int slot = int(length) - count; slot < length; ++slot) {
      std::vector<int>& branch = branches_.emplace_back();
      int ancestor = slot;
      for (; ancestor >= span.trunk; ancestor = span.parents[ancestor - span.trunk])
        branch.push_back(ancestor);
      std::reverse(branch.begin(), branch.end());
      int depth = int(branch.size()), position = ancestor + depth;
      int index = slot - (int(length) - count);
      for (RowSet* set : {&all, &scored}) {
        if (set == &scored && index < count - span.scored) continue;
        set->tokens.push_back(span.tokens[index]), set->rows.push_back(first_row + index);
        set->own.push_back({slot, position, ancestor + 1, depth, branch.data()});
        set->source.push_back({slot, position, span.source_length, 0, nullptr});
      }
    }
    for (auto [set, rows] : {std::pair(&all, count), std::pair(&scored, span.scored)}) {
      stretch.last = int(set->rows.size()), stretch.first = stretch.last - rows;
      set->stretches.push_back(stretch);
    }
    if (shapes.recurrent) {
      if (!span.recurrent) throw std::invalid_argument("a span needs a recurrent state");
      recurrences.emplace_back(*shapes.recurrent, *span.recurrent, span.trunk, span.parents, count,
                               first_row);
    }
    has_pages &= !only_source, has_sources &= span.source_length > 0;
  }
}

int Batch::slots_seen(const RowSet& set, int group, Sees sees, int window) const {
  bool own = sees == Sees::Ancestors;
  require(!own || has_pages, "a span has no pages to attend to");
  require(own || has_sources, "a span has no source to attend to");
  int most = 0;
  for (const RowSet::Stretch& span : set.stretches) {
    int first_slot = (own ? span.pages : span.source_pages).at(group).first * kBlock;
    for (int row = span.first; row < span.last; ++row) {
      View view((own ? set.own : set.source)[row], window);
      require(view.run_length > 0 || view.branch_length > 0, "a row's window holds no keys");
      require(view.first_slot() >= first_slot, "a row sees a page that was dropped");
      most = std::max(most, view.end_slot() - first_slot);
    }
  }
  return most;
}

void move_slots(Cpu& cpu, const CacheShape& cache, const Pages& pages, const std::vector<int>& from,
                int first) {
  std::vector<uint8_t*> addresses =
      addresses_of(pages, cache, first, int64_t(first) + int64_t(from.size()));
  PageTable table{addresses.data(), pages.first, int(addresses.size())};
  for (int slot : from)
    if (slot < 0 || size_t(slot / kBlock - pages.first) >= addresses.size())
      throw std::invalid_argument("a slot lies outside the cache");
  auto move = cache.is_q8()              ? move_q8_slot
              : cache.element_bytes == 2 ? move_slot<uint16_t>
                                         : move_slot<float>;
  cpu.pool.run(cache.layers, [&](int layer, int) {
    for (int head = 0; head < cache.heads; ++head) {
      size_t offset = cache.keys_offset(layer, head);
      int to = first;
      for (int slot : from) {
        move(cache, table.of_slot(slot) + offset, slot % kBlock, table.of_slot(to) + offset,
             to % kBlock);
        ++to;
      }
    }
  });
}

}  // namespace leadout
