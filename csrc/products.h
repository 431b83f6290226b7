// Shares matrix products out among the threads.
#pragma once

#include <span>

#include "cpu.h"
#include "matrix.h"

namespace leadout {

// A matrix, and a bias that is either empty or padded to whole blocks.
struct Linear {
  std::shared_ptr<Matrix> matrix;
  std::vector<float> bias;

  Linear(std::shared_ptr<Matrix> matrix, std::vector<float> bias);
  int outputs() const { return matrix->weights().outputs; }
  int inputs() const { return matrix->weights().inputs; }
  bool integer() const { return layout_of(matrix->weights().format).integer(); }
};

struct Multiplication {
  const Linear* layer;
  Rows in;
  const QuantizedBlock* quantized;  // `in` in 8 bits, if the layer is of an integer format
  Rows out;
};

// How a product is cut into tasks: each is one panel, or as many small ones as are worth a thread.
struct Split {
  int panels_per_task, tasks;

  Split(const Weights& weights, int rows);
};

// Runs them all in one round of the threads.
void multiply_all(Cpu& cpu, std::span<const Multiplication> jobs);

}  // namespace leadout
