// What a GPU is told about a pass: one block of integers, which the host copies over. The launches
// hold only its address, so a recorded graph serves every pass of the same shape.
#pragma once

#include "recurrent_layout.h"

namespace leadout {

// Offsets count bytes from the start of the block.
struct RowEntry {
  int token;
  int index, in_span;  // its number among all the rows, and among its span's rows of the same set
  int slot, position;
  int prefix, branch_length, branch;  // it sees `prefix` slots, then those at the offset `branch`
  int source_length;
  // The offset of an int for each cache shape: the offset at which page 0's address would be.
  int pages, source_pages;
};

// A few consecutive rows of one span, which attend together.
struct RowGroup {
  int first, count;
};

// One token's input to the recurrent layers: in a page, or else in a row of this pass.
struct InputPlace {
  uint64_t address;
  int layer_floats, row;
};

// See DeltaStep.
struct RecurrentStep {
  InputPlace taps[kMaxTaps];
  uint64_t keep;  // the page that is to hold this token's input, or 0
  uint64_t snapshot;
  int from, to, row, padding;
};

// Brings the convolution's inputs in a state up to date.
struct InputCopy {
  InputPlace from;
  uint64_t to;
};

struct RecurrentSequence {
  uint64_t state;
  int first_step, steps;
  int first_tile;  // of the scratch tiles of all sequences
  int copies, copy_count, padding;
};

// The entries of all the rows follow it, and then those of the scored rows.
struct PassTables {
  int groups[2];  // of all the rows, and of the scored ones
  int sequences, steps, step_count, padding;

  template <class T>
  LEADOUT_INLINE const T* at(int offset) const {
    return reinterpret_cast<const T*>(reinterpret_cast<const uint8_t*>(this) + offset);
  }
  LEADOUT_INLINE const RowEntry* rows() const { return at<RowEntry>(sizeof(PassTables)); }
};

}  // namespace leadout
