// Recurrent layers over draft trees. A sequence keeps one state, for its committed tokens, and the
// inputs of the tokens after them. A pass first folds the newly committed tokens into the state,
// and then scores the tree from it without writing to it. So a rejection has nothing to undo.
#pragma once

#include <memory>
#include <vector>

#include "cpu.h"

namespace leadout {

struct RecurrentSpan {
  std::shared_ptr<Buffer> state;  // of every layer, after the first `folded` slots
  int folded = 0, committed = 0;  // the pass folds slots [folded, committed)
  // A buffer for each slot from `folded` on, but for the span's own slots that the pass folds.
  std::vector<std::shared_ptr<Buffer>> inputs = {};
  std::vector<std::pair<int, std::shared_ptr<Buffer>>> snapshots = {};  // to fill, by length
};

// What every recurrent layer of a pass does for one sequence.
class RecurrentPlan {
 public:
  // The span's own `count` slots are the last, and start at row `first_row` of the pass.
  RecurrentPlan(const RecurrentShape&, const RecurrentSpan&, int trunk,
                const std::vector<int>& parents, int count, int first_row);

  std::vector<DeltaStep> steps;
  int scratch_tiles = 0;

 private:
  friend void run_delta_net(Cpu&, Scratch&, const std::vector<RecurrentPlan>&, const DeltaNet&, int,
                            Rows, Rows, Rows, Rows);
  int parent(int slot) const { return slot < trunk_ ? slot - 1 : parents_[slot - trunk_]; }

  float* state_;
  int folded_, committed_, trunk_, first_slot_, first_row_;
  std::vector<int> parents_;
  std::vector<float*> inputs_;  // by slot from `folded_` on; null for those that are not kept
};

void run_delta_net(Cpu&, Scratch&, const std::vector<RecurrentPlan>&, const DeltaNet&, int layer,
                   Rows channels, Rows decays, Rows step_sizes, Rows out);

}  // namespace leadout
