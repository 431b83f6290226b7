// Logits to distributions, and draws from them, with the same bits everywhere.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernel_set.h"
#include "shared/noise.h"

namespace leadout {

using Values = std::span<const float>;

struct Truncation {
  double temperature;  // 0 is greedy
  int top_k;           // 0 is off
  double top_p, min_p;
};

struct Ranked {
  std::vector<int> ids;
  std::vector<double> scores;
};

// These two throw std::domain_error unless the largest logit is finite.
void distribution(const KernelSet&, Values logits, Truncation, float* probs);
void log_softmax(const KernelSet&, Values logits, float* out);

// The `count` largest values above minus infinity, best first. Ties go to the lower id.
Ranked top(Values values, int count);

// The `count` largest of log(weight) + Gumbel noise, best first. A token's noise depends on the
// key and its id alone.
Ranked gumbel_top(Values weights, uint64_t key, int count);

// A counter-based generator: `mix` derives keys, and `uniform` lies strictly inside (0, 1).
double uniform(uint64_t key, uint64_t counter);

// The sum in a fixed order.
double total(Values values);

}  // namespace leadout
