// Ranks the tokens of rows of logits, so that the host need not fetch them.
//
// The CPU samples in double precision, with sums in a fixed order, and both are slow here. So this
// works in floats, and says whether its answer is certain despite their rounding. About one in five
// hundred sampled answers is not, and the host then fetches that row.
#include "arguments.h"
#include "arithmetic.h"
#include "edits.h"
#include "shared/noise.h"

namespace leadout {

constexpr int kRankThreads = 1024, kCandidates = 2048;
constexpr int kSpare = 6;  // contenders beyond those asked for, since top-p may cut some
constexpr float kScoreMargin = 1e-3f;   // fifty times the rounding of a score
constexpr float kWeightMargin = 1e-5f;  // within which weights may not order as their logits do

struct Candidate {
  int key, id;

  DEVICE bool beats(Candidate other) const {
    return key > other.key || (key == other.key && id < other.id);
  }
};

struct Ranker {
  int peaks[kRankThreads];
  Candidate found[kCandidates], best[kCandidates];
  float parts[32];
  int bound, count;

  // Sorts the `wanted` highest keys into `best`, and returns how many there are, or -1 if too many
  // are tied. The lowest key stands for no token.
  template <class Key>
  DEVICE int top(int size, int wanted, Key key_of) {
    int thread = int(threadIdx.x), peak = kLowest;
#pragma unroll 4
    for (int id = thread; id < size; id += kRankThreads) peak = max(peak, key_of(id));
    sync_block();
    peaks[thread] = peak;
    sync_block();
    if (warp() ==
        0) {  // At least `wanted` keys reach the highest bound that so many threads reach.
      uint32_t reached = 0;
      for (uint32_t bit = 1u << 31; bit; bit /= 2) {
        int above = 0;
#pragma unroll
        for (int i = 0; i < kRankThreads; i += 32)
          above += peaks[i + lane()] >= int((reached | bit) ^ 1u << 31);
        if (warp_sum(above) >= wanted) reached |= bit;
      }
      bound = max(int(reached ^ 1u << 31), kLowest + 1), count = 0;
    }
    sync_block();
    for (int id = thread; id < size && peak >= bound; id += kRankThreads) {
      int key = key_of(id), place = key >= bound ? atomic_add(&count, 1) : kCandidates;
      if (place < kCandidates) found[place] = {key, id};
    }
    sync_block();
    if (count > kCandidates) return -1;
    for (int i = thread; i < count; i += kRankThreads) {
      int place = 0;
      for (int other = 0; other < count; ++other) place += found[other].beats(found[i]);
      best[place] = found[i];
    }
    sync_block();
    return min(count, wanted);
  }

