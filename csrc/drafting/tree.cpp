#include "tree.h"

#include <numeric>
#include <stdexcept>
#include <utility>

namespace leadout::drafting {

constexpr double kUnstatedConfidence = 0.6;

Ids Tree::path(int node) const {
  Ids tokens((*this)[node].depth);
  for (; node != kRoot; node = nodes_[node].parent)
    tokens[nodes_[node].depth - 1] = nodes_[node].token;
  return tokens;
}

int32_t Tree::token_before(int node, int distance) const {
  for (; node != kRoot && distance; --distance) node = nodes_[node].parent;
  if (node != kRoot) return nodes_[node].token;
  return distance < text_.size() ? text_[text_.size() - 1 - distance] : kNone;
}

bool Tree::ends_at(int node) const {
  return node != kRoot && std::find(end_.begin(), end_.end(), (*this)[node].token) != end_.end();
}

int Tree::child(int node, int32_t token) const {
  int at = (*this)[node].first_child;
  while (at != kNone && nodes_[at].token != token) at = nodes_[at].next_sibling;
  return at;
}

int Tree::find(IdSpan path) const {
  int node = kRoot;
  for (size_t depth = 0; depth < path.size() && node != kNone; ++depth)
    node = child(node, path[depth]);
  return node;
}

Ids Tree::chain(int node) const {
  Ids below;
  for (int at = (*this)[node].first_child; at != kNone;) {
    if (!nodes_[at].cut) below.push_back(at);
    at = nodes_[at].cut ? nodes_[at].next_sibling : nodes_[at].first_child;
  }
  return below;
}

int Tree::add_child(int parent, int32_t token) {
  int* link = &(*this)[parent].first_child;
  for (; *link != kNone; link = &nodes_[*link].next_sibling)
    if (nodes_[*link].token == token) return *link;
  *link = size();
  nodes_.push_back({.token = token, .parent = parent, .depth = nodes_[parent].depth + 1});
  return size() - 1;
}

int Tree::vote(int parent, int drafter, int32_t token, double confidence) {
  int node = add_child(parent, token);
  Node& own = nodes_[node];
  own.confidence.at(drafter) = float(confidence);
  own.named |= 1 << drafter;
  if (own.cut) own.cut = false, own.first_child = kNone;
  nodes_[parent].queried |= 1 << drafter;
  nodes_[parent].estimated = false;
  return node;
}

Ids Tree::attach(int onto, int drafter, const Draft& draft, int limit, bool one_branch) {
  int count = int(draft.tokens.size());
  if (drafter < 0 || drafter >= kMaxDrafters) throw std::out_of_range("too many drafters");
  if ((draft.parents && int(draft.parents->size()) != count) ||
      (draft.confidence && int(draft.confidence->size()) != count))
    throw std::invalid_argument("a draft's lists differ in length");
  (*this)[onto].queried |= 1 << drafter;
  Ids added(count, kUnused);
  for (int index = 0; index < count; ++index) {
    int follows = draft.parents ? (*draft.parents)[index] : index - 1;
    int parent = follows == -1 ? onto : follows >= 0 && follows < index ? added[follows] : kUnused;
    if (parent < 0 || nodes_[parent].depth - nodes_[onto].depth >= limit) continue;
    if ((parent != onto && ends_at(parent)) || (one_branch && !chain(parent).empty())) continue;
    int32_t token = draft.tokens[index];
    double stated = draft.confidence ? (*draft.confidence)[index] : kUnstatedConfidence;
    if (!(stated >= 0 && stated <= 1)) stated = kUnstatedConfidence;
    bool is_token = token >= 0 && token < vocab_size_;
    added[index] = is_token ? vote(parent, drafter, token, stated) : kNotAToken;
  }
  return added;
}

int Tree::add_pending(int parent, int drafter, int32_t token, int rank, double acceptance) {
  if (drafter < 0 || drafter >= kMaxDrafters) throw std::out_of_range("too many drafters");
  int node = vote(parent, drafter, token, acceptance);
  nodes_[node].rank = int8_t(rank), nodes_[node].acceptance = acceptance;
  queued_ |= 1 << drafter;
  return node;
}

Ids Tree::resolve(const ChosenTokens& chosen) {
  Ids places(queued_ ? 0 : scored_.size());
  std::iota(places.begin(), places.end(), 0);
  if (!queued_) return places;
  for (Node& node : nodes_) node.token = chosen(node.token);
  const std::vector<Node> before = nodes_;
  for (Node& node : nodes_) node.first_child = node.next_sibling = node.place = kNone;
  Ids merged(size(), kNone), scored = std::exchange(scored_, {});
  merge_children(kRoot, merged[kRoot] = kRoot, before, merged);
  for (int place = 0; place < int(scored.size()); ++place) {
    int node = merged[scored[place]];
    if (node == kNone || nodes_[node].place != kNone) continue;
    add_scored({&node, 1});
    places.push_back(place);
  }
  return places;
}

// Equal siblings have equal logits, so the row of either serves for both.
void Tree::merge_children(int node, int into, const std::vector<Node>& before, Ids& merged) {
  if (ends_at(into)) return;
  for (int at = before[node].first_child; at != kNone; at = before[at].next_sibling) {
    const Node& own = before[at];
    if (own.token < 0 || own.token >= vocab_size_) continue;
    int* link = &nodes_[into].first_child;
    while (*link != kNone && nodes_[*link].token != own.token) link = &nodes_[*link].next_sibling;
    if (*link == kNone) *link = at, nodes_[at].parent = into;
    Node& kept = nodes_[merged[at] = *link];
    kept.queried |= own.queried, kept.named |= own.named;
    kept.rank = std::max(kept.rank, own.rank);
    kept.acceptance = std::max(kept.acceptance, own.acceptance);
    for (int drafter = 0; drafter < kMaxDrafters; ++drafter)
      kept.confidence[drafter] = std::max(kept.confidence[drafter], own.confidence[drafter]);
    merge_children(at, merged[at], before, merged);
  }
}

void Tree::remove(int node) {
  Node& parent = (*this)[(*this)[node].parent];
  int* link = &parent.first_child;
  while (*link != kNone && *link != node) link = &nodes_[*link].next_sibling;
  if (*link == node) *link = nodes_[node].next_sibling;
  parent.estimated = false;
}

void Tree::cut_children(int node) {
  for_children(node, [&](int child) { nodes_[child].cut = true; });
}

Ids Tree::start_from(const std::vector<Ids>& paths) {
  Ids roots;
  for (const Ids& path : paths) {
    int node = kRoot;
    for (int32_t token : path) node = add_child(node, token);
    roots.push_back(node);
  }
  nodes_[kRoot].place = kNone;
  scored_.clear();
  add_scored(roots);
  roots_ = int(roots.size());
  return roots;
}

void Tree::add_scored(IdSpan drafts) {
  for (int node : drafts) {
    (*this)[node].place = int(scored_.size());
    scored_.push_back(node);
  }
}

int Tree::scored_child(int node, int32_t token) const {
  int found = child(node, token);
  return found != kNone && nodes_[found].place != kNone ? found : kNone;
}

Ids Tree::likeliest_chain(int node) const {
  for (Ids tokens;; tokens.push_back(nodes_[node].token)) {
    int best = kNone;
    for_children(node, [&](int child) {
      if (nodes_[child].place == kNone) return;
      if (best == kNone || nodes_[child].acceptance > nodes_[best].acceptance) best = child;
    });
    if ((node = best) == kNone) return tokens;
  }
}

std::pair<int, int> Tree::outcomes(int drafter, IdSpan accepted) const {
  int proposed = 0, kept = 0, node = kRoot;
  for (int scored : scored_) proposed += nodes_[scored].named >> drafter & 1;
  for (int32_t token : accepted) {
    if ((node = scored_child(node, token)) == kNone) break;
    kept += nodes_[node].named >> drafter & 1;
  }
  return {kept, proposed - kept};
}

}  // namespace leadout::drafting
