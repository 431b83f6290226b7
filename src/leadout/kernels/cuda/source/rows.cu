// Work along rows: norms, and operations on each value by itself.
#include "ending.h"
#include "pipeline.h"
#include "shared/scalar_math.h"

namespace leadout {

// In the order of Elementwise in launches.py.
enum class ElementwiseKind {
  Copy,             // `a_width` columns of a from column `number` on, then `b_width` of b
  Select,           // the scored rows of a
  Activate,         // a, with the Activation `number`
  ScaleRows,        // a times the one column of b
  ScaleByPosition,  // a, with the period `number` and `growth`
  AddRoutes,        // each `number` rows of a, with the weights b
  ConvolveRows,     // a, with `number` taps: their `constants`, plus the factors b
};

DEVICE float element(const ElementwiseArguments& a, size_t row, int column) {
  auto x = [&](size_t of_row, int at) { return a.a[of_row * a.a_blocks * kBlock + at]; };
  auto y = [&](int at) { return a.b[row * a.b_blocks * kBlock + at]; };
  float sum = 0;
  switch (ElementwiseKind(a.kind)) {
    case ElementwiseKind::Copy:
      if (column < a.a_width) return x(row, a.number + column);
      return column - a.a_width < a.b_width ? y(column - a.a_width) : 0;
    case ElementwiseKind::Select:
      return x(entry_of(a.rows, int(row)).index, column);
    case ElementwiseKind::Activate:
      return activated(Activation(a.number), x(row, column));
    case ElementwiseKind::ScaleRows:
      return fmaf(x(row, column), y(0), 0);
    case ElementwiseKind::ScaleByPosition: {
      double periods = 1 + entry_of(a.rows, int(row)).position / a.number;
      return fmaf(x(row, column), float(1 + a.growth * natural_log(periods)), 0);
    }
    case ElementwiseKind::AddRoutes:
#pragma unroll 4
      for (int i = 0; i < a.number; ++i)
        sum = fmaf(x(row * a.number + i, column), a.b[row * a.number + i], sum);
      return sum;
    case ElementwiseKind::ConvolveRows: {
      if (column >= a.a_width) return 0;
      int groups = a.b_width / a.number, group = column / (a.a_width / groups);
      int taps = min(a.number, entry_of(a.rows, int(row)).in_span + 1);
      for (int tap = 0; tap < taps; ++tap)
        sum = fmaf(a.constants[tap * a.a_blocks * kBlock + column] + y(tap * groups + group),
                   x(row - tap, column), sum);
    }
  }
  return sum;
}

// A warp computes one block of one row.
DEVICE void elementwise(const ElementwiseArguments& a) {
  wait_for_previous_kernel();
  size_t index = size_t(blockIdx.x) * warps() + warp(), row = index / a.ending.blocks;
  int block = int(index % a.ending.blocks);
  if (row < size_t(a.rows.count))
    finish(a.ending, row, block, lane(), element(a, row, block * kBlock + lane()));
}

constexpr int kNormChunk = 8192;  // values in shared memory at a time

// The grid is rows by parts of a row. Each part sums the whole row, which saves a launch. One warp
// does that, from shared memory, where its chain does not wait for each load.
DEVICE void normalize(const NormalizeArguments& a) {
  wait_for_previous_kernel();
  int padded = a.ending.blocks * kBlock;
  const float* row = a.input + size_t(blockIdx.x) * padded;
  float *total = reinterpret_cast<float*>(shared_memory()), *chunk = total + 4;
  auto sum_of = [&](auto add) {
    float sum = 0;
    for (int first = 0; first < padded; first += kNormChunk) {
      int count = min(kNormChunk, padded - first);
      if (first > 0) sync_block();
      for (int i = 4 * int(threadIdx.x); i < count; i += 4 * int(blockDim.x))
        copy_async(chunk + i, row + first + i);
      commit_copies(), wait_for_copies<0>(), sync_block();
      if (warp() > 0) continue;
#pragma unroll 16
      for (int i = lane(); i < count; i += kBlock) sum = add(sum, chunk[i], first + i);
    }
    if (warp() == 0) *total = lane_total(sum);
    sync_block();
    return *total;
  };
  float mean = 0;
  if (a.centered) mean = sum_of([](float sum, float x, int) { return sum + x; }) / float(a.width);
  float squares = sum_of([&](float sum, float x, int column) {
    x = column < a.width ? x - mean : 0;
    return fmaf(x, x, sum);
  });
  float inverse = 1 / sqrtf(squares / float(a.width) + a.epsilon);
  for (int block = int(blockIdx.y) * warps() + warp(); block < a.ending.blocks;
       block += int(gridDim.y) * warps()) {
    int column = block * kBlock + lane();
    float value =
        ((padded <= kNormChunk ? chunk[column] : row[column]) - mean) * inverse * a.weight[column];
    finish(a.ending, blockIdx.x, block, lane(), a.bias ? value + a.bias[column] : value);
  }
}

}  // namespace leadout