  DEVICE float total(float own) {
    sync_block();
    parts[warp()] = lane_total(own);
    sync_block();
    return lane_total(parts[lane()]);
  }
};

// Gumbel noise. The winners' uniform numbers lie near 1, so their distance from it is kept exact.
DEVICE float gumbel(uint64_t key, int id) {
  uint64_t bits = mix(key, uint64_t(id)) >> 12, rest = (uint64_t{1} << 52) - 1 - bits;
  float nearer = (float(rest < bits ? rest : bits) + 0.5f) * 0x1p-52f;
  return -logf(rest < bits ? -log1pf(-nearer) : -logf(nearer));
}

// Returns how many tokens it wrote, or -1 for a row that the host must rank.
DEVICE int rank_row(const RankArguments& a, const RankRequest& request, RankedToken* out) {
  Ranker& ranker = *reinterpret_cast<Ranker*>(shared_memory());
  const float* logits = a.logits + size_t(request.row) * a.stride;
  if (request.scratch >= 0) logits = edited(a, request, logits, ranker.peaks);
  auto token_of = [&](int column) { return a.ids ? a.ids[column] : column; };
  bool samples = request.temperature > 0;
  int count = ranker.top(a.size, samples ? max(request.top_k, 1) : request.count, [&](int id) {
    return logits[id] == -infinity() ? kLowest : ordered(logits[id]);
  });
  float peak = count > 0 ? from_ordered(ranker.best[0].key) : infinity();
  if (!(magnitude(peak) < infinity())) return -1;
  if (!samples) {
    for (int i = int(threadIdx.x); i < count; i += kRankThreads)
      out[i] = {token_of(ranker.best[i].id), logits[ranker.best[i].id]};
    return count;
  }

  // These weights are the CPU's, to the bit.
  Candidate last = request.top_k ? ranker.best[count - 1] : Candidate{kLowest, 0};
  auto weight_of = [&](int id) {
    return last.beats({ordered(logits[id]), id})
               ? 0
               : exponential((logits[id] - peak) / request.temperature);
  };
  auto for_weights = [&](auto visit) {
#pragma unroll 4
    for (int id = int(threadIdx.x); id < a.size; id += kRankThreads) visit(id, weight_of(id));
  };
  float mass = 0;
  for_weights([&](int, float weight) { mass += weight; });
  mass = ranker.total(mass);
  // The CPU cuts every token that is below twice this, so none of them needs its noise.
  float least = larger(request.min_p, 0.25f * (1 - request.top_p) * mass / float(a.size));
  int wanted = request.count + kSpare;
  count = ranker.top(a.size, wanted, [&](int id) {
    float weight = weight_of(id);
    return weight > 0 && weight >= least ? ordered(logf(weight) + gumbel(request.key, token_of(id)))
                                         : kLowest;
  });

  // The CPU adds each lane of the mass in floats, one token after another.
  float edge = request.top_p * mass, slack = mass * (2e-4f + float(a.size) * 0x1p-28f);
  int written = 0;
  for (int i = 0; i < count && written < request.count; ++i) {
    Candidate own = ranker.best[i];
    float score = from_ordered(own.key), surely_before = 0, perhaps_before = 0;
    bool is_certain = i + 1 < count ? score - from_ordered(ranker.best[i + 1].key) > kScoreMargin
                                    : count < wanted;
    if (request.top_p < 1) {
      float own_weight = weight_of(own.id);
      for_weights([&](int id, float weight) {
        if (weight > own_weight * (1 + kWeightMargin)) surely_before += weight;
        if (weight >= own_weight * (1 - kWeightMargin) && id != own.id) perhaps_before += weight;
      });
      surely_before = ranker.total(surely_before), perhaps_before = ranker.total(perhaps_before);
      if (surely_before > edge + slack) continue;
      is_certain &= perhaps_before == 0 || perhaps_before < edge - slack;
    }
    if (!is_certain && a.is_exact && request.count == 1) return -1;
    if (threadIdx.x == 0) out[written] = {token_of(own.id), score - logf(mass)};
    ++written;
  }
  return written ? written : -1;
}

// The grid is requests. Each answer is a count, that many tokens, and then -1 for the rest.
DEVICE void rank(const RankArguments& a) {
  static_assert(sizeof(Ranker) <= 40 << 10);
  wait_for_previous_kernel();
  RankedToken* answer = a.answers + size_t(blockIdx.x) * (1 + a.most);
  int count = rank_row(a, a.requests[blockIdx.x], answer + 1);
  sync_block();
  if (threadIdx.x == 0) *answer = {count, 0};
  for (int i = max(count, 0) + int(threadIdx.x); i < a.most; i += kRankThreads)
    answer[1 + i] = {-1, 0};
}

// Puts the chosen tokens into a pass's tables, in place of the pending ones. The host drops the
// rows of those that cannot be embedded.
DEVICE void fill_tokens(const FillArguments& a) {
  wait_for_previous_kernel();
  auto* rows = const_cast<RowEntry*>(a.tables->rows());
  for (int row = int(threadIdx.x); row < a.rows; row += int(blockDim.x)) {
    int token = resolved(a.pending, rows[row].token);
    rows[row].token = token >= 0 && token < a.tokens ? token : 0;
  }
}

}  // namespace leadout
