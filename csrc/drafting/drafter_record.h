// What the planner knows of one drafter.
#pragma once

#include <algorithm>
#include <array>
#include <memory>

#include "costs.h"

namespace leadout::drafting {

// A drafter that does not pay is probed after this many idle steps, doubling from first to last.
constexpr int kFirstProbe = 4, kLastProbe = 256;
constexpr int kThriftyProbe = 8 * kFirstProbe;  // the interval once three probes have failed
// From then on, or if one takes longer than a step, probes may use only this share of the time.
constexpr double kProbeShare = 0.006;
// A query that must catch up on more tokens than this is too slow to learn costs from.
constexpr int kWarm = 8;
constexpr double kNewestWeight = 0.06;  // of the last step, in a running average
constexpr double kHopefulHitRate = 0.75;

// A drafter's statistics, shared by all of an engine's sequences.
struct DrafterTotals {
  RowCosts costs;          // by the number of queries in a call
  RowCosts prefill_costs;  // by the number of tokens
  double hit_rate = kHopefulHitRate;
  double probe_budget = 0;  // seconds
  // How often the target chooses its pending token of each rank.
  std::array<double, 6> rank_rates = {0.65, 0.1, 0.04, 0.025, 0.015, 0.01};
};

// Learns from the time of one call of a drafter, which on a GPU is known only after the step.
struct CallTimer {
  std::shared_ptr<DrafterTotals> totals;
  int queries = 0, prefilled = 0;
  bool warm = true;

  void observe(double seconds) const {
    if (warm)
      totals->costs.observe(queries, seconds);
    else if (prefilled)
      totals->prefill_costs.observe(prefilled, seconds);
  }
};

// How a drafter has done on one sequence.
struct DrafterRecord {
  int block = 1;  // tokens that one query drafts
  std::shared_ptr<DrafterTotals> totals = std::make_shared<DrafterTotals>();

  double hit_rate = kHopefulHitRate;  // how often it proposed the token that the target chose
  bool tried = false;
  int idle = 0;  // steps since it was last queried
  int probe_interval = kFirstProbe;
  int behind = kWarm + 1;  // tokens that it has not seen
  bool affordable = true;  // whether the budget covers a probe
  int missing = 0;         // tokens that it must prefill before it can draft
  bool prefilled = true;   // false while it lacks more than one step can prefill
  bool waits = false;      // whether another sequence is measuring its cost

  // A new sequence starts with fresh estimates, unless the drafter's probes were failing. It then
  // keeps the back-off, or every short answer would pay for the same failed probes.
  DrafterRecord for_new_sequence(int prompt_tokens) const {
    bool failing = probe_interval > kFirstProbe;
    DrafterRecord record = failing ? *this : DrafterRecord{block, totals};
    record.behind = kWarm + prompt_tokens;
    record.probe_interval = std::min(record.probe_interval, kThriftyProbe);
    return record;
  }

  double prefill_seconds() const { return missing > kWarm ? totals->prefill_costs(missing) : 0; }
  double probe_seconds() const { return totals->costs(1) + prefill_seconds(); }
  bool timed() const {
    return totals->costs.known() && (missing <= kWarm || totals->prefill_costs.known());
  }
  bool warm() const { return behind <= kWarm; }
  bool probe_due() const { return idle >= probe_interval && affordable && prefilled && !waits; }

  // `plain_step` is the sequence's share of a pass without drafts.
  void begin_step(double plain_step, bool in_batch) {
    ++idle;
    totals->probe_budget += kProbeShare * plain_step;
    // Drafts gain little in a batch, so start from the engine's hit rate, not the optimistic one.
    if (in_batch && !tried) hit_rate = totals->hit_rate;
  }

  void set_missing(int tokens, bool is_prefilled, double plain_step) {
    missing = tokens, prefilled = is_prefilled;
    bool on_budget = probe_interval >= kThriftyProbe || probe_seconds() > plain_step;
    affordable = !on_budget || probe_seconds() <= totals->probe_budget;
  }

  void record_query() {
    // After a probe, unused budget is dropped, and overspending is carried over as a debt.
    if (probe_due()) totals->probe_budget = std::min(totals->probe_budget - probe_seconds(), 0.0);
    probe_interval = probe_due() ? std::min(2 * probe_interval, kLastProbe) : kFirstProbe;
    idle = behind = missing = 0;
    tried = true;
  }

  void record_outcome(bool hit) {
    bool was_probe = probe_interval > kFirstProbe;
    if (hit && hit_rate < 0.5)  // unexpected, so probe again soon
      probe_interval = std::max(probe_interval / 8, kFirstProbe);
    hit_rate += (was_probe ? 0.25 : kNewestWeight) * (hit - hit_rate);
    totals->hit_rate += kNewestWeight / 2 * (hit - totals->hit_rate);
  }
};

}  // namespace leadout::drafting
