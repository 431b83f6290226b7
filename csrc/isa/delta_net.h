// The gated delta rule, token by token, so that a prefill, a draft tree and plain decoding give the
// same bits. Threads split the state by value dimensions, whose sums are independent.
#pragma once

#include "rows.h"

namespace leadout {
namespace {

// log(1 + e^x), through log(1 + u) = 2 atanh(u / (2 + u)).
LEADOUT_INLINE Floats softplus(Floats x) {
  Floats u = exp(-magnitude(x)), s = u / (2 + u), series{};
  for (int odd = 15; odd >= 1; odd -= 2) series = fma(series, s * s, splat(1.0f / float(odd)));
  return fma(2 * s, series, x > 0 ? x : Floats{});
}

void scale_to_length(float* values, int size, float length) {
  LaneSum squares;
  for (int start = 0; start < size; start += kBlock) {
    float block[kBlock] = {};
    size - start >= kBlock ? std::memcpy(block, values + start, sizeof block)
                           : std::memcpy(block, values + start, (size - start) * sizeof(float));
    for (int v = 0; v < kPanelVectors; ++v) {
      Floats x = load<Floats>(block + v * kLanes);
      squares.lanes[v] = fma(x, x, squares.lanes[v]);
    }
  }
  float factor = length / __builtin_sqrtf(squares.total() + 1e-6f);
  for (int i = 0; i < size; ++i) values[i] *= factor;
}

void prepare_delta(const DeltaNet& net, const float* const* inputs, float* out) {
  const RecurrentShape& shape = net.shape;
  int padded = shape.decay_offset(), steps = shape.step_offset();
  for (int i = 0; i < padded; i += kLanes) {
    Floats sum{};
    for (int tap = 0; tap < shape.taps; ++tap)
      sum =
          fma(load<Floats>(inputs[tap] + i), load<Floats>(net.convolution + tap * padded + i), sum);
    store(out + i, activated(Activation::Silu, sum));
  }
  float query_length = 1 / __builtin_sqrtf(float(shape.key_size));
  for (int head = 0; head < 2 * shape.key_heads; ++head)
    scale_to_length(out + head * shape.key_size, shape.key_size,
                    head < shape.key_heads ? query_length : 1);
  const float* own = inputs[shape.taps - 1];
  for (int i = 0; i < steps - padded; i += kLanes) {
    Floats time = softplus(load<Floats>(own + padded + i) + load<Floats>(net.rate_biases + i));
    store(out + padded + i, exp(-exp(load<Floats>(net.log_rates + i)) * time));
    store(out + steps + i, activated(Activation::Sigmoid, load<Floats>(own + steps + i)));
  }
}

// A sum over the key dimensions runs in four interleaved parts, which hides the latency of the
// multiply-adds. `term(i, v, sum)` returns the sum with dimension i's term for vector v added.
template <class Term>
LEADOUT_INLINE void sum_over_keys(int size, Floats (&totals)[2], Term term) {
  Floats parts[4][2] = {};
  auto four = [&](int first, int count) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i)
      if (i < count)
        for (int v = 0; v < 2; ++v) parts[i][v] = term(first + i, v, parts[i][v]);
  };
  for (int first = 0; first + 4 <= size; first += 4) four(first, 4);
  four(size / 4 * 4, size % 4);
  for (int v = 0; v < 2; ++v) totals[v] = (parts[0][v] + parts[1][v]) + (parts[2][v] + parts[3][v]);
}

// S' = decay * S + key * step * (value - decay * S^T key)^T, and out = S'^T query.
template <bool kKeeps, bool kScores>
void delta_tile(int size, const float* query, const float* key, const float* value, float decay,
                float step, const float* from, float* to, float* out) {
  for (int j = 0; j < kBlock; j += 2 * kLanes) {
    Floats recalled[2], change[2], result[2];
    sum_over_keys(size, recalled, [&](int i, int v, Floats sum) {
      return fma(load<Floats>(from + i * kBlock + j + v * kLanes), splat(key[i]), sum);
    });
    for (int v = 0; v < 2; ++v)
      change[v] = (load<Floats>(value + j + v * kLanes) - recalled[v] * decay) * step;
    sum_over_keys(size, result, [&](int i, int v, Floats sum) {
      int at = i * kBlock + j + v * kLanes;
      Floats updated = fma(change[v], splat(key[i]), load<Floats>(from + at) * decay);
      if (kKeeps) store(to + at, updated);
      return kScores ? fma(updated, splat(query[i]), sum) : sum;
    });
    for (int v = 0; v < 2; ++v) store(out + j + v * kLanes, result[v]);
  }
}

void recur(const DeltaNet& net, int layer, int tile, float* state, const DeltaStep* steps,
           int count, const float* prepared, Rows out, float* scratch) {
  const RecurrentShape& shape = net.shape;
  int size = shape.key_size, per_head = blocks_in(shape.value_size), head = tile / per_head;
  int key_head = net.tiled ? head % shape.key_heads : head / (shape.value_heads / shape.key_heads);
  int column = head * shape.value_size + tile % per_head * kBlock;
  int columns = least(kBlock, (head + 1) * shape.value_size - column);
  size_t offset = layer * shape.state_floats() + shape.tile_offset(tile);
  auto place = [&](int index) {
    return index > 0 ? scratch + (index - 1) * shape.tile_floats() : state + offset;
  };
  for (int index = 0; index < count; ++index, prepared += shape.input_floats()) {
    const DeltaStep& step = steps[index];
    float value[kBlock] = {}, result[kBlock];
    std::memcpy(value, prepared + 2 * shape.key_heads * size + column, columns * sizeof(float));
    auto run = step.to < 0    ? delta_tile<false, true>
               : step.row < 0 ? delta_tile<true, false>
                              : delta_tile<true, true>;
    run(size, prepared + key_head * size, prepared + (shape.key_heads + key_head) * size, value,
        prepared[shape.decay_offset() + head], prepared[shape.step_offset() + head],
        place(step.from), place(step.to), result);
    if (step.snapshot)
      std::memcpy(step.snapshot + offset, place(step.to), shape.tile_floats() * sizeof(float));
    if (step.row < 0) continue;
    scatter(out, step.row, column, columns, result);
    if (tile == 0) clear_padding(out, step.row);
  }
}

}  // namespace
}  // namespace leadout
