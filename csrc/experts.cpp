#include "experts.h"

#include <algorithm>
#include <cstring>

#include "checks.h"

namespace leadout {
namespace {

// The rows that chose one expert, and their activations on the way through it.
struct Group {
  const Expert* expert;
  std::vector<int> rows;
  Rows in, gate, up, out;
  QuantizedBlock *quantized_in, *quantized_inner;
};

constexpr size_t kQuantizedFloats = sizeof(QuantizedBlock) / sizeof(float);

}  // namespace

Experts::Experts(std::vector<Expert> experts, int per_row, bool normalized, Activation activation,
                 float limit, float sharpness)
    : experts_(std::move(experts)),
      per_row_(per_row),
      normalized_(normalized),
      activation_(activation),
      limit_(limit),
      sharpness_(sharpness) {
  require(per_row >= 1 && per_row <= count(), "a row must choose some of the experts");
  int inner = experts_[0].gate.outputs();
  for (const auto& [gate, up, down, scale] : experts_)
    require(gate.inputs() == width() && up.inputs() == width() && down.outputs() == width() &&
                gate.outputs() == inner && up.outputs() == inner && down.inputs() == inner,
            "the experts' matrices do not fit each other");
}

// Fills `routes` in rising order of expert. Whatever the logits are, the experts are distinct.
void Experts::route(const KernelSet& kernels, Rows logits, int row, Route* routes) const {
  std::vector<float> all(count()), chosen(per_row_);
  int filled = 0;
  for (int expert = 0; expert < count(); ++expert) {
    float logit = all[expert] = logits.block(expert / kBlock, row)[expert % kBlock];
    // An insertion sort by falling logit, in which a tie goes to the lower expert.
    int place = std::min(filled, per_row_);
    for (; place > 0 && logit > routes[place - 1].weight; --place)
      if (place < per_row_) routes[place] = routes[place - 1];
    if (place < per_row_) routes[place] = {expert, logit};
    ++filled;
  }
  float peak = routes[0].weight;
  std::sort(routes, routes + per_row_, [](Route a, Route b) { return a.expert < b.expert; });
  for (int i = 0; i < per_row_; ++i) chosen[i] = routes[i].weight;
  float total = kernels.exponentiate(chosen.data(), peak, 1, chosen.data(), per_row_);
  if (!normalized_) total = kernels.exponentiate(all.data(), peak, 1, all.data(), count());
  for (int i = 0; i < per_row_; ++i)
    routes[i].weight = chosen[i] / total * experts_[routes[i].expert].scale;
}

void Experts::run(Cpu& cpu, Scratch& scratch, Rows in, Rows logits, Rows out) const {
  const KernelSet& kernels = cpu.kernels;
  std::vector<Route> routes(size_t(in.count) * per_row_);
  cpu.share(in.count, 16 * floats_in(logits), [&](int first, int last) {
    for (int row = first; row < last; ++row) route(kernels, logits, row, &routes[row * per_row_]);
  });

  std::vector<int> group_of(count(), -1), places(routes.size());  // a route's row in its group
  for (const Route& route : routes) group_of[route.expert] = 0;
  std::vector<Group> groups;
  for (int expert = 0; expert < count(); ++expert) {
    if (group_of[expert] < 0) continue;
    group_of[expert] = int(groups.size());
    groups.emplace_back().expert = &experts_[expert];
  }
  for (size_t i = 0; i < routes.size(); ++i) {
    std::vector<int>& rows = groups[group_of[routes[i].expert]].rows;
    places[i] = int(rows.size());
    rows.push_back(int(i) / per_row_);
  }

  int inner = experts_[0].gate.outputs(), blocks = blocks_in(width()),
      inner_blocks = blocks_in(inner);
  size_t floats = routes.size() * (blocks * (kBlock + kQuantizedFloats) +
                                   inner_blocks * (2 * kBlock + kQuantizedFloats));
  size_t quantized_floats = size_t(in.count) * blocks * kQuantizedFloats;
  float* next = scratch.floats(floats + quantized_floats);
  auto take = [&](size_t count) { return (next += count) - count; };
  auto* quantized = reinterpret_cast<QuantizedBlock*>(take(quantized_floats));
  std::vector<Multiplication> first_layer, second_layer;
  for (Group& group : groups) {
    size_t rows = group.rows.size();
    // An expert's output takes the place of its input, which is no longer needed by then.
    group.in = group.out = {take(rows * blocks * kBlock), int(rows), width()};
    group.gate = {take(rows * inner_blocks * kBlock), int(rows), inner};
    group.up = {take(rows * inner_blocks * kBlock), int(rows), inner};
    group.quantized_in = reinterpret_cast<QuantizedBlock*>(take(rows * blocks * kQuantizedFloats));
    group.quantized_inner =
        reinterpret_cast<QuantizedBlock*>(take(rows * inner_blocks * kQuantizedFloats));
    first_layer.push_back({&group.expert->gate, group.in, group.quantized_in, group.gate});
    first_layer.push_back({&group.expert->up, group.in, group.quantized_in, group.up});
    second_layer.push_back({&group.expert->down, group.gate, group.quantized_inner, group.out});
  }
  auto for_groups = [&](size_t floats_per_route, auto work) {
    cpu.share(int(groups.size()), routes.size() * floats_per_route, [&](int first, int last) {
      for (int index = first; index < last; ++index) work(groups[index]);
    });
  };

  // A row is quantized once, however many experts it goes to.
  auto reads_integers = [](const Multiplication& job) { return job.layer->integer(); };
  if (std::ranges::any_of(first_layer, reads_integers))
    cpu.share(blocks, floats_in(in),
              [&](int first, int last) { kernels.quantize_rows(in, quantized, first, last); });
  for_groups(width() / 2, [&](const Group& group) {
    bool gate = group.expert->gate.integer(), up = group.expert->up.integer();
    for (size_t block = 0, count = group.rows.size(); block < size_t(blocks); ++block) {
      for (size_t row = 0; row < count; ++row) {
        size_t from = block * in.count + group.rows[row], to = block * count + row;
        if (gate || up) group.quantized_in[to] = quantized[from];
        if (!gate || !up)
          std::memcpy(group.in.data + to * kBlock, in.data + from * kBlock, kBlock * sizeof(float));
      }
    }
  });
  multiply_all(cpu, first_layer);
  for_groups(2 * inner, [&](const Group& group) {
    float *gate = group.gate.data, *up = group.up.data;
    if (limit_ > 0) {
      kernels.activate_clamped(gate, up, limit_, sharpness_, gate, floats_in(group.gate));
    } else {
      kernels.activate(activation_, gate, up, gate, floats_in(group.gate));
    }
    if (group.expert->down.integer())
      kernels.quantize_rows(group.gate, group.quantized_inner, 0, inner_blocks);
  });
  multiply_all(cpu, second_layer);

  cpu.share(in.count, routes.size() * width() / 2, [&](int first, int last) {
    for (int i = first * per_row_; i < last * per_row_; ++i)
      kernels.add_scaled_row(groups[group_of[routes[i].expert]].out, places[i], routes[i].weight,
                             out, i / per_row_, i % per_row_ == 0);
  });
}

}  // namespace leadout
