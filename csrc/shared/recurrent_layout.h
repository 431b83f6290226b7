// How the state and the inputs of Gated DeltaNet layers (Yang et al. 2024) lie in memory.
#pragma once

#include "layout.h"

namespace leadout {

constexpr int kMaxTaps = 8, kMaxRecurrentHeads = 4096;

// One token's input to a layer is [queries, keys, values][decay by head][step size by head], each
// of the three padded to whole blocks. A layer's state is the inputs of the last `taps` - 1 tokens,
// for the convolution, then [value head][tile][key dimension][kBlock value dimensions].
struct RecurrentShape {
  int layers, key_heads, value_heads, key_size, value_size, taps;

  LEADOUT_INLINE int channels() const {
    return 2 * key_heads * key_size + value_heads * value_size;
  }
  LEADOUT_INLINE int decay_offset() const { return blocks_in(channels()) * kBlock; }
  LEADOUT_INLINE int step_offset() const {
    return decay_offset() + blocks_in(value_heads) * kBlock;
  }
  LEADOUT_INLINE size_t input_floats() const { return 2 * step_offset() - decay_offset(); }
  LEADOUT_INLINE size_t tile_floats() const { return size_t(key_size) * kBlock; }
  LEADOUT_INLINE int tiles() const { return value_heads * blocks_in(value_size); }
  LEADOUT_INLINE size_t tile_offset(int tile) const {
    return (taps - 1) * input_floats() + tile * tile_floats();
  }
  LEADOUT_INLINE size_t state_floats() const { return tile_offset(tiles()); }
};

// One layer's own weights, each padded to whole blocks.
struct DeltaNet {
  RecurrentShape shape;
  const float* convolution;  // [tap, oldest first][channel]
  const float *log_rates, *rate_biases;
  bool tiled;  // value head h uses key head h % key_heads, and otherwise h / (heads per key head)
};

// One token of the recurrence. A tile of state comes from one place and may go to another: 0 is the
// sequence's own state, and the rest are scratch tiles, which hold the nodes of a draft tree.
struct DeltaStep {
  int slot;
  int from, to;     // `to` is -1 for a leaf, whose state nothing reads
  int row;          // of the output, or -1 for a token that an earlier pass has scored
  float* snapshot;  // where the state of every layer after this token is to be copied, or null
};

}  // namespace leadout
