// A step's draft tree, as one array of nodes. A chain is a tree with one branch, and plain decoding
// is a bare root.
#pragma once

#include <array>
#include <optional>

#include "pending.h"

namespace leadout::drafting {

constexpr int kRoot = 0, kNone = -1;
constexpr int kMaxDrafters = 8;  // of one sequence, so that a set of them fits in a byte

struct Node {
  int32_t token = kNone;
  int parent = kNone, depth = 0;
  int first_child = kNone, next_sibling = kNone;
  int place = kNone;       // among the nodes that the target scores
  uint8_t queried = 0;     // the drafters that were asked what follows this node
  uint8_t named = 0;       // the drafters that proposed it
  int8_t rank = kNone;     // among a drafter's pending tokens, if it began as one
  bool cut = false;        // it will not be scored, but the calibration still learns from it
  bool allowed = false;    // whether a grammar has already passed it
  bool estimated = false;  // whether its children's `acceptance` is up to date
  std::array<float, kMaxDrafters> confidence{};  // of each drafter that proposed it
  double acceptance = 1;       // the estimated probability of being accepted if its parent is
  double path_acceptance = 1;  // the same for the whole path from the root
};

// What a drafter proposed after one node. See `leadout.Draft`.
struct Draft {
  Ids tokens;
  std::optional<std::vector<double>> confidence;
  std::optional<Ids> parents;
};

class Tree {
 public:
  // `attach` returns these in place of a node.
  static constexpr int kUnused = -1, kNotAToken = -2;

  Tree(Tokens text, Ids end_tokens, int vocab_size)
      : text_(std::move(text)), end_(std::move(end_tokens)), vocab_size_(vocab_size) {}

  const Tokens& text() const { return text_; }  // the committed text, which the tree continues
  Node& operator[](int node) { return nodes_.at(node); }
  const Node& operator[](int node) const { return nodes_.at(node); }
  int size() const { return int(nodes_.size()); }

  template <class Visit>
  void for_children(int node, Visit visit) const {
    for (int at = (*this)[node].first_child; at != kNone; at = nodes_[at].next_sibling) visit(at);
  }

  Ids path(int node) const;
  int32_t token_before(int node, int distance) const;  // 0 is the node's own; kNone past the start
  bool ends_at(int node) const;
  int child(int node, int32_t token) const;
  int find(IdSpan path) const;
  Ids chain(int node) const;  // the node's first child, that one's first, and so on

  // Records that a drafter proposed `token` after `parent`, and returns the token's node.
  int vote(int parent, int drafter, int32_t token, double confidence);

  // Adds what is usable of a draft below `onto`: no deeper than `limit`, and with `one_branch` only
  // its first branch. Returns the node of each token.
  Ids attach(int onto, int drafter, const Draft&, int limit, bool one_branch);

  // Adds a pending token, which a drafter ranked at `rank` and which has this acceptance.
  int add_pending(int parent, int drafter, int32_t token, int rank, double acceptance);
  bool is_pending(int node) const { return (*this)[node].token < kNone; }
  uint8_t queued_drafters() const { return queued_; }  // those that added pending tokens

  // Puts the real tokens in place of the pending ones, and merges siblings that turn out equal.
  // Returns, for each node that is scored now, its earlier place.
  Ids resolve(const ChosenTokens&);

  void remove(int node);
  void cut_children(int node);

  // Under beam search, a step starts from several paths. They become the roots.
  Ids start_from(const std::vector<Ids>& paths);

  // The nodes that the target scores: the roots, then drafts, parents first.
  const Ids& scored() const { return scored_; }
  int drafted() const { return int(scored_.size()) - roots_; }
  void add_scored(IdSpan drafts);
  int scored_child(int node, int32_t token) const;

  // The tokens of the likeliest scored child, of its likeliest, and so on.
  Ids likeliest_chain(int node) const;

  // How many of the scored drafts that this drafter proposed were accepted, and rejected.
  std::pair<int, int> outcomes(int drafter, IdSpan accepted) const;

 private:
  int add_child(int parent, int32_t token);
  void merge_children(int node, int into, const std::vector<Node>& before, Ids& merged);

  Tokens text_;
  Ids end_;
  int vocab_size_, roots_ = 1;
  uint8_t queued_ = 0;
  std::vector<Node> nodes_{Node{.place = 0}};
  Ids scored_{kRoot};
};

// A drafter that is cheap enough to be asked about every node while the planner grows the tree.
class TreeDrafter {
 public:
  virtual ~TreeDrafter() = default;

  // The tokens that may follow the node, each with the drafter's confidence in it.
  using Candidates = std::vector<std::pair<int32_t, double>>;
  virtual Candidates candidates(const Tree&, int node) = 0;
};

}  // namespace leadout::drafting
