"""Decides what a guess is worth. It sees only numbers.

A second is worth `rate` tokens: the speed at which the answer is being written. A row is verified,
or a drafter asked, only while the tokens expected of it exceed the worth of the time it takes.

In a batch, a request plans as if the others did what it does, and pays its share of the whole. So
the cheap rows are split among them, and a full pass takes no drafts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from leadout.speculation.planner.calibration import Calibration
from leadout.speculation.planner.costs import MAX_ROWS, RowCosts

MEMORY = 0.06  # the weight of the newest step in a running average
FREE = 0.01  # of a pass: a drafter this cheap is asked without further thought
FIRST_PROBE, LAST_PROBE = 4, 256  # idle steps before a drafter gets another chance
THRIFTY_PROBE = 8 * FIRST_PROBE  # once three have failed
PROBE_SHARE = 0.02  # of the time since the last, the most that such a probe may cost
ROW_PROBE = 48  # steps between passes that try more rows than seem to pay
THIN_GAIN = 1.5  # under this speed-up, a plain step now and then loses little
WARM = 8  # tokens: a drafter with more to catch up on is slower than it will be again
DEAR_ROW = 0.8  # in a batch, of a plain token's time: no draft is sure enough to pay for that
MAX_QUERIES = 8  # of one request, to one drafter at a time


@dataclass
class DrafterRecord:
    """One request's experience of a drafter."""

    costs: RowCosts = field(default_factory=RowCosts)  # by the number of queries
    hit_rate: float = 0.75  # how often it named the token that was written
    idle: int = 0  # steps since it was last asked
    patience: int = FIRST_PROBE
    behind: int = WARM + 1  # tokens that it has not seen
    affordable: bool = True  # whether catching up on those would be cheap enough for a probe

    def for_new_request(self, prompt_tokens: int) -> "DrafterRecord":
        """A drafter starts afresh, unless it was given up on: short answers would pay for finding
        that out again each time."""
        record = self if self.patience > FIRST_PROBE else DrafterRecord(self.costs)
        patience = min(record.patience, THRIFTY_PROBE)
        return replace(record, behind=WARM + prompt_tokens, patience=patience)

    @property
    def warm(self) -> bool:
        return self.behind <= WARM

    @property
    def due(self) -> bool:
        return self.idle >= self.patience and self.affordable

    def asked(self) -> None:
        self.patience = min(2 * self.patience, LAST_PROBE) if self.due else FIRST_PROBE
        self.idle = self.behind = 0

    def judged(self, hit: bool) -> None:
        was_probe = self.patience > FIRST_PROBE
        if hit and self.hit_rate < 0.5:  # a surprise: look again soon
            self.patience = max(self.patience // 8, FIRST_PROBE)
        self.hit_rate += (0.25 if was_probe else MEMORY) * (hit - self.hit_rate)


class Planner:
    """Serves one request. The costs are the engine's, and outlive it."""

    def __init__(
        self, target: RowCosts, drafters: Sequence[RowCosts], calibration: Calibration
    ) -> None:
        self._target = target
        self.drafters = [DrafterRecord(costs) for costs in drafters]
        self.calibration = calibration
        self._steps = 0
        self.writers = 1  # requests that share the target's pass
        self.askers = 1  # those of them that are still drafting
        self.beside_prefill = False  # a prompt has taken the pass's cheap rows
        self._roots = 1
        self._tokens, self._time = 2.6, 1.3  # per step, the time in plain passes
        self._drafting = 0.0

    def begin(self, roots: int) -> None:
        """Start a step that scores `roots` rows without any drafts."""
        self._steps += 1
        self._roots, self._drafting = roots, 0.0
        for record in self.drafters:
            record.idle += 1
            budget = PROBE_SHARE * record.idle * self._target(1)
            reading = record.costs(record.behind)
            record.affordable = record.patience < THRIFTY_PROBE or reading <= budget

    def spent(self, drafter: int, queries: int) -> None:
        self.drafters[drafter].asked()
        self._drafting += self._asking(drafter, queries)

    def end(self, drafts: int, written: int) -> None:
        for record in self.drafters:
            record.behind += written
        if self.ready:
            time = (self._drafting + self._pass(drafts)) / self._pass(0)
            self._tokens += MEMORY * (written - self._tokens)
            self._time += MEMORY * (time - self._time)

    @property
    def ready(self) -> bool:
        """The engine's first step has no drafts, and shows what a pass costs."""
        return self._target.known

    @property
    def may_draft(self) -> bool:
        if not self.ready or self.beside_prefill:
            return False
        return self.writers == 1 or self._pass(1) < (1 + DEAR_ROW) * self._pass(0)

    @property
    def rate(self) -> float:
        """Tokens per second. Plain decoding is always to be had."""
        return max(1, self._tokens / self._time) / self._pass(0)

    def row_price(self, drafts: int, more: int = 1) -> float:
        """In tokens, of verifying `more` drafts beyond the first `drafts`."""
        return self.rate * (self._pass(drafts + more) - self._pass(drafts))

    def drafts_to_verify(self, reaches: Sequence[float]) -> int:
        """How many of these drafts, likeliest first, give the most for their rows."""
        best, best_profit, tokens = 0, 0.0, 0.0
        rate, bare = self.rate, self._pass(0)
        for count, reach in enumerate(reaches[: MAX_ROWS - 1], 1):
            tokens += reach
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

    def queries_to_ask(self, drafter: int, openings: Sequence[float], row_price: float) -> int:
        """How many places to ask about. `openings`, largest first, are the chances of getting to
        each and finding its token not yet guessed."""
        record = self.drafters[drafter]
        if self._asking(drafter, 1) < FREE * self._pass(0) and record.costs.known:
            return sum(opening > min(2 * row_price, 0.9) for opening in openings[:MAX_QUERIES])
        best, best_profit, tokens = 0, 0.0, 0.0
        for count, opening in enumerate(openings[: MAX_QUERIES if record.costs.known else 1], 1):
            tokens += opening * record.hit_rate - row_price
            if (profit := tokens - self.rate * self._asking(drafter, count)) > best_profit:
                best, best_profit = count, profit
        return best

    def chain_length(self, drafter: int, most: int, rival: Sequence[float]) -> int:
        """For a chain that is fixed before any of it is seen. It is 0 if a tree of drafts with
        the `rival` reaches is the better use of the step."""
        record = self.drafters[drafter]
        best, best_profit = 0, sum(rival) - self.row_price(0, len(rival))
        if record.due and best_profit < 1:
            best = min(1, most)
        tokens, link_price = 0.0, self.rate * self._asking(drafter, 1)
        for length in range(1, (most if record.costs.known else min(most, 2)) + 1):
            tokens += record.hit_rate**length
            if (profit := tokens - self.row_price(0, length) - length * link_price) > best_profit:
                best, best_profit = length, profit
        return best

    def _pass(self, drafts: int) -> float:
        return self._target(self.writers * (self._roots + drafts)) / self.writers

    def _asking(self, drafter: int, queries: int) -> float:
        return self.drafters[drafter].costs(self.askers * queries) / self.askers
