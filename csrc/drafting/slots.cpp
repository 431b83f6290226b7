#include "slots.h"

#include <array>
#include <stdexcept>
#include <utility>

namespace leadout::drafting {

// Rejected drafts may pile up this far while no token is committed, as under beam search.
constexpr int kMaxDeadSlots = 96;

int Slots::child(int parent, int32_t token) const {
  auto found = branches_.find(key(parent, token));
  return found == branches_.end() ? -1 : found->second;
}

Ids Slots::longest_run(int parent, const Tokens& text, int at) const {
  Ids run;
  for (; at < text.size(); parent = run.back(), ++at) {
    auto [first, last] = branches_.equal_range(key(parent, text[at]));
    if (first == last) break;
    Ids longest;
    run.push_back(first->second);
    if (std::next(first) == last) continue;
    for (; first != last; ++first)
      if (Ids rest = longest_run(first->second, text, at + 1); rest.size() > longest.size())
        run.back() = first->second, longest = std::move(rest);
    run.insert(run.end(), longest.begin(), longest.end());
    break;
  }
  return run;
}

std::pair<int, Ids> Slots::find(const Tokens& text) const {
  int shared = trunk_.shared_length(text);
  return {shared, shared == trunk_.size() ? longest_run(shared - 1, text, shared) : Ids{}};
}

void Slots::resolve(const ChosenTokens& chosen) {
  for (auto [both, slot] : std::exchange(branches_, {}))
    branches_.emplace(key(int(both >> 32), chosen(int32_t(both))), slot);
}

void Slots::drop(const Tokens& base, std::span<const Ids> walks, const Keep& keep) {
  auto [shared, kept] = find(base);
  int accepted = int(kept.size());
  std::vector<std::array<int, 3>> drafts;  // slot, parent, token
  if (shared == trunk_.size() && shared + accepted == base.size())
    for (const Ids& walk : walks) {
      int parent = accepted ? kept.back() : shared - 1;
      for (size_t depth = 0; depth + 1 < walk.size(); ++depth) {
        int slot = child(parent, walk[depth]);
        if (slot < 0) break;
        drafts.push_back({slot, parent, walk[depth]});
        parent = slot;
      }
    }
  std::sort(drafts.begin(), drafts.end());
  drafts.erase(std::unique(drafts.begin(), drafts.end()), drafts.end());
  for (auto& draft : drafts) kept.push_back(draft[0]);

  // A cache can fall short only within the trunk, and then `kept` is empty.
  if (shared + int(kept.size()) < length_) shared = keep(shared, kept);
  auto renumbered = [&, first = shared, &slots = kept](int slot) {
    if (slot < first) return slot;
    return first + int(std::lower_bound(slots.begin(), slots.end(), slot) - slots.begin());
  };
  branches_.clear();
  for (auto [slot, parent, token] : drafts)
    branches_.emplace(key(renumbered(parent), token), renumbered(slot));
  trunk_ = base.prefix(shared + accepted);
  length_ = live_ = shared + int(kept.size());
}

int Slots::prefill(const Tokens& text, int rows, const Keep& keep) {
  rewind(text, keep);
  int start = trunk_.size();
  trunk_ = text.prefix(start + rows);
  length_ = live_ = trunk_.size();
  return start;
}

Addition Slots::score(const Tokens& text, std::vector<Ids> walks, const Keep& keep) {
  if (!text.size() || walks.empty()) throw std::invalid_argument("nothing to score");
  // The text's last token is treated as a draft, since its logits may be wanted.
  Tokens base = text.prefix(text.size() - 1);
  for (Ids& walk : walks) walk.insert(walk.begin(), text[base.size()]);
  bool same_text = trunk_.equals(base);
  if (!trees_) {  // a token that is scored again must replace its old slot
    auto shorter = [](const Ids& a, const Ids& b) { return a.size() < b.size(); };
    drop(base, {&*std::min_element(walks.begin(), walks.end(), shorter), 1}, keep);
  } else if (!same_text || length_ > live_ + kMaxDeadSlots) {
    drop(base, walks, keep);
  }

  int start = length_;
  Addition added{base.slice(trunk_.size(), base.size()), {}, 0, {}, branches_.empty()};
  added.moves_text |= !same_text;
  for (int row = 0; row < int(added.tokens.size()); ++row) added.parents.push_back(start + row - 1);
  for (const Ids& walk : walks) {
    int parent = base.size() - 1;
    for (size_t depth = 0; depth < walk.size(); ++depth) {
      int slot = child(parent, walk[depth]);
      // Logits are not kept, so a wanted token is scored again even if it is cached.
      if (slot < 0 || (slot < start && depth + 1 == walk.size())) {
        int next = start + int(added.tokens.size());
        if (slot < 0) branches_.emplace(key(parent, walk[depth]), next);
        slot = next;
        added.tokens.push_back(walk[depth]);
        added.parents.push_back(parent);
      }
      parent = slot;
    }
    added.rows.push_back(parent - start);
  }
  trunk_ = std::move(base);
  length_ += int(added.tokens.size());
  int first = *std::min_element(added.rows.begin(), added.rows.end());
  for (int32_t& row : added.rows) row -= first;
  added.scored = int(added.tokens.size()) - first;
  return added;
}

}  // namespace leadout::drafting
