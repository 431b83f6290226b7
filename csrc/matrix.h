// Weights, packed from a checkpoint's rows into panels.
#pragma once

#include <memory>

#include "cpu.h"

namespace leadout {

class Matrix {
 public:
  Matrix(Arena& arena, Format format, int outputs, int inputs);

  // Fills `count` outputs from output `first`, which must be whole panels. `rows` is
  // [count][row_bytes] in the format `stored`: this matrix's own, or floats to quantize. Returns
  // false if it holds NaN or infinity. `requantizing` says that the floats come from a quantized
  // type.
  bool pack(Cpu& cpu, Format stored, const uint8_t* rows, size_t row_bytes, size_t first,
            size_t count, bool requantizing = false);
  bool pack(Cpu& cpu, Format stored, const uint8_t* rows, size_t row_bytes) {
    return pack(cpu, stored, rows, row_bytes, 0, weights_.outputs);
  }

  const Weights& weights() const { return weights_; }
  size_t bytes() const { return weights_.panel_bytes * blocks_in(weights_.outputs); }

 private:
  Weights weights_;
  std::shared_ptr<uint8_t> memory_;
};

}  // namespace leadout
