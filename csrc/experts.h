// A mixture of experts. Each row is routed by itself and adds its experts in rising order, so its
// bits do not depend on the other rows. A pass reads each expert once, for all the rows it has.
#pragma once

#include "products.h"

namespace leadout {

struct Expert {
  Linear gate, up, down;
  float scale;  // multiplies the router's weight
};

class Experts {
 public:
  // With `normalized`, a row's weights are the softmax of its chosen logits, and otherwise their
  // shares of the softmax of all. A `limit` above 0 replaces `activation` with gpt-oss's clamped
  // one.
  Experts(std::vector<Expert> experts, int per_row, bool normalized, Activation activation,
          float limit, float sharpness);

  int count() const { return int(experts_.size()); }
  int width() const { return experts_[0].gate.inputs(); }
  void run(Cpu& cpu, Scratch& scratch, Rows in, Rows logits, Rows out) const;

 private:
  struct Route {
    int expert;
    float weight;
  };
  void route(const KernelSet& kernels, Rows logits, int row, Route* routes) const;

  std::vector<Expert> experts_;
  int per_row_;
  bool normalized_;
  Activation activation_;
  float limit_, sharpness_;
};

}  // namespace leadout
