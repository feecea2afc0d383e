"""New figures beside the committed ones.

A run's name is made from its settings, its data and its seed. So only runs of the same name are
compared, and a flag that changes the recipe leaves nothing to compare with.
"""

import csv
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from experiments.paper.verdicts import ACCURACY
from runners.report.document import RUNS
from runners.report.replicates import Replicates, gathered

RESULTS = Path(__file__).parents[1] / "results"
# In points. Three seeds can understate the noise, and a noisy figure must still be able to fail.
LEAST_TOLERANCE, MOST_TOLERANCE = 0.5, 2.0
STANDARD_ERRORS = 3


class CommittedRun(NamedTuple):
    accuracy: float  # in percent
    std: float | None  # over the committed seeds of its setting


class Comparison(NamedTuple):
    """Of the means over the seeds that both sides have."""

    new: float
    committed: float
    tolerance: float

    @property
    def agrees(self) -> bool:
        return abs(self.new - self.committed) <= self.tolerance


def committed_runs(grid_name: str) -> dict[str, CommittedRun]:
    if not (path := RESULTS / grid_name / RUNS).exists():
        return {}
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    columns = ("section", "method", "settings", "goal_sparsity", "epochs")
    known: dict[str, CommittedRun] = {}
    for seeds in gathered(rows, lambda row: tuple(map(row.get, columns))).values():
        accuracies = {row["run"]: 100 * float(row["test_accuracy"]) for row in seeds}
        std = statistics.stdev(accuracies.values()) if len(seeds) > 1 else None
        known |= {name: CommittedRun(accuracy, std) for name, accuracy in accuracies.items()}
    return known


def tolerance(runs: Sequence[CommittedRun]) -> float:
    """In points. Another processor's rounding can send a training as far off as another seed does.
    The spread of the new runs does not count, or a broken run would widen its own tolerance.
    """
    if (std := runs[0].std) is None:
        return MOST_TOLERANCE
    by_chance = STANDARD_ERRORS * std * math.sqrt(2 / len(runs))
    return min(max(by_chance, LEAST_TOLERANCE), MOST_TOLERANCE)


def compare(group: Replicates, known: Mapping[str, CommittedRun]) -> Comparison | None:
    if not (shared := [record for record in group.records if record.run.name in known]):
        return None
    old = [known[record.run.name] for record in shared]
    return Comparison(
        statistics.fmean(100 * record.values[ACCURACY] for record in shared),
        statistics.fmean(run.accuracy for run in old),
        tolerance(old),
    )
