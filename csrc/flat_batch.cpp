#include "flat_batch.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace leadout {
namespace {

constexpr int kMostRowsTogether = 32, kFewestSlots = 256;

int power_of_two(int count) { return count ? int(std::bit_ceil(unsigned(count))) : 0; }
uint64_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

}  // namespace

template <class T>
int FlatBatch::append(const std::vector<T>& values) {
  size_t offset = (bytes.size() + 7) / 8 * 8;
  bytes.resize(offset + values.size() * sizeof(T));
  std::copy_n(reinterpret_cast<const uint8_t*>(values.data()), values.size() * sizeof(T),
              bytes.data() + offset);
  return int(offset);
}

FlatBatch::FlatBatch(const Batch& batch, const StateShapes& shapes, const PassNeeds& needs) {
  for (size_t row = 0; row < batch.all.rows.size(); ++row)
    require((batch.all.tokens[row] >= 0 || needs.pending) && batch.all.tokens[row] < needs.tokens &&
                batch.all.own[row].position < needs.positions,
            "a token or position lies outside its table");
  require(batch.has_pages || !needs.stores, "a span has no pages to store in");

  shape = {int(batch.all.rows.size()), int(batch.scored.rows.size())};
  bytes.resize(sizeof header_ + (shape[0] + shape[1]) * sizeof(RowEntry));
  std::vector<std::pair<int, int>> pages;
  for (const RowSet::Stretch& span : batch.all.stretches) {
    int own = append_pages(span.pages);
    pages.emplace_back(own, append_pages(span.source_pages));
  }
  add_rows(batch.all, pages), add_rows(batch.scored, pages);
  header_.groups[0] = add_groups(batch.all), header_.groups[1] = add_groups(batch.scored);
  if (shapes.recurrent) add_recurrences(batch, *shapes.recurrent);
  shape.insert(shape.end(), {int(batch.recurrences.size()), power_of_two(header_.step_count),
                             power_of_two(scratch_tiles_)});
  for (auto [scored, group, sees, window] : needs.attention) {
    int slots = batch.slots_seen(scored ? batch.scored : batch.all, group, sees, window);
    shape.push_back(power_of_two(std::max(slots, kFewestSlots)));
  }
  std::memcpy(bytes.data(), &header_, sizeof header_);
  std::copy_n(reinterpret_cast<const uint8_t*>(rows_.data()), rows_.size() * sizeof(RowEntry),
              bytes.data() + sizeof header_);
}

int FlatBatch::append_pages(const std::vector<PageTable>& tables) {
  std::vector<int> offsets;
  for (const PageTable& table : tables)
    offsets.push_back(append(std::vector(table.addresses, table.addresses + table.count)) -
                      table.first * int(sizeof(uint64_t)));
  return append(offsets);
}

void FlatBatch::add_rows(const RowSet& set, const std::vector<std::pair<int, int>>& pages) {
  for (size_t span = 0; span < pages.size(); ++span) {
    for (int row = set.stretches[span].first; row < set.stretches[span].last; ++row) {
      const Place& own = set.own[row];
      int branch = append(std::vector(own.branch, own.branch + own.branch_length));
      rows_.push_back({set.tokens[row], set.rows[row], row - set.stretches[span].first, own.slot,
                       own.position, own.prefix, own.branch_length, branch, set.source[row].prefix,
                       pages[span].first, pages[span].second});
    }
  }
}

// The size of a group follows the mean span, so that one prefill among many decoding sequences
// does not make each of them reserve room for many rows.
int FlatBatch::add_groups(const RowSet& set) {
  auto has_rows = [](const RowSet::Stretch& span) { return span.last > span.first; };
  int spans = std::max(int(std::ranges::count_if(set.stretches, has_rows)), 1);
  int size = std::clamp(power_of_two(int(set.rows.size()) / spans), 1, kMostRowsTogether);
  std::vector<RowGroup> groups;
  for (const RowSet::Stretch& span : set.stretches)
    for (int first = span.first; first < span.last; first += size)
      groups.push_back({first, std::min(size, span.last - first)});
  shape.insert(shape.end(), {size, int(groups.size())});
  return append(groups);
}

void FlatBatch::add_recurrences(const Batch& batch, const RecurrentShape& kind) {
  std::vector<RecurrentSequence> sequences;
  std::vector<RecurrentStep> steps;
  int input = int(kind.input_floats()), last = kind.taps - 1;
  for (const RecurrentPlan& plan : batch.recurrences) {
    auto place = [&](int slot) -> InputPlace {
      int index = slot - plan.folded;
      if (index < 0)
        return {address_of(plan.state + (last + index) * input), int(kind.state_floats()), -1};
      if (slot < plan.first_slot) return {address_of(plan.inputs[index]), input, -1};
      return {0, 0, plan.first_row + slot - plan.first_slot};
    };
    std::vector<InputCopy> copies;
    auto keep_last_inputs = [&](int length, float* state) {
      for (int i = 0; i < last; ++i)
        copies.push_back({place(length - last + i), address_of(state + i * input)});
    };
    int first_step = int(steps.size());
    for (const DeltaStep& step : plan.steps) {
      uint64_t keep = step.row < 0 ? 0 : address_of(plan.inputs[step.slot - plan.folded]);
      steps.push_back({{}, keep, address_of(step.snapshot), step.from, step.to, step.row, 0});
      for (int tap = last, slot = step.slot; tap >= 0; --tap, slot = plan.parent(slot))
        steps.back().taps[tap] = place(slot);
      if (step.snapshot) keep_last_inputs(step.slot + 1, step.snapshot);
    }
    if (plan.committed > plan.folded) keep_last_inputs(plan.committed, plan.state);
    sequences.push_back({address_of(plan.state), first_step, int(plan.steps.size()), scratch_tiles_,
                         append(copies), int(copies.size()), 0});
    scratch_tiles_ += plan.scratch_tiles;
  }
  header_.sequences = append(sequences), header_.steps = append(steps);
  header_.step_count = int(steps.size());
}

}  // namespace leadout
