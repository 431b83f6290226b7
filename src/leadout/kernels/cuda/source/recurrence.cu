// Gated DeltaNet layers, token by token as on the CPU. csrc/recurrence.h describes the method.
#include "arguments.h"
#include "arithmetic.h"

namespace leadout {

DEVICE RecurrentShape shape_of(const RecurrentArguments& a) {
  return {0, a.key_heads, a.value_heads, a.key_size, a.value_size, a.taps};
}

DEVICE const RecurrentStep* steps_of(const RecurrentArguments& a) {
  return a.tables->at<RecurrentStep>(a.tables->steps);
}

// Value `i` of a token's input to this layer.
DEVICE float input_at(const RecurrentArguments& a, const InputPlace& place, int i) {
  if (place.address)
    return reinterpret_cast<const float*>(place.address)[size_t(a.layer) * place.layer_floats + i];
  int decays = shape_of(a).decay_offset(), step_sizes = shape_of(a).step_offset();
  if (i < decays) return a.channels[size_t(place.row) * decays + i];
  size_t row = size_t(place.row) * (step_sizes - decays);
  return i < step_sizes ? a.decays[row + i - decays] : a.step_sizes[row + i - step_sizes];
}

DEVICE float softplus(float x) {
  float u = exponential(-magnitude(x)), s = u / (2 + u), series = 0;
#pragma unroll
  for (int odd = 15; odd >= 1; odd -= 2) series = fmaf(series, s * s, 1.0f / float(odd));
  return fmaf(2 * s, series, x > 0 ? x : 0);
}

// The grid is steps by warps. A warp takes a head of queries or keys, or a block of the input.
DEVICE void prepare_steps(const RecurrentArguments& a) {
  wait_for_previous_kernel();
  if (int(blockIdx.x) >= a.tables->step_count) return;
  const RecurrentStep& step = steps_of(a)[blockIdx.x];
  RecurrentShape shape = shape_of(a);
  int decays = shape.decay_offset(), step_sizes = shape.step_offset(),
      floats = int(shape.input_floats());
  float* out = a.prepared + size_t(blockIdx.x) * floats;
  auto convolved = [&](int i) {
    float sum = 0;
#pragma unroll 4
    for (int tap = 0; tap < a.taps; ++tap)
      sum = fmaf(input_at(a, step.taps[tap], i), a.convolution[tap * decays + i], sum);
    return activated(Activation::Silu, sum);
  };

  int unit = int(blockIdx.y) * warps() + warp();
  if (unit < 2 * a.key_heads) {
    int first = unit * a.key_size + lane(), end = (unit + 1) * a.key_size;
    float squares = 0, length = unit < a.key_heads ? 1 / sqrtf(float(a.key_size)) : 1;
    for (int i = first; i < end; i += kBlock) {
      float value = out[i] = convolved(i);
      squares = fmaf(value, value, squares);
    }
    float factor = length / sqrtf(lane_total(squares) + 1e-6f);
    for (int i = first; i < end; i += kBlock) out[i] *= factor;
    return;
  }
  int i = (unit - 2 * a.key_heads) * kBlock + lane();
  if (i >= floats) return;
  float own = input_at(a, step.taps[a.taps - 1], i);
  if (i >= step_sizes) {
    out[i] = activated(Activation::Sigmoid, own);
  } else if (i >= decays) {
    out[i] = exponential(-exponential(a.log_rates[i - decays]) *
                         softplus(own + a.rate_biases[i - decays]));
  } else if (i >= 2 * a.key_heads * a.key_size) {
    out[i] = convolved(i);
  }
  if (step.keep) reinterpret_cast<float*>(step.keep)[size_t(a.layer) * floats + i] = own;
}

// What one step of one tile reads, in shared memory.
template <int kSize>
struct alignas(16) StagedStep {
  static constexpr int kOwn = (kSize + 3) / 4;  // key dimensions of one thread
  float keys[2][4][(kOwn + 7) / 8 * 8 + 4];     // [queries, keys][dimension % 4][dimension / 4]
  float values[kBlock];
  float decay, step_size;
  int from, to, row, saves;
  uint64_t snapshot;
};

constexpr int kStagedSteps = 8;

// The sum over the key dimensions has four interleaved parts, which are four lanes.
DEVICE float sum_of_parts(float part) {
  part += from_lane_xor(part, 1);
  return part + from_lane_xor(part, 2);
}

// One tile of one sequence's state stays in the registers of 128 threads, four for each column.
template <int kSize>
DEVICE void recur_tile(const RecurrentArguments& a, const RecurrentSequence& sequence, int tile) {
  using Staged = StagedStep<kSize>;
  RecurrentShape shape = shape_of(a);
  int per_head = blocks_in(a.value_size), head = tile / per_head, thread = int(threadIdx.x);
  int key_head = a.tiled ? head % a.key_heads : head / (a.value_heads / a.key_heads);
  int first_column = head * a.value_size + tile % per_head * kBlock, column = thread / 4,
      part = thread % 4;
  int columns = min(kBlock, (head + 1) * a.value_size - first_column);
  int width = a.value_heads * a.value_size, padded = blocks_in(width) * kBlock;
  size_t offset = a.layer * shape.state_floats() + shape.tile_offset(tile);
  auto in_page = [&](uint64_t page) { return reinterpret_cast<float*>(page) + offset; };
  auto place = [&](int index) {
    if (index == 0) return in_page(sequence.state);
    return a.trees +
           (size_t(sequence.first_tile + index - 1) * shape.tiles() + tile) * shape.tile_floats();
  };
  float state[Staged::kOwn] = {};
  auto for_own = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < Staged::kOwn; ++i)
      if (4 * i + 3 < kSize || 4 * i + part < kSize) visit(i, (4 * i + part) * kBlock + column);
  };
  auto save = [&](float* to) { for_own([&](int i, int at) { to[at] = state[i]; }); };

  auto* staged = reinterpret_cast<Staged*>(shared_memory());
  const RecurrentStep* steps = steps_of(a) + sequence.first_step;
  for (int first = 0, held = -1; first < sequence.steps; first += kStagedSteps) {
    int count = min(kStagedSteps, sequence.steps - first);
    sync_block();
    for (int n = warp(); n < count; n += 4) {
      const float* in = a.prepared + size_t(sequence.first_step + first + n) * shape.input_floats();
      Staged& to = staged[n];
#pragma unroll 8
      for (int i = lane(); i < 2 * kSize; i += 32)
        to.keys[i / kSize][i % kSize % 4][i % kSize / 4] =
            in[(i / kSize * a.key_heads + key_head) * kSize + i % kSize];
      to.values[lane()] =
          lane() < columns ? in[2 * a.key_heads * kSize + first_column + lane()] : 0;
      if (lane() > 0) continue;
      const RecurrentStep* step = steps + first + n;
      to.decay = in[shape.decay_offset() + head], to.step_size = in[shape.step_offset() + head];
      to.from = step->from, to.to = step->to, to.row = step->row, to.snapshot = step->snapshot;
      // A state that the next step replaces need not leave the registers.
      bool is_replaced =
          first + n + 1 < sequence.steps && step[1].from == step->to && step[1].to == step->to;
      to.saves = step->to >= 0 && !is_replaced;
    }
    sync_block();
#pragma unroll 1
    for (int n = 0; n < count; ++n) {
      const Staged& step = staged[n];
      const float *query = step.keys[0][part], *key = step.keys[1][part];
      const float* from = place(step.from);
      if (step.from != held) for_own([&](int i, int at) { state[i] = from[at]; });
      held = step.to;
      float recalled = 0, result = 0;
      for_own([&](int i, int) { recalled = fmaf(state[i], key[i], recalled); });
      float change = (step.values[column] - sum_of_parts(recalled) * step.decay) * step.step_size;
      for_own([&](int i, int) {
        state[i] = fmaf(change, key[i], state[i] * step.decay);
        result = fmaf(state[i], query[i], result);
      });
      result = sum_of_parts(result);
      if (step.saves) save(place(step.to));
      if (step.snapshot) save(in_page(step.snapshot));
      if (step.row < 0 || part > 0) continue;
      float* out = a.out + size_t(step.row) * padded;
      if (column < columns) out[first_column + column] = result;
      if (tile == 0 && width + column < padded) out[width + column] = 0;
    }
  }
}

// The grid's y is sequences. Its x is the tiles of a state, and then parts of the convolution's
// inputs, which are brought up to date now that every step has read them.
template <int kSize>
DEVICE void recur(const RecurrentArguments& a) {
  wait_for_previous_kernel();
  RecurrentSequence sequence = a.tables->at<RecurrentSequence>(a.tables->sequences)[blockIdx.y];
  RecurrentShape shape = shape_of(a);
  if (int(blockIdx.x) < shape.tiles()) return recur_tile<kSize>(a, sequence, int(blockIdx.x));
  int i = (int(blockIdx.x) - shape.tiles()) * int(blockDim.x) + int(threadIdx.x);
  if (i >= int(shape.input_floats())) return;
  const InputCopy* copies = a.tables->at<InputCopy>(sequence.copies);
  for (int n = 0; n < sequence.copy_count; ++n)
    reinterpret_cast<float*>(copies[n].to)[a.layer * shape.state_floats() + i] =
        input_at(a, copies[n].from, i);
}

}  // namespace leadout
