// Chooses each row's experts, and sorts the routes by expert. The host never learns the result, so
// a recorded graph serves whatever the router chooses.
#include "arguments.h"
#include "arithmetic.h"

namespace leadout {

// The sum of `value` over the lanes before this one.
DEVICE int sum_before(int value) {
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    int other = from_lane(sum, (lane() - distance) & 31);
    if (lane() >= distance) sum += other;
  }
  return sum - value;
}

// A warp routes one row. Experts rank by falling logit, and a tie goes to the lower one.
DEVICE void route_row(const RouteArguments& a, int row, int* counts) {
  const float* logits = a.logits + size_t(row) * blocks_in(a.experts) * kBlock;
  auto key_of = [&](int expert) {
    return logits[expert] != logits[expert] ? kLowest : ordered(logits[expert]);
  };
  int last_key = 0x7fffffff, last = -1;
  auto is_taken = [&](int key, int expert) {
    return key > last_key || (key == last_key && expert <= last);
  };
  float peak = 0;
  for (int round = 0; round < a.per_row; ++round) {
    int best_key = kLowest, best = a.experts;
#pragma unroll 8
    for (int expert = lane(); expert < a.experts; expert += 32) {
      int key = key_of(expert);
      if (!is_taken(key, expert) && (key > best_key || best == a.experts))
        best_key = key, best = expert;
    }
    last_key = warp_max(best_key), last = -warp_max(best_key == last_key ? -best : -a.experts);
    if (round == 0) peak = from_ordered(last_key);
  }

  size_t first = size_t(row) * a.per_row;
  float total = 0;
  for (int start = 0, filled = 0; start < a.experts; start += 32) {
    int expert = start + lane();
    bool taken = expert < a.experts && is_taken(key_of(expert), expert);
    uint32_t lanes = uint32_t(warp_sum(int(uint32_t(taken) << lane())));
    float weight = expert < a.experts ? exponential(logits[expert] - peak) : 0;
    size_t route = first + filled + count_bits(lanes & ((1u << lane()) - 1));
    if (taken) a.chosen[route] = expert, a.weights[route] = weight;
    filled += count_bits(lanes), total += weight;
  }
  sync_warp();
  if (a.normalized) {
    total = 0;
    for (int i = lane(); i < a.per_row; i += 32) total += a.weights[first + i];
  }
  total = lane_total(total);
  for (size_t route = first + lane(); route < first + a.per_row; route += 32) {
    int expert = a.chosen[route];
    a.weights[route] = a.weights[route] / total * a.scales[expert];
    // The order of an expert's rows depends on timing, but no row's bits depend on its place.
    a.places[route] = atomic_add(counts + expert, 1);
  }
}

// One thread block.
DEVICE void route(const RouteArguments& a) {
  wait_for_previous_kernel();
  int *counts = reinterpret_cast<int*>(shared_memory()), thread = int(threadIdx.x),
      threads = int(blockDim.x);
  for (int expert = thread; expert < a.experts; expert += threads) counts[expert] = 0;
  sync_block();
  for (int row = warp(); row < a.rows; row += warps()) route_row(a, row, counts);
  sync_block();
  if (warp() == 0) {  // Each count becomes the start of that expert's routes.
    int each = (a.experts + 31) / 32, first = lane() * each, end = min(first + each, a.experts);
    int routes = 0, tiles = 0;
    for (int expert = first; expert < end; ++expert)
      routes += counts[expert], tiles += (counts[expert] + a.tile_rows - 1) / a.tile_rows;
    int start = sum_before(routes), tile = sum_before(tiles), used = warp_sum(tiles);
    for (int expert = first; expert < end; ++expert) {
      int count = counts[expert];
      for (int done = 0; done < count; done += a.tile_rows)
        a.tiles[tile++] = {expert, start + done, min(a.tile_rows, count - done)};
      counts[expert] = start, start += count;
    }
    for (tile = used + lane(); tile < a.tile_count; tile += 32) a.tiles[tile] = {0, 0, 0};
  }
  sync_block();
  for (int index = thread; index < a.rows * a.per_row; index += threads)
    a.routes[counts[a.chosen[index]] + a.places[index]] = index;
}

}  // namespace leadout
