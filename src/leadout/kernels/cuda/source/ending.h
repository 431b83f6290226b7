// Writes a block of results. A gate, a scale, a residual and the next product's quantizing all
// happen here, so none of them costs a launch.
#pragma once

#include "arguments.h"
#include "arithmetic.h"

namespace leadout {

constexpr int kClamped = int(Activation::Sigmoid) + 1;  // gpt-oss's activation

// Quantized activations are [row][run]. A run holds its codes in the order of the tensor cores'
// fragments, then a scale and a total for each block, then the totals of each block's halves.
constexpr int kScalesOffset = 256, kHalfTotalsOffset = 320, kQuantizedRunBytes = 384;

DEVICE int runs_in(int blocks) { return (blocks + kRun - 1) / kRun; }

DEVICE void write_quantized(uint8_t* run, int index, int column, int code, float scale, float total,
                            float2 halves) {
  run[index / 2 * 64 + column % 16 / 4 * 16 + index % 2 * 8 + column / 16 * 4 + column % 4] =
      uint8_t(code);
  if (column != 0) return;
  *reinterpret_cast<float2*>(run + kScalesOffset + 8 * index) = {scale, total};
  *reinterpret_cast<float2*>(run + kHalfTotalsOffset + 8 * index) = halves;
}

DEVICE void quantize(const Ending& ending, size_t row, int block, int column, float value) {
  float peak = as_float(uint32_t(warp_max(int(as_bits(magnitude(value)))))), scale = peak / 127;
  float scaled = value * (peak > 1e-30f ? 127 / peak : 0);
  int code = int(nearest(smaller(larger(scaled, -127), 127)));
  int both = warp_sum(column < 16 ? code : code * 65536), first = int16_t(both);
  int second = (both - first) / 65536;
  uint8_t* run =
      ending.quantized + (row * runs_in(ending.blocks) + block / kRun) * kQuantizedRunBytes;
  write_quantized(run, block % kRun, column, code, scale, scale * float(first + second),
                  {scale * float(first), scale * float(second)});
  // Products take whole runs. Adding -0 changes no sum, not even the sign of a zero.
  if (block + 1 == ending.blocks)
    for (int index = block % kRun + 1; index < kRun; ++index)
      write_quantized(run, index, column, 0, -0.0f, -0.0f, {-0.0f, -0.0f});
}

// What an ending reads from memory. A kernel can fetch several before it needs the first.
struct Operands {
  float gate, addend;
};

DEVICE Operands operands_of(const Ending& ending, size_t row, int block, int column) {
  size_t at = (row * ending.blocks + block) * kBlock + column;
  return {ending.gate ? ending.gate[at] : 0, ending.addend ? ending.addend[at] : 0};
}

// A whole warp calls this, with another column in each lane.
DEVICE void finish(const Ending& ending, size_t row, int block, int column, float value,
                   Operands operands) {
  if (ending.activation == kClamped) {
    float limit = ending.limit, gate = operands.gate > limit ? limit : operands.gate;
    float up = value > limit ? limit : value < -limit ? -limit : value;
    value = gate / (1 + exponential(-ending.sharpness * gate)) * (up + 1);
  } else if (ending.activation >= 0) {
    value *= activated(Activation(ending.activation), operands.gate);
  }
  value *= ending.factor;
  if (ending.addend) value += operands.addend;
  if (ending.floats) ending.floats[(row * ending.blocks + block) * kBlock + column] = value;
  if (ending.quantized) quantize(ending, row, block, column, value);
}

DEVICE void finish(const Ending& ending, size_t row, int block, int column, float value) {
  finish(ending, row, block, column, value, operands_of(ending, row, block, column));
}

DEVICE const RowEntry& entry_of(const RowSet& set, int row) {
  return set.tables->rows()[set.first + row];
}

}  // namespace leadout
