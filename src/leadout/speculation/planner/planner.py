"""Decides how much to draft. It sees only numbers.

The planner adds a draft token, or queries a drafter, only if the expected accepted tokens per
second go up. To compare the two, it prices time in tokens: a second costs `rate`, the number of
tokens that the sequence now generates in one.

In a batch, a sequence plans as if the others did what it does, and pays its share of the whole. So
the cheap rows are split among them, and a full pass takes no drafts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from leadout.speculation.planner.calibration import Calibration
from leadout.speculation.planner.costs import MAX_ROWS, RowCosts

NEWEST_WEIGHT = 0.06  # of the last step, in a running average
FREE = 0.01  # a drafter that takes less than this share of a pass counts as free
# A drafter that does not pay is probed after this many idle steps, doubling from first to last.
FIRST_PROBE, LAST_PROBE = 4, 256
THRIFTY_PROBE = 8 * FIRST_PROBE  # the interval once three probes have failed
PROBE_SHARE = 0.02  # from then on, a probe may cost this share of the time since the last
ROW_PROBE = 48  # steps between passes that try more rows than seem to pay
THIN_GAIN = 1.5  # below this speed-up, an occasional plain step loses little
WARM = 8  # a query that must catch up on more tokens than this is too slow to learn costs from
DEAR_ROW = 0.8  # in a batch, no draft pays for a row that costs this share of a plain token
EXPECTED_TOKENS = 128  # still to come in an answer, unless max_tokens allows fewer
MAX_QUERIES = 8  # from one sequence, in one call of a drafter


@dataclass
class DrafterRecord:
    """How one drafter has done on one sequence."""

    costs: RowCosts = field(default_factory=RowCosts)  # by the number of queries in a call
    block: int = 1  # tokens that one query drafts
    prefill_costs: RowCosts = field(default_factory=RowCosts)  # by the number of tokens
    hit_rate: float = 0.75  # how often it proposed the token that the target chose
    idle: int = 0  # steps since it was last queried
    probe_interval: int = FIRST_PROBE
    behind: int = WARM + 1  # tokens that it has not seen
    affordable: bool = True  # whether catching up on those would be cheap enough for a probe
    missing: int = 0  # tokens that it must prefill before it can draft
    prefilled: bool = True  # False while the scheduler has yet to prefill it

    def for_new_sequence(self, prompt_tokens: int) -> "DrafterRecord":
        """A drafter starts afresh, unless its probes were failing: otherwise every short answer
        would pay to find that out again."""
        failing = self.probe_interval > FIRST_PROBE
        record = self if failing else self.with_only_costs()
        interval = min(record.probe_interval, THRIFTY_PROBE)
        return replace(record, behind=WARM + prompt_tokens, probe_interval=interval)

    def with_only_costs(self) -> "DrafterRecord":
        return DrafterRecord(self.costs, self.block, self.prefill_costs)

    @property
    def prefill_seconds(self) -> float:
        return self.prefill_costs(self.missing) if self.missing > WARM else 0.0

    @property
    def warm(self) -> bool:
        return self.behind <= WARM

    @property
    def probe_due(self) -> bool:
        return self.idle >= self.probe_interval and self.affordable and self.prefilled

    def record_query(self) -> None:
        doubled = min(2 * self.probe_interval, LAST_PROBE)
        self.probe_interval = doubled if self.probe_due else FIRST_PROBE
        self.idle = self.behind = self.missing = 0

    def record_outcome(self, hit: bool) -> None:
        was_probe = self.probe_interval > FIRST_PROBE
        if hit and self.hit_rate < 0.5:  # unexpected, so probe again soon
            self.probe_interval = max(self.probe_interval // 8, FIRST_PROBE)
        self.hit_rate += (0.25 if was_probe else NEWEST_WEIGHT) * (hit - self.hit_rate)


class Planner:
    """Serves one sequence. The costs are the engine's, and outlive it."""

    def __init__(
        self, target: RowCosts, drafters: Sequence[DrafterRecord], calibration: Calibration
    ) -> None:
        self._target, self.drafters, self.calibration = target, drafters, calibration
        self._steps = 0
        self.batch_size = 1  # sequences that decode in the target's pass
        self.still_drafting = 1  # those of them whose trees are not finished
        self.beside_prefill = False  # whether a prefill has taken the pass's cheap rows
        self.tokens_left = EXPECTED_TOKENS
        self._roots = 1
        self._tokens, self._time = 2.6, 1.3  # running averages per step; time is in plain passes
        self._draft_seconds = 0.0

    def begin_step(self, roots: int) -> None:
        """`roots` is the number of rows that the step scores without any drafts."""
        self._steps += 1
        self._roots, self._draft_seconds = roots, 0.0
        for record in self.drafters:
            record.idle += 1
            budget = PROBE_SHARE * record.idle * self._target(1)
            thrifty = record.probe_interval >= THRIFTY_PROBE
            if thrifty or record.prefill_seconds > self._target(1):
                record.affordable = record.costs(1) + record.prefill_seconds <= budget
            else:
                record.affordable = True

    def record_queries(self, drafter: int, queries: int) -> None:
        self.drafters[drafter].record_query()
        self._draft_seconds += self.query_seconds(drafter, queries)

    def end_step(self, drafts: int, generated: int) -> None:
        for record in self.drafters:
            record.behind += generated
        if self._target.known:
            time = (self._draft_seconds + self._pass(drafts)) / self._pass(0)
            self._tokens += NEWEST_WEIGHT * (generated - self._tokens)
            self._time += NEWEST_WEIGHT * (time - self._time)

    @property
    def may_draft(self) -> bool:
        """The engine's first decoding step has no drafts, and shows what a pass costs."""
        if not self._target.known or self.beside_prefill:
            return False
        return self.batch_size == 1 or self._pass(1) < (1 + DEAR_ROW) * self._pass(0)

    @property
    def rate(self) -> float:
        """Tokens per second. It is never below plain decoding's, which is always an option."""
        return max(1, self._tokens / self._time) / self._pass(0)

    def row_price(self, drafts: int, more: int = 1) -> float:
        """The price in tokens of verifying `more` drafts beyond the first `drafts`."""
        return self.rate * (self._pass(drafts + more) - self._pass(drafts))

    def query_seconds(self, drafter: int, queries: int) -> float:
        return self.drafters[drafter].costs(self.still_drafting * queries) / self.still_drafting

    def drafts_to_verify(self, acceptances: Sequence[float]) -> int:
        """How many of these drafts, likeliest first, give the most tokens net of their price."""
        best, best_profit, tokens = 0, 0.0, 0.0
        rate, bare = self.rate, self._pass(0)
        for count, acceptance in enumerate(acceptances[: MAX_ROWS - 1], 1):
            tokens += acceptance
            if (profit := tokens - rate * (self._pass(count) - bare)) > best_profit:
                best, best_profit = count, profit
        return best

    def explore(self, drafts: int, available: int) -> int:
        """Now and then, verify more or fewer drafts than seem best. Timings at one count of rows
        cannot tell a steep curve from a slow machine."""
        if self._steps % ROW_PROBE == 0:
            return min(available, drafts + 2 + drafts // 4)
        if self._steps % (ROW_PROBE // 4) == 3 and self._tokens < THIN_GAIN * self._time:
            return 0
        return drafts

    def nodes_to_expand(self, drafter: int, misses: Sequence[float], row_price: float) -> int:
        """How many nodes to query a drafter about. `misses`, largest first, are the probabilities
        that the target gets to each node and then chooses a token that is not yet drafted."""
        record = self.drafters[drafter]
        if not record.prefilled:
            return 0
        seconds = self.query_seconds(drafter, 1) + record.prefill_seconds
        if seconds < FREE * self._pass(0) and record.costs.known:
            return sum(miss > min(2 * row_price, 0.9) for miss in misses[:MAX_QUERIES])
        best, best_profit, tokens = 0, self._prefill_price(record), 0.0
        for count, miss in enumerate(misses[: MAX_QUERIES if record.costs.known else 1], 1):
            tokens += miss * record.hit_rate - row_price
            for depth in range(2, record.block + 1):  # a later token gets a row only if it pays
                tokens += max(miss * record.hit_rate**depth - row_price, 0)
            if (profit := tokens - self.rate * self.query_seconds(drafter, count)) > best_profit:
                best, best_profit = count, profit
        return best

    def would_query(self, drafter: int) -> bool:
        """Whether the next step would query the drafter, were it prefilled."""
        record = self.drafters[drafter]
        record.prefilled = True
        return self.may_draft and (
            record.probe_due or self.nodes_to_expand(drafter, [1.0], self.row_price(0)) > 0
        )

    def _prefill_price(self, record: DrafterRecord) -> float:
        """What a query must gain for the drafter's prefill to be repaid before the answer ends.
        There is about one query for each token."""
        return self.rate * record.prefill_seconds / min(self.tokens_left, EXPECTED_TOKENS)

    def _pass(self, drafts: int) -> float:
        """This sequence's share of the seconds that the target's pass takes."""
        return self._target(self.batch_size * (self._roots + drafts)) / self.batch_size
