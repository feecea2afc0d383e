"""Runs, gathered into groups that differ in nothing but the seed."""

import logging
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from utilities.errors import InputError
from utilities.files import hash_value
from utilities.metrics.snapshots import Snapshot, flattened
from utilities.metrics.weights import AIM_TOLERANCE, miss
from utilities.store.run import Run

logger = logging.getLogger("prunelab")

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


class Spread(NamedTuple):
    mean: float
    std: float | None  # of the sample; None for a single run

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)


@dataclass(frozen=True)
class Record:
    run: Run
    provenance: dict[str, Any]
    result: dict[str, Any]
    values: Snapshot  # `final.*` and `training.*`


@dataclass(frozen=True)
class Group:
    records: tuple[Record, ...]

    @property
    def recipe(self) -> dict[str, Any]:
        return self.records[0].provenance["recipe"]

    @property
    def settings(self) -> dict[str, Any]:
        return self.recipe["settings"]

    @property
    def goal(self) -> float | None:
        """The sparsity that was asked for, also of a method that needs its knob searched."""
        if self.settings["strategy"] == "Dense":
            return None
        goals = (record.result["config"].get("goal_sparsity") for record in self.records)
        return next((goal for goal in goals if goal is not None), None)

    @property
    def method(self) -> str:
        """What a reader would call it: the strategy, its retraining schedule and any control."""
        settings = self.settings
        name, schedule = settings["strategy"], settings.get("retrain_schedule")
        notes = [schedule] if schedule and (name, schedule) != ("BIMP", "ALLR") else []
        notes += [f"{settings['criterion']} masks"] if "criterion" in settings else []
        notes += ["rewound"] if "rewind_epoch" in settings else []
        return f"{name} ({', '.join(notes)})" if notes else name

    @property
    def is_retraining(self) -> bool:
        return "source" in self.recipe

    @property
    def n_epochs(self) -> int:
        """The budget of the run itself, without its source's."""
        return self.records[0].values["training.n_epochs"]

    @property
    def sparsity(self) -> float:
        return self.mean("final.modular_sparsity")

    def spread(self, key: str) -> Spread | None:
        values = [record.values.get(key) for record in self.records]
        return None if None in values else Spread.of(values)  # type: ignore[arg-type]

    def mean(self, key: str) -> float:
        return statistics.fmean(record.values[key] for record in self.records)


def gathered(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def read_groups(runs: Iterable[Run]) -> list[Group]:
    # Runs that trained the same weights and only measured other things count once.
    records: dict[tuple[str, int], Record] = {}
    for run in runs:
        try:
            if run.finished:
                provenance, result = run.provenance(), run.result()
                values = flattened({key: result[key] for key in ("final", "training")})
                # Averaging over augmentations changes the accuracy, so it makes another row.
                if (n_copies := result["config"].get("test_duplicates", 1)) > 1:
                    provenance["recipe"]["settings"]["test_duplicates"] = n_copies
                records.setdefault(
                    (provenance["training_digest"], n_copies),
                    Record(run, provenance, result, values),
                )
            else:
                logger.info("Left out, as it has not finished: %s", run.name)
        except (InputError, KeyError) as error:
            logger.warning("Left out, as it cannot be read: %s: %s", run.name, error)
    by_seed = sorted(records.values(), key=lambda record: record.result["config"]["seed"])
    by_recipe = gathered(by_seed, lambda record: hash_value(record.provenance["recipe"]))
    return [Group(tuple(members)) for members in by_recipe.values()]


def best_by_validation(groups: Iterable[Group]) -> list[Group]:
    """For each method, goal and budget, the setting with the best mean validation accuracy.

    A setting that misses the goal does not compete, since less sparsity is nearly always better.
    """

    def contest(group: Group) -> Hashable:
        sparsity = round(group.sparsity, 2) if group.goal is None else group.goal
        return group.method, sparsity, group.n_epochs

    def merit(group: Group) -> tuple[float, float]:
        off = 0.0 if group.goal is None else miss(group.sparsity, group.goal)
        # Twice the search's tolerance: seeds scatter around the one that the search ran on.
        return -max(off, 2 * AIM_TOLERANCE), group.mean("final.val.accuracy")

    return [max(rivals, key=merit) for rivals in gathered(groups, contest).values()]
