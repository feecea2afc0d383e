"""New figures beside the committed ones.

Only runs of the same identity and seed are compared. The identity covers settings and data, so a
flag that changes either leaves nothing to compare with.
"""

import csv
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from experiments.paper.verdicts import ACCURACY
from runners.report.document import RUNS_FILE
from runners.report.replicates import FinishedRun, Replicates, gathered

RESULTS = Path(__file__).parents[1] / "results"
# In points. Three seeds can understate the noise, and a noisy figure must still be able to fail.
LEAST_TOLERANCE, MOST_TOLERANCE = 0.5, 2.0
STANDARD_ERRORS = 3

Key = tuple[str, int]  # an identity's hash and a seed


class CommittedRun(NamedTuple):
    accuracy: float  # in percent
    std: float | None  # over the committed seeds of its setting


class Comparison(NamedTuple):
    """The means are over the seeds that both sides have."""

    new: float
    committed: float
    tolerance: float

    @property
    def agrees(self) -> bool:
        return abs(self.new - self.committed) <= self.tolerance


def key_of(record: FinishedRun) -> Key:
    return record.identity_hash, record.seed


def committed_runs(grid_name: str) -> dict[Key, CommittedRun]:
    if not (path := RESULTS / grid_name / RUNS_FILE).exists():
        return {}
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    known: dict[Key, CommittedRun] = {}
    for digest, seeds in gathered(rows, lambda row: row["recipe"].removeprefix("sha256:")).items():
        accuracies = {int(row["seed"]): 100 * float(row["test_accuracy"]) for row in seeds}
        std = statistics.stdev(accuracies.values()) if len(seeds) > 1 else None
        known |= {(digest, seed): CommittedRun(value, std) for seed, value in accuracies.items()}
    return known


def tolerance(runs: Sequence[CommittedRun]) -> float:
    """Return the tolerance in points. Another processor's rounding can send a training as far off
    as another seed does. The new runs' spread does not count, or a broken run would widen it.
    """
    if (std := runs[0].std) is None:
        return MOST_TOLERANCE
    by_chance = STANDARD_ERRORS * std * math.sqrt(2 / len(runs))
    return min(max(by_chance, LEAST_TOLERANCE), MOST_TOLERANCE)


def compare(group: Replicates, known: Mapping[Key, CommittedRun]) -> Comparison | None:
    if not (shared := [record for record in group.records if key_of(record) in known]):
        return None
    old = [known[key_of(record)] for record in shared]
    return Comparison(
        statistics.fmean(100 * record.values[ACCURACY] for record in shared),
        statistics.fmean(run.accuracy for run in old),
        tolerance(old),
    )
