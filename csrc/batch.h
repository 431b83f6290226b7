// The rows of one pass, and where each stands in its sequence's cache.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "cpu.h"
#include "recurrence.h"

namespace leadout {

// New tokens for one sequence. They take the last slots of its cache.
struct Span {
  std::vector<int> tokens;
  int scored;                // how many of the last rows are wanted as output
  std::vector<Pages> pages;  // for each of the program's cache shapes; none if it only has a source
  int trunk;                 // the leading slots, each of which follows the one before
  std::vector<int> parents;  // the slot that each later slot follows, or -1
  // For each cache shape, slots that every row may see: an encoder's output, a head's whole block,
  // or the keys and values of a head's target.
  std::vector<Pages> source_pages = {};
  int source_length = 0;
  std::optional<RecurrentSpan> recurrent = {};
};

// All that a program keeps for a sequence between passes.
struct StateShapes {
  std::vector<CacheShape> attention;
  std::optional<RecurrentShape> recurrent = {};
};

// What a row attends to.
enum class Sees { Ancestors, Source };

// Either all the rows of a pass, or the scored ones.
struct RowSet {
  // One span's rows and pages.
  struct Stretch {
    int first, last;
    std::vector<PageTable> pages, source_pages;
  };

  std::vector<Stretch> stretches;
  std::vector<int> tokens, rows;   // `rows` are their numbers among all rows
  std::vector<Place> own, source;  // one per row
};

// Checks every index, so that the kernels need not.
struct Batch {
  Batch(const std::vector<Span>& spans, const StateShapes& shapes);

  // The most slots that a row of `set` reaches over, from its sequence's first page on. Throws if
  // a row would see a page that its sequence does not hold.
  int slots_seen(const RowSet& set, int group, Sees sees, int window) const;

  RowSet all, scored;
  std::vector<RecurrentPlan> recurrences;  // one per span, if the program has recurrent layers
  bool has_pages = true, has_sources = true;

 private:
  std::vector<std::vector<uint8_t*>> addresses_;
  std::vector<std::vector<int>> branches_;
};

// Copies slot from[i] to slot first + i, in order.
void move_slots(Cpu& cpu, const CacheShape& cache, const Pages& pages, const std::vector<int>& from,
                int first);

}  // namespace leadout
