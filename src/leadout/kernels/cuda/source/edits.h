// Bias, penalties and masks, with the arithmetic of Sampler.adjusted in sampling/sampler.py.
#pragma once

#include "arguments.h"
#include "arithmetic.h"

namespace leadout {

DEVICE int resolved(Pending pending, int token) {
  return token < -1 ? pending.chosen[pending.first - token].id : token;
}

// `repeats` counts the token among the row's drafts.
DEVICE float edited_logit(float logit, const TokenEdit& edit, int repeats,
                          const RankRequest& request) {
  if (request.draft_count < edit.masked_drafts) return -infinity();
  logit += edit.bias;
  if (edit.is_seen || repeats)
    logit = logit < 0 ? logit * request.repetition_penalty : logit / request.repetition_penalty;
  if (int count = edit.count + repeats)
    logit -= float(count * request.frequency_penalty + request.presence_penalty);
  return logit;
}

// Returns an edited copy of the row. `drafts` is shared memory for one int a thread, which is more
// than a row has drafts.
DEVICE const float* edited(const RankArguments& a, const RankRequest& request, const float* logits,
                           int* drafts) {
  auto* given = reinterpret_cast<const uint8_t*>(a.requests);
  auto* edits = reinterpret_cast<const TokenEdit*>(given + request.edits);
  float* copy = a.scratch + size_t(request.scratch) * a.stride;
  int thread = int(threadIdx.x), threads = int(blockDim.x);
  if (thread < request.draft_count)
    drafts[thread] =
        resolved(a.pending, reinterpret_cast<const int*>(given + request.drafts)[thread]);
  auto is_allowed = [&](int id) {
    return !request.allowed || given[request.allowed + id / 8] >> id % 8 & 1;
  };
#pragma unroll 4
  for (int id = thread; id < a.size; id += threads)
    copy[id] = is_allowed(id) ? logits[id] : -infinity();
  sync_block();

  auto apply = [&](const TokenEdit& edit) {
    int column = edit.id < 0 || edit.id >= a.tokens ? -1 : a.columns ? a.columns[edit.id] : edit.id;
    int repeats = 0;
    for (int i = 0; i < request.draft_count; ++i) repeats += drafts[i] == edit.id;
    if (column >= 0 && is_allowed(column))
      copy[column] = edited_logit(logits[column], edit, repeats, request);
  };
  // A draft that has an edit of its own is then edited again, from the same logit.
  if (thread < request.draft_count) apply({drafts[thread], 0, 0, 0, 0});
  sync_block();
  for (int i = thread; i < request.edit_count; i += threads) apply(edits[i]);
  sync_block();
  return copy;
}

}  // namespace leadout
