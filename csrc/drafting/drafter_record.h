// What the planner knows of one drafter.
#pragma once

#include <algorithm>
#include <memory>

#include "costs.h"

namespace leadout::drafting {

// A drafter that does not pay is probed after this many idle steps, doubling from first to last.
constexpr int kFirstProbe = 4, kLastProbe = 256;
constexpr int kThriftyProbe = 8 * kFirstProbe;  // the interval once three probes have failed
// From then on, a probe may cost this share of the time since the last.
constexpr double kProbeShare = 0.007;
// A query that must catch up on more tokens than this is too slow to learn costs from.
constexpr int kWarm = 8;
constexpr double kNewestWeight = 0.06;  // of the last step, in a running average

// The costs are shared by all of an engine's sequences. The rest is about one sequence.
struct DrafterRecord {
  int block = 1;                                                   // tokens that one query drafts
  std::shared_ptr<RowCosts> costs = std::make_shared<RowCosts>();  // by the queries in a call
  std::shared_ptr<RowCosts> prefill_costs = std::make_shared<RowCosts>();  // by tokens

  double hit_rate = 0.75;  // how often it proposed the token that the target chose
  int idle = 0;            // steps since it was last queried
  int probe_interval = kFirstProbe;
  int behind = kWarm + 1;  // tokens that it has not seen
  bool affordable = true;  // whether catching up on those would be cheap enough for a probe
  int missing = 0;         // tokens that it must prefill before it can draft
  bool prefilled = true;   // false while the scheduler has yet to prefill it

  // A drafter starts afresh, unless its probes were failing: otherwise every short answer would pay
  // to find that out again.
  DrafterRecord for_new_sequence(int prompt_tokens) const {
    bool failing = probe_interval > kFirstProbe;
    DrafterRecord record = failing ? *this : DrafterRecord{block, costs, prefill_costs};
    record.behind = kWarm + prompt_tokens;
    record.probe_interval = std::min(record.probe_interval, kThriftyProbe);
    return record;
  }

  double prefill_seconds() const { return missing > kWarm ? (*prefill_costs)(missing) : 0; }
  bool warm() const { return behind <= kWarm; }
  bool probe_due() const { return idle >= probe_interval && affordable && prefilled; }

  void set_missing(int tokens, bool is_prefilled, double plain_pass) {
    missing = tokens, prefilled = is_prefilled;
    bool on_budget = probe_interval >= kThriftyProbe || prefill_seconds() > plain_pass;
    affordable = !on_budget || (*costs)(1) + prefill_seconds() <= kProbeShare * idle * plain_pass;
  }

  void record_query() {
    probe_interval = probe_due() ? std::min(2 * probe_interval, kLastProbe) : kFirstProbe;
    idle = behind = missing = 0;
  }

  void record_outcome(bool hit) {
    bool was_probe = probe_interval > kFirstProbe;
    if (hit && hit_rate < 0.5)  // unexpected, so probe again soon
      probe_interval = std::max(probe_interval / 8, kFirstProbe);
    hit_rate += (was_probe ? 0.25 : kNewestWeight) * (hit - hit_rate);
  }
};

}  // namespace leadout::drafting
