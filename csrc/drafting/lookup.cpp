#include "lookup.h"

namespace leadout::drafting {
namespace {

constexpr int kHashBits = 13;
constexpr int kMostVisited = 32;  // of the latest occurrences, for each length of n-gram
constexpr size_t kMostCandidates = 6;
// A lone match of n tokens is continued about n / (n + kNovelty) of the time.
constexpr double kNovelty = 3;

// Of the `order` tokens before `end`.
uint32_t hash(const int32_t* end, int order) {
  uint32_t mixed = 0;
  for (const int32_t* at = end - order; at < end; ++at) mixed = (mixed + *at) * 0x9e3779b1u;
  return mixed >> (32 - kHashBits);
}

}  // namespace

LookupIndex::LookupIndex(Ids source) : chains_{{{4, {}, {}}, {2, {}, {}}, {1, {}, {}}}} {
  for (Chains& chains : chains_) chains.latest.assign(1 << kHashBits, kNone);
  for (int32_t token : source) push(token);
}

void LookupIndex::push(int32_t token) {
  int position = int(ids_.size());
  for (Chains& chains : chains_) {
    chains.previous.push_back(kNone);
    if (position < chains.order) continue;
    int32_t& latest = chains.latest[hash(ids_.data() + position, chains.order)];
    chains.previous.back() = latest, latest = position;
  }
  ids_.push_back(token);
}

void LookupIndex::pop() {
  ids_.pop_back();
  int position = int(ids_.size());
  for (Chains& chains : chains_) {
    if (position >= chains.order)
      chains.latest[hash(ids_.data() + position, chains.order)] = chains.previous.back();
    chains.previous.pop_back();
  }
}

void LookupIndex::follow(const Tokens& text) {
  int shared = followed_.shared_length(text);
  for (int length = followed_.size(); length > shared; --length) pop();
  for (int at = shared; at < text.size(); ++at) push(text[at]);
  followed_ = text;
}

TreeDrafter::Candidates LookupIndex::candidates(const Tree& tree, int node) {
  follow(tree.text());
  // The last tokens up to the node, right-aligned.
  std::array<int32_t, kLongestMatch> recent;
  int known = 0;
  for (; node != kRoot && known < kLongestMatch; node = tree[node].parent)
    recent[kLongestMatch - ++known] = tree[node].token;
  for (int at = int(ids_.size()); at > 0 && known < kLongestMatch;)
    recent[kLongestMatch - ++known] = ids_[--at];
  const int32_t* end = recent.data() + kLongestMatch;

  // A match weighs the cube of its length, so short ones count only where there is no long one.
  Candidates found;
  int longest = 0, counted_from = kLongestMatch + 1;
  double total = 0;
  for (const Chains& chains : chains_) {
    int position = known < chains.order ? kNone : chains.latest[hash(end, chains.order)];
    for (int visited = 0; position != kNone && visited < kMostVisited; ++visited) {
      int length = 0, most = std::min({known, position, counted_from});
      while (length < most && ids_[position - 1 - length] == end[-1 - length]) ++length;
      if (length >= chains.order && length < counted_from) {
        int32_t token = ids_[position];
        auto entry = std::find_if(found.begin(), found.end(),
                                  [&](const auto& other) { return other.first == token; });
        double weight = length * length * length;
        (entry == found.end() ? found.emplace_back(token, 0) : *entry).second += weight;
        total += weight, longest = std::max(longest, length);
      }
      position = chains.previous[position];
    }
    counted_from = chains.order;
  }
  // The sort is stable, so a tie goes to the latest occurrence.
  std::stable_sort(found.begin(), found.end(), [](auto a, auto b) { return a.second > b.second; });
  found.resize(std::min(found.size(), kMostCandidates));
  for (auto& [_, weight] : found) weight /= total + kNovelty * longest * longest;
  return found;
}

}  // namespace leadout::drafting
