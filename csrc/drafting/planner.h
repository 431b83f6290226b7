// Decides how much to draft.
//
// The planner adds a draft token, or queries a drafter, only if the expected accepted tokens per
// second go up. To compare the two, it prices time in tokens: a second costs `rate`, the number of
// tokens that the sequence now generates in one.
//
// In a batch, a sequence plans as if the others did what it does, and pays its share of the whole.
// So the cheap rows are split among them, and a full pass takes no drafts.
#pragma once

#include <functional>

#include "calibration.h"
#include "drafter_record.h"

namespace leadout::drafting {

// Each with its index among the sequence's drafters.
using TreeDrafters = std::vector<std::pair<int, TreeDrafter*>>;
using Grammar = std::function<bool(int node)>;  // whether it allows a node; may be empty

// Serves one sequence. The costs are the engine's, and outlive it.
class Planner {
 public:
  Planner(std::shared_ptr<RowCosts> target, std::vector<DrafterRecord> drafters, int tree_rows);

  // A planner that starts from this one's estimates. Drafters after the first `shared` belong to a
  // single sequence, and start afresh.
  Planner for_new_sequence(int prompt_tokens, int shared) const;

  DrafterRecord& drafter(int index) { return drafters_.at(index); }

  // At the start of a step.

  void set_missing(int drafter, int tokens, bool prefilled, int tokens_left);
  // Whether the next step would query the drafter, were it prefilled.
  bool would_query(int drafter) const;
  // `roots` is the number of rows that the step scores without any drafts, and `place` is the
  // sequence's index in its batch.
  void begin_step(int roots, int place, int batch_size, bool beside_prefill);
  // If this is false, the step does no drafting work at all.
  bool may_draft() const;
  bool rows_are_cheap() const;

  // Growing a tree.

  // Ranks the nodes that might pay for a row, likeliest first, and asks `drafters` about each.
  void grow(Tree&, const TreeDrafters& drafters, int depth, const Grammar&);
  // The ranked nodes that are worth a query to the drafter, shallowest first.
  Ids nodes_to_expand(const Tree&, int drafter, int depth) const;
  // Selects for verification the ranked nodes that pay for their rows.
  void select(Tree&);

  // Adds a drafter's pending tokens below a node, each as likely as its rank has been so far.
  // `levels` has the tokens for each depth, best first.
  void add_pending(Tree&, int onto, int drafter, std::span<const Ids> levels) const;

  // Growing a chain, or beams.

  bool extends_chain(const Tree&, int drafter, int tip) const;
  int chain_length(Tree&);  // how many of the chain's drafts pay for their rows
  // Occasionally verify more or fewer drafts than seem best. Timings at a single row count cannot
  // distinguish costly rows from a slow machine.
  int explore(int drafts, int available);
  double rate() const;
  // The price in tokens of verifying `more` drafts beyond the first `drafts`.
  double row_price(int drafts, int more = 1) const;

  // Learning.

  // One call of a drafter served these sequences, each with this many queries.
  // Without `seconds`, the caller gives them to the timer later.
  static CallTimer record_call(const std::vector<std::pair<Planner*, int>>&, int drafter,
                               std::optional<double> seconds);
  // The target chose each of `tokens` after the node in the same place of `nodes`.
  void end_step(const Tree&, IdSpan nodes, IdSpan tokens, int generated);

  int still_drafting = 1;  // the sequences of the batch whose trees are not finished

 private:
  // This sequence's share of the seconds that the target's pass takes.
  double pass(int drafts) const;
  double query_seconds(const DrafterRecord&, int queries) const;
  // How many of these drafts, likeliest first, give the most tokens net of their price.
  int drafts_to_verify(const Tree&, IdSpan drafts) const;
  // How many nodes to query a drafter about. `misses`, largest first, are the probabilities that
  // the target gets to each node and then chooses a token that is not yet drafted.
  int queries_that_pay(const DrafterRecord&, std::span<const double> misses, double price) const;

  std::shared_ptr<RowCosts> target_;
  std::vector<DrafterRecord> drafters_;
  Calibration calibration_;
  int tree_rows_;

  int steps_ = 0, tokens_left_;
  double tokens_ = 2.6, time_ = 1.3;  // running averages per step; time is in plain passes
  int last_drafts_ = 0;
  int since_row_probe_ = 0;  // steps since more rows were tried than seemed to pay
  int fruitless_ = 0;        // planned steps in a row that verified no draft
  int resting_ = 0;          // steps still to go without planning

  // Of the current step.
  int roots_ = 1, place_ = 0, batch_size_ = 1;
  bool beside_prefill_ = false, probes_rows_ = false;
  double draft_seconds_ = 0;
  Ids ranked_;      // the root, then drafts
  int paying_ = 0;  // how many of those drafts pay for their rows
};

}  // namespace leadout::drafting
