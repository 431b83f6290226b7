// A recorded list of kernel calls. Python says once what a model does; a pass replays the list
// with no Python in between.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "batch.h"
#include "experts.h"
#include "products.h"

namespace leadout {

class Program {
 public:
  using Register = int;
  using Vector = std::vector<float>;
  static constexpr Register kNone = -1;

  struct Product {
    Linear layer;
    Register out;
  };

  // A register's rows in the caller's memory, as [row][width].
  template <class Float>
  struct Outside {
    Register index;
    Float* data;
  };

  // A layer's keys and values: which of the cache shapes, and which layer of that.
  struct CacheLayer {
    int group, layer;
  };

  Program(std::shared_ptr<Cpu> cpu, StateShapes shapes);

  // A place for activations: of every row in a pass, or of the scored rows only.
  Register add_register(int width, bool scored);

  void embed(Register out, std::shared_ptr<Matrix> table, bool by_position);
  void normalize(Register out, Register in, Vector weight, Vector bias, float epsilon,
                 bool centered);
  void normalize_heads(Register out, Register in, Vector weight, float epsilon);
  void multiply(Register in, std::vector<Product> products);
  void activate(Register out, Register in, Register times, Activation kind);
  void add(Register out, Register a, Register b);
  void join(Register out, Register left, Register right);
  void columns(Register out, Register in, int first);
  void scale(Register out, Register in, float factor);
  // Multiplies each row by the one value in its row of `factors`.
  void scale_rows(Register out, Register in, Register factors);
  // Multiplies each row by 1 + growth * log(1 + floor(position / period)).
  void scale_by_position(Register out, Register in, int period, double growth);
  // `base` is [tap][column]. See ConvolveRows in kernels/operations.py.
  void convolve_rows(Register out, Register in, Register factors, std::vector<Vector> base);
  void rotate(Register out, Register in, int head_size, Vector frequencies);
  void store(Register keys, Register values, CacheLayer where);
  void attend(Register out, Register queries, CacheLayer where, Sees sees, float scale, Vector bias,
              int window, Vector sinks);
  void mix_experts(Register out, Register in, Register logits, std::shared_ptr<Experts> experts);
  // `convolution` is [tap][channel]. See DeltaNet for the rest.
  void recur(Register out, Register channels, Register decays, Register step_sizes, int layer,
             std::vector<Vector> convolution, Vector log_rates, Vector rate_biases, bool tiled);
  void select(Register out, Register in);

  const StateShapes& shapes() const { return shapes_; }
  int width(Register index) const { return registers_.at(index).width; }
  const RowSet& rows_of(Register index, const Batch& batch) const {
    return registers_.at(index).scored ? batch.scored : batch.all;
  }
  size_t count(Register index, const Batch& batch) const {
    return rows_of(index, batch).rows.size();
  }
  void run(const Batch& batch, const std::vector<Outside<const float>>& inputs,
           const std::vector<Outside<float>>& results);

 private:
  struct Slot {
    int width;
    bool scored;
    Rows rows;
  };

  struct Rotary {
    Vector frequencies;
    Vector turns;  // for each row of this pass, the cosines and then the sines
  };

  void expect(Register index, int width, bool scored) const;
  void expect_alike(Register a, Register b) const;
  void expect_heads(Register index, int head_size) const;
  CacheShape cache_of(CacheLayer where) const;
  Rows rows(Register index) const { return registers_[index].rows; }
  void prepare(const Batch& batch);
  void run_products(Rows in, const std::vector<Product>& products);

  std::shared_ptr<Cpu> cpu_;
  const KernelSet& kernels_;
  StateShapes shapes_;
  std::vector<Slot> registers_;
  std::vector<std::function<void(const Batch&)>> steps_;
  std::vector<Rotary> rotaries_;
  Scratch workspace_, scratch_;  // for the registers, and for what one step needs besides
  QuantizedBlock* quantized_ = nullptr;
  ForkSafeMutex running_;
};

}  // namespace leadout
