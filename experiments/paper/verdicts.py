"""Whether the paper's methods beat each rival, from the differences within each seed.

Equal seeds share their initial weights and their order of data, so the differences vary less than
the accuracies do.
"""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from runners.report.replicates import Replicates, gathered, paired_differences
from utilities.intervals import margin_of_mean

ACCURACY = "final.test.accuracy"
AHEAD, BEHIND, LEVEL, UNDECIDED = "ahead", "behind", "level", "undecided"
MET, REFUTED, OPEN = "met", "refuted", "open"
LEVEL_WITHIN = 0.5  # points


class Difference(NamedTuple):
    rival: str
    sparsity: float
    budget: str
    points: list[float]  # by which the paper's method leads, in each seed that both have

    @property
    def interval(self) -> tuple[float, float] | None:
        """This is the 95% interval, which one seed cannot give."""
        if len(self.points) < 2:
            return None
        mean, margin = statistics.fmean(self.points), margin_of_mean(self.points)
        return mean - margin, mean + margin

    @property
    def verdict(self) -> str:
        if self.interval is None:
            return UNDECIDED
        low, high = self.interval
        if max(-low, high) <= LEVEL_WITHIN:
            return LEVEL
        return AHEAD if low > 0 else BEHIND if high < 0 else UNDECIDED

    def outcome(self, must_lead: bool) -> str:
        """Judge a claim to be ahead, or else one to be at most `LEVEL_WITHIN` behind."""
        if self.interval is None:
            return OPEN
        if must_lead:
            return {AHEAD: MET, BEHIND: REFUTED}.get(self.verdict, OPEN)
        low, high = self.interval
        return MET if low >= -LEVEL_WITHIN else REFUTED if high < -LEVEL_WITHIN else OPEN


def contestant(group: Replicates) -> str:
    """IMP goes by its retraining schedule, since claim 1 compares the schedules."""
    settings = group.settings
    return str(settings["retrain_schedule" if settings["strategy"] == "IMP" else "strategy"])


def differences(groups: Sequence[Replicates], method: str) -> Iterator[Difference]:
    """Compare `method` with each other one of the same goal, epochs, phases and kind of source.
    A group that missed its sparsity is left out, since less sparsity is nearly always better.
    """
    sparse = (group for group in groups if group.is_sparsified and not group.misses_goal)
    fields = gathered(sparse, lambda group: (group.goal or 0, group.n_epochs, group.notes))
    for (goal, n_epochs, notes), field in fields.items():
        for own, rival in itertools.product(field, field):
            if contestant(own) != method or contestant(rival) == method:
                continue
            if points := [100 * lead for lead in paired_differences(own, rival, ACCURACY)]:
                yield Difference(
                    contestant(rival), goal, ", ".join((str(n_epochs), *notes)), points
                )


def conclusion(found: Sequence[Difference], must_lead: bool) -> str:
    """Sum up the comparisons with one rival. One that refutes the claim outweighs the others, and
    the claim holds only if all are met, so that one lucky interval among many cannot carry it.
    """
    counts = Counter(difference.outcome(must_lead) for difference in found)
    if counts[REFUTED]:
        outcome = "fails in part" if counts[MET] else "fails"
    elif counts[MET]:
        outcome = "holds only in part" if counts[OPEN] else "holds"
    else:
        outcome = "is not shown"
    return f"{outcome} ({', '.join(f'{counts[b]} {b}' for b in (MET, REFUTED, OPEN) if counts[b])})"
