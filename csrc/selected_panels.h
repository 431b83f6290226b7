// A product with only some of a matrix's outputs, for drafters that score part of a vocabulary.
#pragma once

#include <vector>

#include "checks.h"
#include "float_mode.h"
#include "matrix.h"

namespace leadout {

// `row` has the matrix's inputs. `out` gets kBlock values for each of `panels`, in their order.
inline void multiply_panels(Cpu& cpu, const Matrix& matrix, const float* row,
                            const std::vector<int>& panels, float* out) {
  const Weights& whole = matrix.weights();
  for (int panel : panels)
    require(panel >= 0 && panel < blocks_in(whole.outputs), "a panel lies outside its matrix");
  StandardFloatMode mode;
  struct alignas(64) Block {
    float values[kBlock];
  };
  int blocks = blocks_in(whole.inputs), count = int(panels.size());
  std::vector<Block> aligned(blocks + count);
  Rows in{reinterpret_cast<float*>(aligned.data()), 1, whole.inputs};
  std::copy_n(row, whole.inputs, in.data);
  std::vector<QuantizedBlock> quantized(blocks);
  if (layout_of(whole.format).integer()) cpu.kernels.quantize_rows(in, quantized.data(), 0, blocks);
  cpu.share(count, count * whole.panel_bytes / 16, [&](int first, int last) {
    for (int index = first; index < last; ++index) {
      Weights one = whole;
      one.outputs = kBlock, one.data += panels[index] * whole.panel_bytes;
      cpu.kernels.multiply(one, nullptr, in, quantized.data(),
                           {aligned[blocks + index].values, 1, kBlock}, 0, 1);
    }
  });
  std::copy_n(in.data + size_t(blocks) * kBlock, size_t(count) * kBlock, out);
}

}  // namespace leadout
