#include "planner.h"

#include <cmath>
#include <queue>
#include <stdexcept>

namespace leadout::drafting {
namespace {

constexpr double kFree = 0.01;    // a drafter that takes less than this share of a pass is free
constexpr double kDearRow = 0.8;  // in a batch, stop drafting once a row costs this much of a step
constexpr int kWideRows = 16;     // rows are cheap if this many cost less than kWideCost passes
constexpr double kWideCost = 1.5;
constexpr double kLeastAcceptance = 0.002;  // less likely drafts are never verified
constexpr double kLeastBranch = 0.04;  // less likely side branches of a block are not continued
constexpr int kExpectedTokens = 128;   // still to come in an answer, unless max_tokens allows fewer
constexpr int kMaxQueries = 8;         // from one sequence, in one call of a drafter

constexpr int kRowProbe = 48;  // the fewest steps between passes that try more rows than pay
constexpr double kRowProbeShare = 0.003;  // of the time, which such passes may cost
constexpr double kThinGain = 1.5;         // below this speed-up, a plain step loses little

// Planning a step takes the host about this long. After kPatience steps without a draft, planning
// may use only kPlanningShare of the time. That matters when a pass takes a few milliseconds.
constexpr double kPlanningSeconds = 50e-6, kPlanningShare = 0.004;
constexpr int kPatience = 24, kLongestRest = 16;

int more_than(int drafts) { return drafts + 2 + drafts / 4; }

// Whether a drafter may still be asked what follows a node. Only its own drafter can continue a
// pending token.
bool is_open(const Tree& tree, int node, int drafter, int depth) {
  if (tree.is_pending(node) && !(tree[node].named >> drafter & 1)) return false;
  return !(tree[node].queried >> drafter & 1) && tree[node].depth < depth && !tree.ends_at(node);
}

void add_levels(Tree& tree, int onto, int drafter, std::span<const Ids> levels,
                std::span<const double> rates, double reached, bool is_first_branch) {
  for (int rank = 0; rank < int(std::min(levels[0].size(), rates.size())); ++rank) {
    int node = tree.add_pending(onto, drafter, levels[0][rank], rank, rates[rank]);
    bool is_first = is_first_branch && rank == 0;
    if (levels.size() > 1 && (is_first || reached * rates[rank] >= kLeastBranch))
      add_levels(tree, node, drafter, levels.subspan(1), rates, reached * rates[rank], is_first);
  }
}

}  // namespace

Planner::Planner(std::shared_ptr<RowCosts> target, std::vector<DrafterRecord> drafters, int rows)
    : target_(std::move(target)),
      drafters_(std::move(drafters)),
      tree_rows_(std::clamp(rows, 1, kMaxRows)),
      tokens_left_(kExpectedTokens) {
  if (drafters_.size() > kMaxDrafters) throw std::out_of_range("too many drafters");
}

Planner Planner::for_new_sequence(int prompt_tokens, int shared) const {
  Planner next(target_, drafters_, tree_rows_);
  for (int index = 0; index < int(drafters_.size()); ++index)
    next.drafters_[index] =
        index < shared ? drafters_[index].for_new_sequence(prompt_tokens) : DrafterRecord{};
  next.calibration_ = calibration_.for_new_sequence();
  next.since_row_probe_ = since_row_probe_;
  return next;
}

double Planner::pass(int drafts) const {
  return (*target_)(batch_size_ * (roots_ + drafts)) / batch_size_;
}

// Tokens per second. It is never below the rate of plain decoding, which is always an option.
double Planner::rate() const { return std::max(1.0, tokens_ / time_) / pass(0); }

double Planner::row_price(int drafts, int more) const {
  return rate() * (pass(drafts + more) - pass(drafts));
}

double Planner::query_seconds(const DrafterRecord& record, int queries) const {
  int sequences = std::max(still_drafting, 1);
  // Beyond the widest call that was timed, a drafter is taken to slow down as the target does.
  const RowCosts& costs = record.totals->costs;
  int rows = sequences * queries, timed = std::min(rows, costs.most_rows());
  double beyond = sequences > 1 ? costs(timed) * (*target_)(rows) / (*target_)(timed) : 0;
  return std::max(costs(rows), beyond) / sequences;
}

void Planner::set_missing(int index, int tokens, bool prefilled, int tokens_left) {
  DrafterRecord& record = drafter(index);
  record.set_missing(tokens, prefilled, pass(0));
  // Only the first sequence of a batch probes a drafter whose cost is unknown.
  record.waits = place_ > 0 && !record.timed();
  tokens_left_ = std::max(tokens_left, 1);
}

bool Planner::would_query(int index) const {
  DrafterRecord record = drafters_.at(index);
  record.prefilled = true;
  const double miss[] = {1};
  return may_draft() && (record.probe_due() || queries_that_pay(record, miss, row_price(0)));
}

void Planner::begin_step(int roots, int place, int batch_size, bool beside_prefill) {
  ++steps_, ++since_row_probe_;
  roots_ = roots, batch_size_ = std::max(batch_size, 1), beside_prefill_ = beside_prefill;
  place_ = place, draft_seconds_ = 0;
  for (DrafterRecord& record : drafters_) record.begin_step(pass(0), batch_size_ > 1);
  double probe_cost = pass(more_than(last_drafts_)) - pass(last_drafts_);
  probes_rows_ =
      since_row_probe_ >= kRowProbe && probe_cost <= kRowProbeShare * since_row_probe_ * pass(0);
}

bool Planner::may_draft() const {
  // The engine's first decoding step has no drafts, and shows what a pass costs.
  if (!target_->known() || beside_prefill_ || resting_) return false;
  return batch_size_ == 1 || pass(1) < (1 + kDearRow) * pass(0);
}

bool Planner::rows_are_cheap() const { return pass(kWideRows - 1) < kWideCost * pass(0); }

int Planner::drafts_to_verify(const Tree& tree, IdSpan drafts) const {
  int best = 0, most = std::min(int(drafts.size()), tree_rows_ - 1);
  double best_profit = 0, tokens = 0, per_second = rate(), bare = pass(0);
  for (int count = 1; count <= most; ++count) {
    tokens += tree[drafts[count - 1]].path_acceptance;
    double profit = tokens - per_second * (pass(count) - bare);
    if (profit > best_profit) best = count, best_profit = profit;
  }
  return best;
}

int Planner::queries_that_pay(const DrafterRecord& record, std::span<const double> misses,
                              double price) const {
  if (!record.prefilled || record.waits) return 0;
  bool timed = record.totals->costs.known();
  misses = misses.first(std::min<size_t>(misses.size(), timed ? kMaxQueries : 1));
  if (timed && query_seconds(record, 1) + record.prefill_seconds() < kFree * pass(0))
    return int(std::count_if(misses.begin(), misses.end(),
                             [&](double miss) { return miss > std::min(2 * price, 0.9); }));
  // The drafter's prefill is amortized over the rest of the answer, at about one query a token.
  double best_profit = rate() * record.prefill_seconds() / std::min(tokens_left_, kExpectedTokens);
  double tokens = 0;
  int best = 0;
  for (int count = 1; count <= int(misses.size()); ++count) {
    double accepted = misses[count - 1] * record.hit_rate;
    tokens += accepted - price;
    for (int depth = 1; depth < record.block; ++depth)  // a later token gets a row only if it pays
      tokens += std::max((accepted *= record.hit_rate) - price, 0.0);
    double profit = tokens - rate() * query_seconds(record, count);
    if (profit > best_profit) best = count, best_profit = profit;
  }
  return best;
}

void Planner::grow(Tree& tree, const TreeDrafters& drafters, int depth, const Grammar& allows) {
  // By the number of drafts so far, the price of the cheapest row that could still be added.
  std::array<double, kMaxRows> floor;
  double cheapest = 1, per_second = rate();
  for (int drafts = tree_rows_ - 1; drafts >= 0; --drafts) {
    cheapest = std::min(cheapest, per_second * (pass(drafts + 1) - pass(drafts)));
    bool probed = probes_rows_ && drafts < more_than(last_drafts_);
    floor[drafts] = std::max(probed ? 0 : cheapest, kLeastAcceptance);
  }

  // A child is less likely than its parent, so the nodes come out parents first.
  std::priority_queue<std::pair<double, int>> frontier;
  frontier.emplace(1.0, kRoot);
  ranked_.clear();
  while (!frontier.empty() && int(ranked_.size()) < tree_rows_) {
    auto [acceptance, node] = frontier.top();
    frontier.pop();
    if (node != kRoot) {
      if (acceptance <= floor[ranked_.size() - 1]) break;
      if (allows && !tree[node].allowed && !(tree[node].allowed = allows(node))) {
        tree.remove(node);
        continue;
      }
    }
    ranked_.push_back(node);
    for (auto [index, drafter] : drafters) {
      if (!is_open(tree, node, index, depth)) continue;
      for (auto [token, confidence] : drafter->candidates(tree, node))
        tree.vote(node, index, token, confidence);
      tree[node].queried |= 1 << index;
    }
    calibration_.estimate(tree, node);
    tree.for_children(node, [&](int child) {
      if (tree[child].path_acceptance > kLeastAcceptance)
        frontier.emplace(tree[child].path_acceptance, child);
    });
  }
  paying_ = drafts_to_verify(tree, IdSpan(ranked_).subspan(1));
}

Ids Planner::nodes_to_expand(const Tree& tree, int index, int depth) const {
  const DrafterRecord& record = drafters_.at(index);
  // A new draft takes one more row, or the row of the least likely draft.
  double price = tree[ranked_.at(paying_)].path_acceptance;
  if (paying_ + 1 < tree_rows_) price = std::min(price, row_price(paying_));

  std::vector<std::pair<double, int>> open;  // minus the probability of a miss, and the node
  for (int node : IdSpan(ranked_).first(record.block > 1 ? 1 : paying_ + 1)) {
    if (!is_open(tree, node, index, depth)) continue;
    double covered = 0;
    tree.for_children(node, [&](int child) { covered += tree[child].acceptance; });
    open.emplace_back(tree[node].path_acceptance * (covered - 1), node);
  }
  std::sort(open.begin(), open.end());
  std::vector<double> misses;
  Ids nodes;
  for (auto [negated, node] : open) misses.push_back(-negated), nodes.push_back(node);
  nodes.resize(queries_that_pay(record, misses, price));
  if (nodes.empty() && record.probe_due()) return {kRoot};
  std::stable_sort(nodes.begin(), nodes.end(),
                   [&](int a, int b) { return tree[a].depth < tree[b].depth; });
  return nodes;
}

void Planner::select(Tree& tree) {
  int count = explore(paying_, int(ranked_.size()) - 1);
  // Depth first and likeliest first, so that accepted tokens seldom move in the cache.
  Ids order, stack{kRoot};
  while (!stack.empty()) {
    int node = stack.back();
    stack.pop_back();
    if (node != kRoot) order.push_back(node);
    for (int rank = count; rank > 0; --rank)
      if (tree[ranked_[rank]].parent == node) stack.push_back(ranked_[rank]);
  }
  tree.add_scored(order);
}

void Planner::add_pending(Tree& tree, int onto, int index, std::span<const Ids> levels) const {
  const auto& rates = drafters_.at(index).totals->rank_rates;
  tree[onto].queried |= 1 << index;
  if (!levels.empty()) add_levels(tree, onto, index, levels, rates, 1, true);
}

bool Planner::extends_chain(const Tree& tree, int index, int tip) const {
  const DrafterRecord& record = drafters_.at(index);
  const double miss[] = {tree[tip].path_acceptance};
  return queries_that_pay(record, miss, row_price(tree[tip].depth)) || record.probe_due();
}

int Planner::chain_length(Tree& tree) {
  Ids chain = tree.chain(kRoot);
  for (int node : chain) calibration_.estimate(tree, tree[node].parent);
  return drafts_to_verify(tree, chain);
}

int Planner::explore(int drafts, int available) {
  if (probes_rows_) {
    since_row_probe_ = 0;
    return std::min(available, more_than(drafts));
  }
  bool times_plain_pass = steps_ % (kRowProbe / 4) == 3 && tokens_ < kThinGain * time_;
  return times_plain_pass ? 0 : drafts;
}

CallTimer Planner::record_call(const std::vector<std::pair<Planner*, int>>& served, int index,
                               std::optional<double> seconds) {
  CallTimer timer{served.at(0).first->drafter(index).totals};
  for (auto [planner, count] : served) {
    const DrafterRecord& record = planner->drafter(index);
    timer.queries += count, timer.prefilled += record.missing, timer.warm &= record.warm();
  }
  if (seconds) timer.observe(*seconds);
  for (auto [planner, count] : served) {
    planner->drafter(index).record_query();
    planner->draft_seconds_ += planner->query_seconds(planner->drafter(index), count);
  }
  return timer;
}

void Planner::end_step(const Tree& tree, IdSpan nodes, IdSpan tokens, int generated) {
  for (size_t i = 0; i < std::min(nodes.size(), tokens.size()); ++i) {
    calibration_.learn(tree, nodes[i], tokens[i]);
    int chosen = tree.child(nodes[i], tokens[i]);
    for (int index = 0; index < int(drafters_.size()); ++index) {
      if (!(tree[nodes[i]].queried >> index & 1)) continue;
      drafters_[index].record_outcome(chosen != kNone && tree[chosen].named >> index & 1);
      if (!(tree.queued_drafters() >> index & 1)) continue;
      tree.for_children(nodes[i], [&](int child) {
        if (tree[child].rank == kNone) return;
        double& rate = drafters_[index].totals->rank_rates[tree[child].rank];
        rate += kNewestWeight / 4 * ((child == chosen) - rate);
      });
    }
  }
  for (DrafterRecord& record : drafters_) record.behind += generated;
  if (!target_->known()) return;
  last_drafts_ = tree.drafted();
  tokens_ += kNewestWeight * (generated - tokens_);
  time_ += kNewestWeight * ((draft_seconds_ + pass(last_drafts_)) / pass(0) - time_);

  if (resting_) {
    --resting_;
  } else if (generated > 1 || (last_drafts_ && !probes_rows_)) {
    fruitless_ = 0;
  } else if (may_draft() && ++fruitless_ >= kPatience) {
    resting_ = int(std::min<double>(kPlanningSeconds / (kPlanningShare * pass(0)), kLongestRest));
  }
}

}  // namespace leadout::drafting
