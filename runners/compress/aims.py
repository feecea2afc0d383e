"""What the search is after, and which of the measured candidates comes nearest."""

from collections.abc import Sequence
from dataclasses import dataclass

from runners.compress.candidates import Finding, Measured
from runners.compress.settings import LATENCY

RISK = 0.05  # that any finalist of the whole search passes although it loses more than the bound
PLANNED_RISK = 0.7 * RISK  # about what a finalist gets, for planning
LEAST_GAIN = 0.05  # as a share of the source's cost; a smaller one may be the timer's noise


def is_gain(cost: float) -> bool:
    """`cost` is a share of the source's time or size."""
    return cost <= 1 - LEAST_GAIN


@dataclass(frozen=True)
class Aim:
    """Either the least cost within `max_drop`, or the least drop within `max_cost`. A cost is a
    share of the source's time or size.
    """

    goal: str
    source_bytes: int
    max_drop: float | None = None
    max_cost: float | None = None
    least_limit: float = 0.0  # the margin of a candidate that changes nothing

    def cost(self, measured: Measured) -> float:
        if self.goal == LATENCY:
            return 1 / (measured.speedup or 1)
        return measured.n_bytes / self.source_bytes

    def spent(self, measured: Measured) -> float:
        """Return the share that it uses of the room between `least_limit` and the bound."""
        assert self.max_drop is not None
        limit = measured.comparison.limit(PLANNED_RISK)
        return (limit - self.least_limit) / (self.max_drop - self.least_limit)

    def is_met(self, measured: Measured, risk: float = PLANNED_RISK) -> bool:
        if self.max_cost is not None:
            return self.cost(measured) <= self.max_cost
        assert self.max_drop is not None
        return is_gain(self.cost(measured)) and measured.comparison.limit(risk) <= self.max_drop

    def best(self, findings: Sequence[Finding]) -> Finding | None:
        """Return the one that looks best, or None for the source. If no candidate reaches
        `max_cost`, it is the nearest one.
        """
        found = [(finding.measured, finding) for finding in findings if finding.measured]
        good = [pair for pair in found if self.is_met(pair[0])]
        if self.max_cost is not None and good:
            return min(good, key=lambda pair: pair[0].comparison.drop)[1]
        field = good if self.max_cost is None else [p for p in found if is_gain(self.cost(p[0]))]
        return min(field, key=lambda pair: self.cost(pair[0]))[1] if field else None

    def winner(self, findings: Sequence[Finding]) -> Finding | None:
        """Return the one that the user gets. Under a bound, it has to have passed its test."""
        if self.max_cost is not None:
            return self.best(findings)
        passed = [(f.measured, f) for f in findings if f.measured and f.has_passed]
        return min(passed, key=lambda pair: self.cost(pair[0]))[1] if passed else None
