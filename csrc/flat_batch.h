// Writes a batch out as the tables that a GPU reads.
#pragma once

#include <tuple>

#include "batch.h"
#include "shared/pass_tables.h"

namespace leadout {

// One way in which a pass attends: to scored rows only or all, the cache shape, what, the window.
using AttentionKind = std::tuple<bool, int, Sees, int>;

// What a pass asks of its batch.
struct PassNeeds {
  int tokens, positions;  // the rows of its smallest tables of embeddings
  bool stores;
  std::vector<AttentionKind> attention;
  bool pending = false;  // whether the GPU will replace the tokens below -1 before the pass
};

struct FlatBatch {
  // Throws if the batch would take a kernel out of bounds.
  FlatBatch(const Batch& batch, const StateShapes& shapes, const PassNeeds& needs);

  std::vector<uint8_t> bytes;
  // All that the launches depend on; see PassShape in executor.py. Counts that change from one step
  // to the next are rounded up to powers of two.
  std::vector<int> shape;

 private:
  template <class T>
  int append(const std::vector<T>& values);
  int append_pages(const std::vector<PageTable>& tables);
  void add_rows(const RowSet& set, const std::vector<std::pair<int, int>>& pages);
  int add_groups(const RowSet& set);
  void add_recurrences(const Batch& batch, const RecurrentShape& shape);

  PassTables header_{};
  std::vector<RowEntry> rows_;
  int scratch_tiles_ = 0;
};

}  // namespace leadout
