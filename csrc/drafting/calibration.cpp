#include "calibration.h"

#include <cmath>

namespace leadout::drafting {

constexpr double kAgreement = 1.0;  // log-odds for a second drafter's naming the same token
constexpr double kDissent = 0.6;    // weight of the confidence that a drafter put elsewhere
constexpr double kDrift = 0.0005;

double Calibration::Curve::rate(double claim) const {
  return 1 / (1 + std::exp(-std::clamp(slope * claim + shift, -12.0, 6.0)));
}

void Calibration::Curve::learn(double claim, bool right) {
  double expected = rate(claim), weight = std::max(expected * (1 - expected), 0.02);
  double for_slope = slope_variance * claim + covariance;
  double for_shift = covariance * claim + shift_variance;
  double damping = 1 / (1 + weight * (for_slope * claim + for_shift));
  slope = std::max(0.0, slope + for_slope * damping * (right - expected));
  shift += for_shift * damping * (right - expected);
  slope_variance += kDrift / 10 - weight * damping * for_slope * for_slope;
  shift_variance += kDrift - weight * damping * for_shift * for_shift;
  covariance -= weight * damping * for_slope * for_shift;
}

Calibration Calibration::for_new_sequence() const {
  Calibration copy = *this;
  for (auto& [_, curve] : copy.curves_) curve.shift_variance += 0.05;
  return copy;
}

template <class Visit>
void Calibration::for_claims(const Tree& tree, int node, Visit visit) {
  // A drafter whose tokens were pending claimed nothing about them.
  uint8_t active = 0, claiming = ~tree.queued_drafters();
  std::array<double, kMaxDrafters> total{}, dissent{};
  tree.for_children(node, [&](int child) {
    active |= tree[child].named & claiming;
    for (int drafter = 0; drafter < kMaxDrafters; ++drafter)
      total[drafter] += tree[child].confidence[drafter];
  });
  for (int drafter = 0; active >> drafter; ++drafter)
    if (active >> drafter & 1)
      dissent[drafter] = kDissent * std::log(std::max(1 - total[drafter], 0.02));
  tree.for_children(node, [&](int child) {
    const Node& own = tree[child];
    uint8_t named = own.named & claiming;
    if (own.named && !named) return;
    double claim = -kAgreement, odds = 1;
    for (int drafter = 0; active >> drafter; ++drafter) {
      if (named >> drafter & 1) {
        double confidence = std::clamp<double>(own.confidence[drafter], 0.002, 0.998);
        odds *= confidence / (1 - confidence), claim += kAgreement;
      } else {
        claim += dissent[drafter];
      }
    }
    visit(child, curves_[{active, named}], claim + std::log(odds));
  });
}

void Calibration::estimate(Tree& tree, int node) {
  double scale = 1;
  if (!tree[node].estimated) {
    double total = 0;
    for_claims(tree, node, [&](int child, Curve& curve, double claim) {
      total += tree[child].acceptance = tree[child].cut ? 0 : curve.rate(claim);
    });
    scale = 1 / std::max(1.0, total / 0.998);  // at most one child is accepted
    tree[node].estimated = true;
  }
  tree.for_children(node, [&](int child) {
    if (!tree.is_pending(child)) tree[child].acceptance *= scale;
    tree[child].path_acceptance = tree[node].path_acceptance * tree[child].acceptance;
  });
}

void Calibration::learn(const Tree& tree, int node, int32_t chosen) {
  for_claims(tree, node, [&](int child, Curve& curve, double claim) {
    curve.learn(claim, tree[child].token == chosen);
  });
}

}  // namespace leadout::drafting
