"""What a pass costs on this machine, learnt from the passes that run anyway."""

import math

import numpy as np

MAX_ROWS = 64
KNOTS = np.array([1, 2, 4, 6, 8, 10, 12, 16, 24, 32, MAX_ROWS])
# For each count of rows: a 1 for the level, then log(rows) split over the stretches between knots.
BASIS = np.array(
    [[1, *np.log(np.clip(n, KNOTS[:-1], KNOTS[1:]) / KNOTS[:-1])] for n in range(MAX_ROWS + 1)]
)
# A slope is 0 where rows are free, and 1 where they cost in proportion. They start low,
# so that the planner tries drafts and measures what they cost.
FIRST_SLOPES = (0.02, 0.04, 0.1, 0.2, 0.3, 0.4, 0.55, 0.7, 0.8, 0.9)
SLOPE_SPREAD = 0.25
LEAST_SLOPE = 0.01

NOISE = 0.06  # of one timing
LEVEL_DRIFT = 0.015  # per pass, as the context grows and neighbours come and go
SLOPE_DRIFT = 0.005
MAX_SKIPPED = 3  # timings in a row that only confirm the last


class RowCosts:
    """A Kalman filter on log(seconds): a level that drifts fast, plus slopes by rows that drift
    slowly. A slow spell of the machine then moves the whole curve and leaves its shape."""

    def __init__(self) -> None:
        self.known = False
        self._last_rows = self._skipped = 0
        self._state = np.array([0.0, *FIRST_SLOPES])
        # Neighbouring slopes are alike: a machine that pays for row 3 will pay for row 5.
        index = np.arange(len(FIRST_SLOPES))
        self._covariance = np.zeros((len(KNOTS), len(KNOTS)))
        self._covariance[0, 0] = 1.0
        self._covariance[1:, 1:] = SLOPE_SPREAD**2 * 0.6 ** abs(index[:, None] - index)
        self._drift = np.diag([LEVEL_DRIFT**2] + [SLOPE_DRIFT**2] * (len(KNOTS) - 1))
        self._seconds = [0.0] * (MAX_ROWS + 1)

    def __call__(self, rows: int) -> float:
        """Seconds for a pass of this many rows; 0 before any was timed."""
        return self._seconds[rows] if rows <= MAX_ROWS else self._seconds[-1] * rows / MAX_ROWS

    def observe(self, rows: int, seconds: float) -> None:
        # An update costs about 1% of a small model's pass, so most that would change nothing are
        # skipped.
        is_expected = rows == self._last_rows and abs(seconds - self(rows)) < NOISE * seconds
        if is_expected and self._skipped < MAX_SKIPPED:
            self._skipped += 1
            return
        self._last_rows, self._skipped = rows, 0
        basis = BASIS[min(rows, MAX_ROWS)]
        measured = math.log(max(seconds, 1e-9) / max(1, rows / MAX_ROWS))
        if not self.known:
            self.known, self._state[0] = True, measured - basis @ self._state
        self._covariance += self._drift
        shared = self._covariance @ basis
        variance = basis @ shared + NOISE**2
        surprise = measured - basis @ self._state
        if surprise < -1:  # a timing is never too short, so the earlier ones held a stall
            self._state[0] += surprise
        else:
            bound = 2.5 * math.sqrt(variance)
            self._state += shared * (min(max(surprise, -bound), bound) / variance)
            self._covariance -= np.outer(shared, shared) / variance
        slopes = np.maximum(self._state[1:], LEAST_SLOPE)
        self._seconds = np.exp(self._state[0] + BASIS[:, 1:] @ slopes).tolist()
