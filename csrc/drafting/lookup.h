// Lookup for trees: every token that followed an earlier match of the text's suffix is a candidate.
#pragma once

#include "tree.h"

namespace leadout::drafting {

constexpr int kLongestMatch = 64;  // a longer one says no more about the next token

// An index of one sequence's n-grams, so that the work for a node does not grow with the context.
class LookupIndex : public TreeDrafter {
 public:
  // `source` is an encoder's prompt, which is searched too.
  explicit LookupIndex(Ids source);

  Candidates candidates(const Tree&, int node) override;

 private:
  // For one length of n-gram, hash chains of the positions that such an n-gram precedes.
  struct Chains {
    int order;
    Ids latest;    // by hash
    Ids previous;  // by position, the one before it with the same hash
  };

  void follow(const Tokens&);
  void push(int32_t token);
  void pop();

  Tokens followed_;
  Ids ids_;  // the source, then the followed text
  std::array<Chains, 3> chains_;
};

}  // namespace leadout::drafting
