#include "recurrence.h"

#include <algorithm>
#include <cstring>

#include "checks.h"

namespace leadout {
namespace {

float* floats_of(const Pages& pages, int number, size_t count) {
  return reinterpret_cast<float*>(pages.pool->address(number, count * sizeof(float)));
}

float* append_row(Rows from, int row, float* to) {
  for (int block = 0; block < blocks_in(from.width); ++block, to += kBlock)
    std::memcpy(to, from.block(block, row), kBlock * sizeof(float));
  return to;
}

}  // namespace

RecurrentPlan::RecurrentPlan(const RecurrentShape& shape, const RecurrentSpan& span, int trunk,
                             const std::vector<int>& parents, int count, int first_row)
    : state(floats_of(span.state, span.state.numbers.at(0), shape.layers * shape.state_floats())),
      folded(span.folded),
      committed(span.committed),
      trunk(trunk),
      first_slot(trunk + int(parents.size()) - count),
      first_row(first_row),
      parents(parents) {
  int length = first_slot + count;
  require(0 <= folded && folded <= first_slot && folded <= committed && committed <= trunk,
          "only slots of the trunk can be folded");
  int unkept = std::max(committed - first_slot, 0);
  require(int(span.inputs.numbers.size()) == length - folded - unkept,
          "a slot has no recurrent input");
  for (int input : span.inputs.numbers)
    inputs.push_back(floats_of(span.inputs, input, shape.layers * shape.input_floats()));
  inputs.insert(inputs.begin() + (first_slot - folded), unkept, nullptr);

  auto row_of = [&](int slot) { return slot < first_slot ? -1 : first_row + slot - first_slot; };
  for (int slot = folded; slot < committed; ++slot)
    steps.push_back({slot, 0, 0, row_of(slot), nullptr});
  for (const auto& [at, page] : span.snapshots) {
    require(folded < at && at <= committed, "a snapshot must be of slots that the pass folds");
    steps[at - 1 - folded].snapshot =
        floats_of(span.state, page, shape.layers * shape.state_floats());
  }

  // An older slot is run again only if a new one descends from it.
  std::vector<int> last_child(length - committed, -1), tile_of(length - committed), unused;
  auto needed = [&](int slot) { return slot >= first_slot || last_child[slot - committed] >= 0; };
  for (int slot = length - 1; slot >= committed; --slot) {
    if (!needed(slot)) continue;
    require(parent(slot) >= committed - 1, "a token branches off before the recurrent state");
    if (int up = parent(slot) - committed; up >= 0) last_child[up] = std::max(last_child[up], slot);
  }
  for (int slot = committed; slot < length; ++slot) {
    if (!needed(slot)) continue;
    int up = parent(slot) - committed, from = up < 0 ? 0 : tile_of[up], to = -1;
    if (up >= 0 && last_child[up] == slot) unused.push_back(from);  // so a chain needs one tile
    if (last_child[slot - committed] >= 0) {
      if (unused.empty()) unused.push_back(++scratch_tiles);
      to = tile_of[slot - committed] = unused.back();
      unused.pop_back();
    }
    steps.push_back({slot, from, to, row_of(slot), nullptr});
  }
}

void run_delta_net(Cpu& cpu, Scratch& scratch, const std::vector<RecurrentPlan>& plans,
                   const DeltaNet& net, int layer, Rows channels, Rows decays, Rows step_sizes,
                   Rows out) {
  const RecurrentShape& shape = net.shape;
  size_t input = shape.input_floats(), tree = 0, state_offset = layer * shape.state_floats();
  std::vector<std::pair<const RecurrentPlan*, const DeltaStep*>> steps;
  std::vector<size_t> first_steps;
  for (const RecurrentPlan& plan : plans) {
    first_steps.push_back(steps.size());
    for (const DeltaStep& step : plan.steps) steps.push_back({&plan, &step});
    tree = std::max(tree, plan.scratch_tiles * shape.tile_floats());
  }
  float* unkept = scratch.floats((channels.count + steps.size()) * input + cpu.pool.size() * tree);
  float *prepared = unkept + channels.count * input, *trees = prepared + steps.size() * input;

  auto input_of = [&](const RecurrentPlan& plan, int slot) {
    int index = slot - plan.folded;
    if (index < 0) return plan.state + state_offset + (shape.taps - 1 + index) * input;
    if (plan.inputs[index]) return plan.inputs[index] + layer * input;
    return unkept + (plan.first_row + slot - plan.first_slot) * input;
  };
  auto for_steps = [&](size_t floats_each, auto work) {
    cpu.share(int(steps.size()), steps.size() * floats_each, [&](int first, int last) {
      for (int i = first; i < last; ++i) work(*steps[i].first, *steps[i].second, i);
    });
  };
  for_steps(input / 4, [&](const RecurrentPlan& plan, const DeltaStep& step, int) {
    if (step.row < 0) return;
    float* to = input_of(plan, step.slot);
    for (Rows part : {channels, decays, step_sizes}) to = append_row(part, step.row, to);
  });
  for_steps(input, [&](const RecurrentPlan& plan, const DeltaStep& step, int index) {
    const float* taps[kMaxTaps];
    for (int tap = shape.taps - 1, slot = step.slot; tap >= 0; --tap, slot = plan.parent(slot))
      taps[tap] = input_of(plan, slot);
    cpu.kernels.prepare_delta(net, taps, prepared + index * input);
  });

  cpu.pool.run(int(plans.size()) * shape.tiles(), [&](int task, int thread) {
    int index = task / shape.tiles();
    const RecurrentPlan& plan = plans[index];
    cpu.kernels.recur(net, layer, task % shape.tiles(), plan.state, plan.steps.data(),
                      int(plan.steps.size()), prepared + first_steps[index] * input, out,
                      trees + thread * tree);
  });

  // Going from the oldest, no input is overwritten before it has been copied.
  auto keep_last_inputs = [&](const RecurrentPlan& plan, int length, float* state) {
    for (int i = 0; i < shape.taps - 1; ++i)
      std::memcpy(state + state_offset + i * input, input_of(plan, length - (shape.taps - 1) + i),
                  input * sizeof(float));
  };
  for (const RecurrentPlan& plan : plans) {
    for (const DeltaStep& step : plan.steps)
      if (step.snapshot) keep_last_inputs(plan, step.slot + 1, step.snapshot);
    if (plan.committed > plan.folded) keep_last_inputs(plan, plan.committed, plan.state);
  }
}

}  // namespace leadout
