// Recurrent layers over draft trees. A sequence keeps one state, for its committed tokens, and the
// inputs of the tokens after them. A pass first folds the newly committed tokens into the state,
// and then scores the tree from it without writing to it. So a rejection has nothing to undo.
#pragma once

#include <memory>
#include <vector>

#include "cpu.h"
#include "pool.h"

namespace leadout {

struct RecurrentSpan {
  Pages state;                    // one page: every layer's state after the first `folded` slots
  int folded = 0, committed = 0;  // the pass folds slots [folded, committed)
  // A page for each slot from `folded` on, but for the span's own slots that the pass folds.
  Pages inputs = {};
  // Lengths, and for each a page of the state's pool that is to hold the state at that length.
  std::vector<std::pair<int, int>> snapshots = {};
};

// What every recurrent layer of a pass does for one sequence.
struct RecurrentPlan {
  // The span's own `count` slots are the last, and start at row `first_row` of the pass.
  RecurrentPlan(const RecurrentShape&, const RecurrentSpan&, int trunk,
                const std::vector<int>& parents, int count, int first_row);

  int parent(int slot) const { return slot < trunk ? slot - 1 : parents[slot - trunk]; }

  float* state;
  int folded, committed, trunk, first_slot, first_row;
  std::vector<int> parents;
  std::vector<float*> inputs;  // by slot from `folded` on; null for those that are not kept
  std::vector<DeltaStep> steps;
  int scratch_tiles = 0;
};

void run_delta_net(Cpu&, Scratch&, const std::vector<RecurrentPlan>&, const DeltaNet&, int layer,
                   Rows channels, Rows decays, Rows step_sizes, Rows out);

}  // namespace leadout
