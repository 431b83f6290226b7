// Calibrates the drafters' confidence into the probability that a draft is accepted.
#pragma once

#include <map>

#include "tree.h"

namespace leadout::drafting {

class Calibration {
 public:
  // A copy that starts from the current estimates, but adapts quickly.
  Calibration for_new_sequence() const;

  // Sets the acceptance and the path acceptance of the node's children.
  void estimate(Tree&, int node);

  // The target chose this token after the node.
  void learn(const Tree&, int node, int32_t chosen);

 private:
  // rate = sigmoid(slope * claim + shift), by online Bayesian logistic regression.
  struct Curve {
    double slope = 1, shift = 0;
    double slope_variance = 0.1, shift_variance = 0.5, covariance = 0;

    double rate(double claim) const;
    void learn(double claim, bool right);
  };

  // Calls visit(child, curve, claim), where the claim is the drafters' joint log-odds.
  template <class Visit>
  void for_claims(const Tree&, int node, Visit);

  // By the drafters that proposed anything after a node, and those of them that named the token.
  std::map<std::pair<uint8_t, uint8_t>, Curve> curves_;
};

}  // namespace leadout::drafting
