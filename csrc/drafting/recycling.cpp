#include "recycling.h"

#include <cmath>

namespace leadout::drafting {
namespace {

// By the number of tokens in a key: how much of the target's earlier probability carries over, and
// the least weight of a new row against those that the key already had.
constexpr int kOrders = 4;
constexpr std::array<double, kOrders> kTrust = {0.15, 0.35, 0.5, 0.6};
constexpr std::array<double, kOrders> kLeastShare = {0.02, 0.25, 0.5, 0.5};
constexpr double kLeastConfidence = 0.002;

// For each order, a hash of that many tokens up to the node. A collision costs only a wrong draft.
std::array<uint64_t, kOrders> keys_at(const Tree& tree, int node) {
  std::array<uint64_t, kOrders> keys{};
  for (int order = 1; order < kOrders; ++order) {
    uint64_t key = keys[order - 1] + uint32_t(tree.token_before(node, order - 1)) + 1;
    key *= 0x9e3779b97f4a7c15;
    keys[order] = key ^ key >> 29;
  }
  return keys;
}

void add(TreeDrafter::Candidates& candidates, int32_t token, double probability) {
  for (auto& [known, sum] : candidates)
    if (known == token) return void(sum += probability);
  candidates.emplace_back(token, probability);
}

void sort_likeliest_first(TreeDrafter::Candidates& candidates) {
  std::sort(candidates.begin(), candidates.end(),
            [](const auto& a, const auto& b) { return a.second > b.second; });
}

}  // namespace

const RecyclingTable::Entry* RecyclingTable::find(uint64_t key) const {
  for (auto* table : {&recent_, &older_})
    if (auto found = table->find(key); found != table->end()) return &found->second;
  return nullptr;
}

void RecyclingTable::update(uint64_t key, const Candidates& row, double least_share) {
  if (2 * recent_.size() >= most_keys_) older_ = std::move(recent_), recent_ = {};
  auto [place, is_new] = recent_.try_emplace(key);
  Entry& entry = place->second;
  if (auto moved = is_new ? older_.find(key) : older_.end(); moved != older_.end())
    entry = moved->second, older_.erase(moved);

  entry.rows = std::min(entry.rows + 1, 1000);
  double share = std::max(1.0 / entry.rows, least_share);
  Candidates& merged = scratch_;
  merged.clear();
  for (auto [token, probability] : std::span(entry.candidates).first(entry.count))
    merged.emplace_back(token, (1 - share) * probability);
  for (auto [token, probability] : row) add(merged, token, share * probability);
  sort_likeliest_first(merged);
  entry.count = std::min(int(merged.size()), kCandidates);
  std::copy_n(merged.begin(), entry.count, entry.candidates.begin());
}

void RecyclingTable::learn(const Tree& tree, const std::vector<Ranked>& rows) {
  Candidates row;
  // The likeliest rows go last, so that they weigh the most.
  for (size_t place = std::min(rows.size(), tree.scored().size()); place-- > 0;) {
    const auto& [tokens, logits] = rows[place];
    double total = 0;
    row.clear();
    for (size_t i = 0; i < std::min(tokens.size(), logits.size()); ++i)
      total += row.emplace_back(tokens[i], std::exp(logits[i] - logits[0])).second;
    if (row.empty() || !std::isfinite(total)) continue;
    for (auto& [_, weight] : row) weight /= total;
    auto keys = keys_at(tree, tree.scored()[place]);
    for (int order = 0; order < kOrders; ++order) update(keys[order], row, kLeastShare[order]);
  }
}

TreeDrafter::Candidates RecyclingTable::candidates(const Tree& tree, int node) {
  Candidates found;
  found.reserve(kOrders * kCandidates);
  auto keys = keys_at(tree, node);
  double left = 1;  // a shorter key gets the probability that the longer ones leave
  for (int order = kOrders - 1; order >= 0; --order) {
    const Entry* entry = find(keys[order]);
    if (!entry) continue;
    for (auto [token, probability] : std::span(entry->candidates).first(entry->count))
      add(found, token, left * kTrust[order] * probability);
    left *= 1 - kTrust[order];
  }
  std::erase_if(found, [](const auto& candidate) { return candidate.second < kLeastConfidence; });
  return found;
}

}  // namespace leadout::drafting
