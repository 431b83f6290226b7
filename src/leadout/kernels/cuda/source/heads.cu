// What happens to heads before attention: norms, rotary positions and storing.
#include "cache.h"
#include "hadamard.h"
#include "shared/scalar_math.h"

namespace leadout {

// The grid is rows.
DEVICE void find_turns(const TurnArguments& a) {
  wait_for_previous_kernel();
  float position = float(entry_of(a.rows, int(blockIdx.x)).position);
  float* turns = a.turns + size_t(blockIdx.x) * 2 * a.pairs;
  for (int i = int(threadIdx.x); i < a.pairs; i += int(blockDim.x))
    cosine_and_sine(position * a.frequencies[i], turns[i], turns[a.pairs + i]);
}

// `page` is the head's part of the slot's page.
template <class Value>
DEVICE void store_q8(uint8_t* page, int slot, bool of_value, int size, Value value) {
  Q8Head head{blocks_in(size)};
  float scale = quantize_head(size, kLargestCode, value, [&](int i, int code) {
    page[head.code(of_value, slot, i)] = uint8_t(code);
  });
  if (lane() == 0)
    *reinterpret_cast<float*>(page + head.scale(of_value, slot)) =
        scale / float(head.hadamard_size());
}

// A warp takes one head of one row.
DEVICE void prepare_heads(const HeadArguments& a) {
  wait_for_previous_kernel();
  int index = int(blockIdx.x) * warps() + warp(), which = 0;
  while (which + 1 < a.count && index >= a.jobs[which + 1].first_warp) ++which;
  const HeadJob& job = a.jobs[which];
  int row = (index - job.first_warp) / job.heads, head = (index - job.first_warp) % job.heads;
  if (row >= job.rows.count) return;
  RowEntry entry = entry_of(job.rows, row);
  int size = job.head_size, width = job.heads * size, padded = blocks_in(width) * kBlock;
  size_t start = size_t(row) * padded + head * size;
  const float* x = job.input + start;

  float inverse = 1;
  if (job.weight) {
    float squares = 0;
#pragma unroll 4
    for (int i = lane(); i < size; i += kBlock) squares = fmaf(x[i], x[i], squares);
    inverse = 1 / sqrtf(lane_total(squares) / float(size) + job.epsilon);
  }
  auto normed = [&](int i) { return job.weight ? x[i] * inverse * job.weight[i] : x[i]; };
  auto rotated = [&](int i) {
    int pairs = job.pairs;
    if (i >= 2 * pairs) return normed(i);
    const float* turn = job.turns + size_t(entry.index) * 2 * pairs + (i < pairs ? i : i - pairs);
    float straight = normed(i) * turn[0],
          across = normed(i < pairs ? i + pairs : i - pairs) * turn[pairs];
    return i < pairs ? straight - across : straight + across;
  };

  uint8_t* cache = nullptr;
  if (!job.out) {
    HeadPages pages(job.rows.tables, entry.pages, job.cache, head);
    if (job.cache.element_bytes == 1)
      return store_q8(pages.page(entry.slot / kBlock) + pages.keys, entry.slot % kBlock,
                      job.is_values, size, rotated);
    cache = pages.page(entry.slot / kBlock) + (job.is_values ? pages.values : pages.keys);
  } else if (head == 0 && width + lane() < padded) {
    job.out[start + width + lane()] = 0;
  }
  // Four values are read before the first is written, so that their loads overlap.
  for (int first = lane(); first < size; first += 4 * kBlock) {
    float values[4];
#pragma unroll
    for (int n = 0; n < 4; ++n)
      values[n] = first + n * kBlock < size ? rotated(first + n * kBlock) : 0;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      int i = first + n * kBlock, slot = entry.slot % kBlock;
      int at = job.is_values ? (i - lane() + slot) * kBlock + lane() : i * kBlock + slot;
      if (i >= size) break;
      if (job.out) {
        job.out[start + i] = values[n];
      } else if (job.cache.element_bytes == 2) {
        reinterpret_cast<uint16_t*>(cache)[at] = to_half(values[n]);
      } else {
        reinterpret_cast<float*>(cache)[at] = magnitude(values[n]) < infinity() ? values[n] : 0;
      }
    }
  }
}

// The grid is the heads of all layers. A thread moves the same value of every slot, in order,
// because a slot may be both the source of one move and the target of the next.
template <class Element>
DEVICE void move_slots(const MoveArguments& a) {
  wait_for_previous_kernel();
  int padded = blocks_in(a.head_size) * kBlock;
  size_t head = size_t(blockIdx.x) * 2 * padded * kBlock;
  for (int i = int(threadIdx.x); i < 2 * padded; i += int(blockDim.x)) {
    auto at = [&](int slot) {
      return head + (i < padded ? i * kBlock + slot : (i - lane() + slot) * kBlock + lane());
    };
    for (int n = 0; n < a.count; ++n) {
      const SlotMove& move = a.moves[n];
      reinterpret_cast<Element*>(move.to_page)[at(move.to)] =
          reinterpret_cast<const Element*>(move.from_page)[at(move.from)];
    }
  }
}

// The same for the 8-bit cache, where the threads of the first dimension move the scales too.
template <>
DEVICE void move_slots<uint8_t>(const MoveArguments& a) {
  wait_for_previous_kernel();
  Q8Head head{blocks_in(a.head_size)};
  int padded = head.blocks * kBlock;
  size_t start = size_t(blockIdx.x) * 2 * head.half_bytes();
  for (int i = int(threadIdx.x); i < 2 * padded; i += int(blockDim.x)) {
    bool of_value = i >= padded;
    int dimension = i - of_value * padded;
    for (int n = 0; n < a.count; ++n) {
      const SlotMove& move = a.moves[n];
      const uint8_t* from = move.from_page + start;
      uint8_t* to = move.to_page + start;
      to[head.code(of_value, move.to, dimension)] = from[head.code(of_value, move.from, dimension)];
      if (dimension == 0)
        *reinterpret_cast<float*>(to + head.scale(of_value, move.to)) =
            load<float>(from + head.scale(of_value, move.from));
    }
  }
}

}  // namespace leadout
