"""Which of the measured candidates count, and which of those is the best."""

from collections.abc import Sequence
from dataclasses import dataclass

from runners.compress.candidates import Finding, Measured
from runners.compress.settings import LATENCY

RISK = 0.05  # that any candidate of the whole search loses more than its limit
MOST_PLANNED = 10  # candidates, as a usual search has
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
    n_planned: int = MOST_PLANNED

    def risk(self, findings: Sequence[Finding], n_more: int = 0) -> float:
        """Each candidate's. They share `RISK`, by Bonferroni's rule, since every further one is a
        further chance to pass by luck. The planned ones count from the start, so that an early
        winner keeps its place.
        """
        n_measured = sum(finding.measured is not None for finding in findings)
        return RISK / max(self.n_planned, n_measured + n_more)

    def allows_another(self, findings: Sequence[Finding]) -> bool:
        """Not if the source meets the target, or if a wider margin would cost the winner."""
        if self.max_cost is not None:
            return self.max_cost < 1
        best = self.best(findings)
        return not (best and best.measured) or self.is_met(best.measured, self.risk(findings, 1))

    def cost(self, measured: Measured) -> float:
        if self.goal == LATENCY:
            return 1 / (measured.speedup or 1)
        return measured.n_bytes / self.source_bytes

    def is_met(self, measured: Measured, risk: float) -> bool:
        if self.max_cost is not None:
            return self.cost(measured) <= self.max_cost
        assert self.max_drop is not None
        return is_gain(self.cost(measured)) and measured.comparison.limit(risk) <= self.max_drop

    def best(self, findings: Sequence[Finding]) -> Finding | None:
        """None for the source. If no candidate reaches `max_cost`, it is the nearest one."""
        found = {finding.candidate: finding.measured for finding in findings if finding.measured}
        good = [
            key for key, measured in found.items() if self.is_met(measured, self.risk(findings))
        ]
        if self.max_cost is not None and good:
            best = min(good, key=lambda key: found[key].comparison.drop)
        else:
            smaller = [key for key in found if is_gain(self.cost(found[key]))]
            field = good if self.max_cost is None else smaller
            if not field:
                return None
            best = min(field, key=lambda key: self.cost(found[key]))
        return next(finding for finding in findings if finding.candidate == best)
