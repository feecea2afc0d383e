"""Choosing: the target, which candidates are tested against its bound, and which one wins.

The tests follow Wiens's fallback procedure (Pharmaceutical Statistics 2, 2003), as in Learn then
Test (Angelopoulos et al., arXiv 2110.01052). It keeps the total risk only if the validation data
has no say in which candidates are made or tested. So those choices see only blinded trials,
in which a forecast from training samples stands in for the validation score.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from runners.compress.settings import LATENCY
from runners.compress.trials import Measurement, Trial

RISK = 0.05  # that any finalist of the whole search passes although it loses more than the bound
PLANNED_RISK = 0.7 * RISK  # about what one finalist gets, for planning
LEAST_GAIN = 0.05  # as a share of the source's cost; a smaller one may be the timer's noise
SAFE_SHARE = 0.5  # a candidate that is forecast to use less of the bound is tested at once
MOST_AT_THE_END = 8


def is_gain(cost: float) -> bool:
    return cost <= 1 - LEAST_GAIN


@dataclass(frozen=True)
class Target:
    """The search wants either the least cost within `max_drop`, or the least drop within
    `max_cost`. A cost is a share of the source's time or size, whichever the goal is.
    """

    goal: str
    source_bytes: int
    max_drop: float | None = None
    max_cost: float | None = None
    least_limit: float = 0.0  # the margin of a candidate that changes nothing

    @property
    def is_met_by_source(self) -> bool:
        return (self.max_cost or 0) >= 1

    def cost(self, measured: Measurement) -> float:
        if self.goal == LATENCY:
            return 1 / (measured.speedup or 1)
        return measured.n_bytes / self.source_bytes

    def share_of_bound(self, measured: Measurement) -> float:
        """Return how much a candidate uses of the room between `least_limit` and the bound."""
        assert self.max_drop is not None
        limit = measured.comparison.limit(PLANNED_RISK)
        return (limit - self.least_limit) / (self.max_drop - self.least_limit)

    def is_met(self, measured: Measurement, risk: float = PLANNED_RISK) -> bool:
        if self.max_cost is not None:
            return self.cost(measured) <= self.max_cost
        assert self.max_drop is not None
        return is_gain(self.cost(measured)) and measured.comparison.limit(risk) <= self.max_drop

    def best(self, trials: Sequence[Trial]) -> Trial | None:
        """Return the trial that looks best, or None for the source. If no candidate reaches
        `max_cost`, it is the nearest one.
        """
        found = [(trial.measured, trial) for trial in trials if trial.measured]
        good = [pair for pair in found if self.is_met(pair[0])]
        if self.max_cost is not None:
            if good:
                return min(good, key=lambda pair: pair[0].comparison.drop)[1]
            good = [pair for pair in found if is_gain(self.cost(pair[0]))]
        return min(good, key=lambda pair: self.cost(pair[0]))[1] if good else None

    def winner(self, trials: Sequence[Trial]) -> Trial | None:
        """Return the trial whose file the user gets. Under a bound, it has passed its test."""
        if self.max_cost is not None:
            return self.best(trials)
        passed = [(t.measured, t) for t in trials if t.measured and t.has_passed]
        passed = [pair for pair in passed if is_gain(self.cost(pair[0]))]  # after a second timing
        return min(passed, key=lambda pair: self.cost(pair[0]))[1] if passed else None


def risk_of_next(outcomes: Sequence[bool]) -> float:
    """Return a finalist's risk, given whether each earlier one has passed.

    The k-th has the share 1 / (k (k + 1)). These sum to 1, however often a search is resumed. One
    that passes hands all of its risk on to the next.
    """
    last_failure = max((k for k, has_passed in enumerate(outcomes, 1) if not has_passed), default=0)
    return RISK * (1 / (last_failure + 1) - 1 / (len(outcomes) + 2))


def finalists(target: Target, blinded: Sequence[Trial], is_at_end: bool) -> list[int]:
    """Return the positions of the trials to test now, the safest first.

    A failure uses up all the risk that was handed on. So while the search goes on, only a safe
    candidate is tested, which gives the user a file early. At the end come those nearest to the
    bound, on both sides of it, since the forecasts may be off in either direction.
    """
    if target.max_drop is None:
        return []
    measured = {n: trial.measured for n, trial in enumerate(blinded) if trial.measured}
    costs = {n: cost for n, found in measured.items() if is_gain(cost := target.cost(found))}
    shares = {n: target.share_of_bound(measured[n]) for n in costs}
    tested = [n for n in costs if blinded[n].risk is not None]

    def beats(first: int, second: int) -> bool:
        one, other = blinded[first].candidate, blinded[second].candidate
        # Within a method, the one that keeps more is slower, whatever a noisy timing says.
        is_milder = one.method == other.method and one.kept > other.kept
        return costs[first] < costs[second] and shares[first] < shares[second] and not is_milder

    if is_at_end:
        chosen = [n for n in costs if n not in tested and not any(beats(m, n) for m in costs)]
        chosen.sort(key=lambda n: (abs(math.log(max(shares[n], 1e-3))), costs[n]))
        chosen = chosen[:MOST_AT_THE_END]
    else:
        least = min((costs[n] for n in tested), default=math.inf)
        # The first candidate is plain int8, which must not wait for the end.
        chosen = [n for n in costs if costs[n] < least and shares[n] <= (SAFE_SHARE if n else 1)]
    return sorted(chosen, key=lambda n: (shares[n], -costs[n]))
