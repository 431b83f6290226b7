// The rows of one pass, and where each stands in its sequence's cache.
#pragma once

#include <memory>
#include <vector>

#include "cpu.h"

namespace leadout {

using Pages = std::vector<std::shared_ptr<Buffer>>;

// New tokens for one sequence. They take the last slots of its cache.
struct Span {
  std::vector<int> tokens;
  int scored;  // how many of the last rows are wanted as output
  Pages pages;
  int trunk;                 // the leading slots, each of which follows the one before
  std::vector<int> parents;  // the slot that each later slot follows, or -1
  Pages source_pages;        // an encoder's output, if any
  int source_length;
};

// What a row attends to.
enum class Sees { Ancestors, Source };

// Checks every index, so that the kernels need not.
struct Batch {
  Batch(const std::vector<Span>& spans, const CacheShape& cache);

  struct Stretch {
    int first, last;
  };

  std::vector<int> tokens, scored_rows;
  std::vector<Stretch> stretches;  // one per span
  std::vector<Place> own, source;  // one per row
  int most_slots = 0;
  bool has_sources = true;

 private:
  std::vector<std::vector<uint8_t*>> addresses_;
  std::vector<std::vector<int>> branches_;
};

// Copies slot from[i] to slot first + i, in order.
void move_slots(Cpu& cpu, const CacheShape& cache, const Pages& pages, const std::vector<int>& from,
                int first);

}  // namespace leadout
