// Work along one row: norms, activations and rotary positions.
#pragma once

#include "../kernel_set.h"
#include "math.h"

namespace leadout {
namespace {

// Calls copy(in_rows, offset, length) for each piece of columns [start, start + count).
template <class Copy>
LEADOUT_INLINE void for_pieces(Rows rows, int row, int start, int count, Copy copy) {
  for (int done = 0; done < count;) {
    int column = start + done, length = least(count - done, kBlock - column % kBlock);
    float* piece = rows.block(column / kBlock, row) + column % kBlock;
    // The usual case gets a constant length, and so an inlined copy.
    length == kBlock ? copy(piece, done, kBlock) : copy(piece, done, length);
    done += length;
  }
}

LEADOUT_INLINE void gather(Rows rows, int row, int start, int count, float* to) {
  for_pieces(rows, row, start, count, [&](float* piece, int offset, int length) {
    std::memcpy(to + offset, piece, length * sizeof(float));
  });
}

LEADOUT_INLINE void scatter(Rows rows, int row, int start, int count, const float* from) {
  for_pieces(rows, row, start, count, [&](float* piece, int offset, int length) {
    std::memcpy(piece, from + offset, length * sizeof(float));
  });
}

LEADOUT_INLINE void clear_padding(Rows rows, int row) {
  for (int column = rows.width; column % kBlock; ++column)
    rows.block(column / kBlock, row)[column % kBlock] = 0;
}

// `weight` and `bias` are padded with zeros, like the rows.
void normalize(Rows in, Rows out, int row, const float* weight, const float* bias, float epsilon,
               bool centered) {
  auto for_vectors = [&](auto visit) {
    for (int block = 0; block < blocks_in(in.width); ++block)
#pragma GCC unroll 8
      for (int v = 0; v < kPanelVectors; ++v)
        visit(v, block * kBlock + v * kLanes, load<Floats>(in.block(block, row) + v * kLanes));
  };
  float mean = 0;
  if (centered) {
    LaneSum sum;
    for_vectors([&](int v, int, Floats x) { sum.lanes[v] += x; });
    mean = sum.total() / float(in.width);
  }
  Ints lane;
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  LaneSum squares;
  for_vectors([&](int v, int column, Floats x) {
    x = lane + column < in.width ? x - mean : Floats{};
    squares.lanes[v] = fma(x, x, squares.lanes[v]);
  });
  float inverse = 1 / __builtin_sqrtf(squares.total() / float(in.width) + epsilon);
  for_vectors([&](int v, int column, Floats x) {
    x = (x - mean) * inverse * load<Floats>(weight + column);
    if (bias) x += load<Floats>(bias + column);
    store(out.block(column / kBlock, row) + v * kLanes, x);
  });
}

void normalize_heads(Rows in, Rows out, int row, int head_size, const float* weight,
                     float epsilon) {
  float values[kMaxHeadSize];
  Rows head{values, 1, head_size};  // the blocks of a single row lie end to end
  clear_padding(head, 0);
  for (int start = 0; start < in.width; start += head_size) {
    gather(in, row, start, head_size, values);
    normalize(head, head, 0, weight, nullptr, epsilon, false);
    scatter(out, row, start, head_size, values);
  }
  clear_padding(out, row);
}

LEADOUT_INLINE Floats activated(Activation kind, Floats x) {
  switch (kind) {
    case Activation::Silu:
      return x / (1 + exp(-x));
    case Activation::Relu:
      return x < 0 ? Floats{} : x;
    case Activation::Gelu:
      return 0.5f * x * (1 + erf(x * 0.707106781f));
    case Activation::GeluTanh:  // (1 + tanh u) / 2 is the sigmoid of 2u
      return x / (1 + exp(-1.59576912f * fma(0.044715f * x * x, x, x)));
    case Activation::Tanh:
      return 2 / (1 + exp(-2 * x)) - 1;
    case Activation::Sigmoid:
      return 1 / (1 + exp(-x));
  }
  return x;
}

// Most models' activation, for several vectors at once, which hides the latency of each.
template <int kCount>
LEADOUT_INLINE void gate_with_silu(const float* in, const float* times, float* out) {
  Floats powers[kCount];
  LEADOUT_UNROLL
  for (int v = 0; v < kCount; ++v) powers[v] = smaller(splat(88), -load<Floats>(in + v * kLanes));
  exp_each(powers);
  LEADOUT_UNROLL
  for (int i = 0; i < kCount * kLanes; i += kLanes)
    store(out + i, load<Floats>(in + i) / (1 + powers[i / kLanes]) * load<Floats>(times + i));
}

void activate(Activation kind, const float* in, const float* times, float* out, size_t count) {
  constexpr int kTogether = kRegisters == 32 ? 6 : 4;
  size_t i = 0;
  if (kind == Activation::Silu && times)
    for (; i + kTogether * kLanes <= count; i += kTogether * kLanes)
      gate_with_silu<kTogether>(in + i, times + i, out + i);
  for (; i < count; i += kLanes) {
    Floats x = activated(kind, load<Floats>(in + i));
    store(out + i, times ? x * load<Floats>(times + i) : x);
  }
}

void activate_clamped(const float* gate, const float* up, float limit, float sharpness, float* out,
                      size_t count) {
  for (size_t i = 0; i < count; i += kLanes) {
    Floats x = load<Floats>(gate + i), y = load<Floats>(up + i);
    x = x > limit ? splat(limit) : x;
    y = y > limit ? splat(limit) : y < -limit ? splat(-limit) : y;
    store(out + i, x / (1 + exp(-sharpness * x)) * (y + 1));
  }
}

void add_scaled_row(Rows in, int row, float factor, Rows out, int out_row, bool first) {
  for (int block = 0; block < blocks_in(in.width); ++block) {
    float* sums = out.block(block, out_row);
    for (int j = 0; j < kBlock; j += kLanes)
      store(sums + j, fma(load<Floats>(in.block(block, row) + j), splat(factor),
                          first ? Floats{} : load<Floats>(sums + j)));
  }
}

void add(const float* a, const float* b, float* out, size_t count) {
  for (size_t i = 0; i < count; i += kLanes)
    store(out + i, load<Floats>(a + i) + load<Floats>(b + i));
}

void scale(const float* in, float factor, float* out, size_t count) {
  for (size_t i = 0; i < count; i += kLanes) store(out + i, load<Floats>(in + i) * factor);
}

template <int kSize>
struct FloatVector {
  typedef float Type __attribute__((vector_size(4 * kSize)));
};

// It takes the widest vectors that never cross the end of a block.
template <int kStep = kLanes>
void rotate(Rows in, Rows out, int row, int head_size, int pairs, const float* turns) {
  if constexpr (kStep > 1)
    if (head_size % kStep || pairs % kStep)
      return rotate<kStep / 2>(in, out, row, head_size, pairs, turns);
  using Unit = typename FloatVector<kStep>::Type;
  auto at = [&](Rows rows, unsigned column) {
    return rows.block(column / kBlock, row) + column % kBlock;
  };
  for (int start = 0; start < in.width; start += head_size) {
    for (int i = 0; i < pairs; i += kStep) {
      Unit x = load<Unit>(at(in, start + i)), y = load<Unit>(at(in, start + pairs + i));
      Unit cosine = load<Unit>(turns + i), sine = load<Unit>(turns + pairs + i);
      store(at(out, start + i), x * cosine - y * sine);
      store(at(out, start + pairs + i), y * cosine + x * sine);
    }
    for (int i = start + 2 * pairs; i < start + head_size; i += kStep)
      store(at(out, i), load<Unit>(at(in, i)));
  }
  clear_padding(out, row);
}

}  // namespace
}  // namespace leadout
