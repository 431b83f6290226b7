// Which token each slot of a model's cache holds: a committed text, and drafts that branch from it.
#pragma once

#include <functional>
#include <unordered_map>

#include "pending.h"

namespace leadout::drafting {

// Has the model's cache keep its first `length` slots and then `slots`. Returns how many of the
// first `length` it could keep.
using Keep = std::function<int(int length, const Ids& slots)>;

// What a pass must add to the cache.
struct Addition {
  Ids tokens, parents;
  int scored;       // how many of the last tokens need logits
  Ids rows;         // for each path, its row among the scored ones
  bool moves_text;  // false if the pass only adds to the drafts of the same text
};

class Slots {
 public:
  Slots(Tokens trunk, bool takes_trees)
      : trunk_(std::move(trunk)), trees_(takes_trees), length_(trunk_.size()), live_(length_) {}

  const Tokens& trunk() const { return trunk_; }  // the committed text, in the first slots
  int length() const { return length_; }

  // How many leading tokens of `text` are in the trunk, and the slots of the drafts that match the
  // tokens after those.
  std::pair<int, Ids> find(const Tokens& text) const;

  // Drops all that is not in `text`.
  void rewind(const Tokens& text, const Keep& keep) { drop(text, {}, keep); }

  // Takes up to `rows` more tokens of `text` into the trunk. Returns where they start.
  int prefill(const Tokens& text, int rows, const Keep&);

  // Plans a pass whose logits follow `text` plus each path.
  Addition score(const Tokens& text, std::vector<Ids> paths, const Keep&);

  void resolve(const ChosenTokens&);

 private:
  static uint64_t key(int parent, int32_t token) {
    return uint64_t(uint32_t(parent)) << 32 | uint32_t(token);
  }
  int child(int parent, int32_t token) const;
  // The slots of the longest run of drafts after `parent` that matches `text` from `at` on.
  Ids longest_run(int parent, const Tokens& text, int at) const;

  // Drops all that is neither in `base` nor an ancestor of the last token of a walk after it.
  void drop(const Tokens& base, std::span<const Ids> walks, const Keep&);

  Tokens trunk_;
  bool trees_;
  // The slot of each draft, by parent and token. A pending token may turn out to equal a sibling.
  std::unordered_multimap<uint64_t, int> branches_;
  int length_;
  int live_;  // the length after rejected drafts were last dropped
};

}  // namespace leadout::drafting
