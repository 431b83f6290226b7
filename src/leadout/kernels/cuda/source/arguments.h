// What the host hands to each kernel. sources.py reads this file to lay the structs out, so each
// member is a pointer, a number or one of these structs, and is declared by itself.
//
// Activations are [row][block][32] floats. Quantized ones are laid out as ending.h says.
#pragma once

#include "shared/pass_tables.h"

namespace leadout {

// The last things that happen to a block of a kernel's results, in the order of the members.
struct Ending {
  const float* gate;  // its activation multiplies the results
  int activation;     // an Activation, kClamped, or -1 for no gate
  float limit;        // of kClamped
  float sharpness;
  float factor;
  const float* addend;
  float* floats;  // either of these two outputs may be null
  uint8_t* quantized;
  int blocks;  // in a row
};

// All the rows of a pass, or its scored rows.
struct RowSet {
  const PassTables* tables;
  int first;  // among the tables' entries
  int count;
};

// With `up`, `weights` are a gate's: the activation of their product multiplies that of `up`.
struct Factors {
  const uint8_t* weights;
  const float* bias;
  const uint8_t* up;
  const float* up_bias;
};

struct Product {
  Factors factors;
  Ending ending;
  int first_tile;
  int second_format;  // whether it has the second of the launch's two formats
};

struct MultiplyArguments {
  const uint8_t* input;  // floats, or quantized for an integer format
  int blocks;            // of the input
  int rows;
  int count;
  Product products[4];
};

// Some of the routes to one expert. A route is one of a row's choices: row * per_row + choice.
struct ExpertTile {
  int expert;
  int first;  // in the list of routes by expert
  int count;
};

struct ExpertArguments {
  const uint8_t* input;
  int blocks;
  int routes_per_input;
  const Factors* experts;  // null weights stand for an expert of another format
  const ExpertTile* tiles;
  int tile_count;
  const int* routes;
  Ending ending;  // it has a row for each route
};

struct RouteArguments {
  const float* logits;
  const float* scales;
  int rows;
  int experts;
  int per_row;
  int normalized;
  int* chosen;  // the expert, the weight and the place among its expert's, for each route
  float* weights;
  int* places;
  int* routes;  // by expert
  ExpertTile* tiles;
  int tile_rows;
  int tile_count;
};

struct RepackArguments {
  const uint8_t* packed;  // as on the CPU
  uint8_t* to;
  int panels;
  int blocks;
};

struct EmbedArguments {
  RowSet rows;
  const uint8_t* table;
  int by_position;
  Ending ending;
};

// See ElementwiseKind for the members that each kind reads.
struct ElementwiseArguments {
  RowSet rows;
  int kind;
  const float* a;
  const float* b;
  const float* constants;
  int a_blocks;
  int b_blocks;
  int a_width;
  int b_width;
  int number;
  double growth;
  Ending ending;
};

struct NormalizeArguments {
  const float* input;
  const float* weight;
  const float* bias;
  int width;
  int centered;
  float epsilon;
  Ending ending;
};

struct TurnArguments {
  RowSet rows;
  const float* frequencies;
  int pairs;
  float* turns;  // for each row, the cosines and then the sines
};

// One layer's part of the pages of one cache shape.
struct CachePlace {
  int group;
  int layer;
  int heads;
  int head_size;
  int element_bytes;
};

// Heads are normalized if there is a weight, rotated if there are turns, and then written to `out`
// or, without one, to the cache.
struct HeadJob {
  RowSet rows;
  const float* input;
  const float* weight;
  const float* turns;
  float* out;
  float epsilon;
  int pairs;
  int heads;
  int head_size;
  CachePlace cache;
  int is_values;
  int first_warp;
};

struct HeadArguments {
  int count;
  HeadJob jobs[4];
};

struct SlotMove {
  const uint8_t* from_page;
  uint8_t* to_page;
  int from;
  int to;
};

struct MoveArguments {
  int head_size;
  int count;
  SlotMove moves[32];
};

struct AttentionArguments {
  RowSet rows;
  int scored;
  int first_group;  // of rows
  int group_rows;
  CachePlace cache;
  int sees_source;
  int window;
  int heads;  // of the queries
  const float* queries;
  float scale;
  const float* bias;
  int reach;
  const float* sinks;
  int slots;      // that each query has room for
  float* scores;  // [query][slot]
  int* peaks;     // [query][chunk of slots]
  Ending ending;
};

// The 8-bit cache's kernels hand their results to each other in these buffers.
struct Q8AttentionArguments {
  AttentionArguments attention;
  int shares;       // into which a context is split
  int least_pages;  // in a share
  void* queries;    // a Q8Query for each head of each row
  uint8_t* codes;   // [query][dimension], of two bytes
  int64_t* sums;    // [query][dimension]
};

struct RecurrentArguments {
  const PassTables* tables;
  int layer;
  int key_heads;
  int value_heads;
  int key_size;
  int value_size;
  int taps;
  int tiled;
  const float* channels;
  const float* decays;
  const float* step_sizes;
  const float* convolution;
  const float* log_rates;
  const float* rate_biases;
  float* prepared;  // a row for each step
  float* trees;     // scratch tiles
  float* out;
};

// What the settings do to one token's logit.
struct TokenEdit {
  int id;
  float bias;
  int count;          // in the answer so far
  int is_seen;        // whether the text holds it, for the repetition penalty
  int masked_drafts;  // it is masked in rows that follow fewer drafts than this
};

// See RankRequest in kernels/resident.py. Offsets count bytes from the first request.
struct RankRequest {
  uint64_t key;
  int row;
  int count;
  float temperature;
  int top_k;
  float top_p;
  float min_p;
  int scratch;  // the row that takes the edited logits, or -1 if there are no edits
  int edits;    // an offset
  int edit_count;
  int drafts;  // an offset
  int draft_count;
  int allowed;  // an offset, or 0 without a grammar
  float repetition_penalty;
  double presence_penalty;
  double frequency_penalty;
};

struct RankedToken {
  int id;
  float score;
};

// See PendingTokens in kernels/resident.py.
struct Pending {
  const RankedToken* chosen;
  int first;
};

struct RankArguments {
  const float* logits;
  int stride;  // floats from one row to the next
  int size;
  const int* ids;      // the token of each column, or null if they are the same
  const int* columns;  // the column of each token or -1, likewise
  int tokens;          // how many there are of those
  float* scratch;
  Pending pending;
  const RankRequest* requests;
  RankedToken* answers;
  int most;      // tokens in an answer
  int is_exact;  // whether a request for one token asks for the target's, and not for a draft
};

struct FillArguments {
  PassTables* tables;
  int rows;    // all of them, and the scored ones again
  int tokens;  // that the pass can embed
  Pending pending;
};

}  // namespace leadout
