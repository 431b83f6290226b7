// Token recycling (Luo et al. 2024): drafts from the target's own earlier predictions. Every scored
// row, rejected ones too, says what the target expects after the row's last tokens. When those
// tokens come again, its candidates are drafted.
#pragma once

#include <unordered_map>

#include "tree.h"

namespace leadout::drafting {

using Ranked = std::pair<Ids, std::vector<double>>;  // tokens and their logits, best first

class RecyclingTable : public TreeDrafter {
 public:
  static constexpr int kCandidates = 8;  // that are read from a row, and kept for a key

  explicit RecyclingTable(size_t most_keys) : most_keys_(most_keys) {}

  // `rows` has the target's likeliest tokens after each of the tree's scored nodes.
  void learn(const Tree&, const std::vector<Ranked>& rows);

  Candidates candidates(const Tree&, int node) override;

  size_t size() const { return recent_.size() + older_.size(); }

 private:
  struct Entry {
    int count = 0, rows = 0;  // of its candidates, and of the rows that were averaged
    std::array<std::pair<int32_t, float>, kCandidates> candidates;  // likeliest first
  };

  const Entry* find(uint64_t key) const;
  void update(uint64_t key, const Candidates& row, double least_share);

  size_t most_keys_;
  // When the recent keys fill half of the table, the older ones are dropped.
  std::unordered_map<uint64_t, Entry> recent_, older_;
  Candidates scratch_;  // so that an update allocates nothing
};

}  // namespace leadout::drafting
