// The arithmetic, as a table of functions with one copy per instruction set. All copies give the
// same bits. Nothing here allocates or starts a thread.
#pragma once

#include "shared/activation.h"
#include "shared/cache_layout.h"
#include "shared/recurrent_layout.h"

namespace leadout {

struct Attention {
  CacheShape cache;
  int layer, query_heads;
  float scale;
  const float* bias;  // [query head][2 * bias_reach + 1] by key minus query position, or null
  int bias_reach;
  int window;          // how many positions a row sees, its own being the last; 0 for all
  const float* sinks;  // for each query head, the score of a key that has no value; or null
  int heads_together;  // how many of the query heads that share a key one call takes
};

struct KernelSet {
  const char* name;

  // out = in x weights + bias for panels [first, last). Integer formats read `quantized`.
  void (*multiply)(const Weights&, const float* bias, Rows in, const QuantizedBlock* quantized,
                   Rows out, int first, int last);
  void (*quantize_rows)(Rows in, QuantizedBlock* out, int first_block, int last_block);
  void (*read_row)(const Weights&, int output, Rows out, int row);
  // Codes and f16 scales for a block of weights; `values` and `codes` are [input][output].
  // It tries `tries` scales for each output.
  void (*quantize_weights)(const float* values, int zero, int tries, uint8_t* codes,
                           uint16_t* scales);
  void (*widen_halves)(const uint16_t* halves, float* out, int count);

  void (*normalize)(Rows in, Rows out, int row, const float* weight, const float* bias,
                    float epsilon, bool centered);
  void (*normalize_heads)(Rows in, Rows out, int row, int head_size, const float* weight,
                          float epsilon);
  void (*activate)(Activation, const float* in, const float* times, float* out, size_t count);
  // gpt-oss's gate * sigmoid(sharpness * gate) * (up + 1), on inputs that are clamped to `limit`.
  void (*activate_clamped)(const float* gate, const float* up, float limit, float sharpness,
                           float* out, size_t count);
  // Adds `factor` times a row to a row of `out`, or with `first` overwrites that.
  void (*add_scaled_row)(Rows in, int row, float factor, Rows out, int out_row, bool first);
  void (*add)(const float* a, const float* b, float* out, size_t count);
  void (*scale)(const float* in, float factor, float* out, size_t count);
  // Turns the first 2 * `pairs` values of each head. `turns` holds their cosines, then their sines.
  void (*rotate)(Rows in, Rows out, int row, int head_size, int pairs, const float* turns);

  // These two take rows [first, last) of one sequence, and the queries for one head of the cache.
  void (*store)(const CacheShape&, int layer, int head, Rows keys, Rows values, PageTable,
                const Place*, int first, int last);
  void (*attend)(const Attention&, int first_query_head, Rows queries, Rows out, PageTable,
                 const Place*, int first, int last, float* scratch);
  // The same for the 8-bit cache.
  decltype(store) store_q8;
  decltype(attend) attend_q8;

  // From the inputs of a token and of those before it, oldest first, to what `recur` reads.
  void (*prepare_delta)(const DeltaNet&, const float* const* inputs, float* out);
  // Runs one sequence's steps on one tile of its state. `prepared` has a row for each step.
  void (*recur)(const DeltaNet&, int layer, int tile, float* state, const DeltaStep* steps,
                int count, const float* prepared, Rows out, float* scratch);

  // NaN if any value is.
  float (*maximum)(const float* values, int count);
  // out = exp((values - peak) / temperature); returns the sum.
  float (*exponentiate)(const float* values, float peak, float temperature, float* out, int count);
  uint32_t (*read_memory)(const uint8_t* data, size_t bytes, int streams, int ahead);
  size_t (*multiply_in_registers)(bool integer);
};

constexpr int kMaxHeadSize = 512;

// In floats. Each query has kQ8QueryFloats, 14 bytes for each dimension, and its scores.
constexpr int kQ8QueryFloats = 256;
LEADOUT_INLINE constexpr size_t q8_attention_scratch(int queries, int head_size, int slots) {
  return size_t(queries) *
         (kQ8QueryFloats + blocks_in(head_size) * kBlock * 14 / 4 + blocks_in(slots) * kBlock);
}

// In floats. Each query has itself, its result, its scores, and what isa/softmax.h keeps for it.
LEADOUT_INLINE constexpr size_t attention_scratch(int queries, int head_size, int slots) {
  size_t pages = blocks_in(slots);
  return queries * ((2 * blocks_in(head_size) + pages + 1) * kBlock + 2 * pages + 1);
}

}  // namespace leadout
