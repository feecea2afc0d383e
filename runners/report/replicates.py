"""Runs, gathered into groups that differ in nothing but the seed."""

import logging
import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from runners.report.labels import quantization_notes
from runners.report.scores import Score, deciding, scores_of
from strategies.spellings import usual_recipe
from utilities.errors import InputError
from utilities.files import hash_value
from utilities.metrics.goals import AIM_TOLERANCE, miss
from utilities.metrics.snapshots import Snapshot, flattened
from utilities.names import counted, printable
from utilities.store.code import input_code, training_code
from utilities.store.run import Run

logger = logging.getLogger("prunelab")

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

LONGEST_CHAIN = 100  # of runs; only an edited record could be its own source
# Twice the search's tolerance: seeds scatter around the one that the search ran on.
GOAL_TOLERANCE = 2 * AIM_TOLERANCE
MIXED_MARK = "†"
MIXED_NOTE = f"{MIXED_MARK} More than one version of the code made these runs or their sources."


class Cost(NamedTuple):
    """Methods of equal cost share a column of a paper's table, and a panel of a figure."""

    is_total: bool  # whether the sources' epochs are known, and so included
    n_epochs: int


class Spread(NamedTuple):
    mean: float
    std: float | None  # of the sample; None for a single run

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)


def spread_of(snapshots: Sequence[Snapshot], key: str) -> Spread | None:
    """None unless each has a finite value."""
    values = [snapshot[key] for snapshot in snapshots if snapshot.get(key) is not None]
    return Spread.of(values) if len(values) == len(snapshots) else None


@dataclass(frozen=True)
class FinishedRun:
    run: Run
    provenance: dict[str, Any]
    result: dict[str, Any]
    values: Snapshot  # `final.*`, `training.*`, and any `trained.*`, `quantization.*` and `probe.*`
    code: frozenset[str] = frozenset()  # the versions that trained it, and a source that it found
    input_code: frozenset[str] = frozenset()  # those of a source or teacher that it was given

    @property
    def seed(self) -> int:
        return self.result["config"]["seed"]

    @property
    def goal(self) -> float | None:
        """The sparsity that was asked for, also of a method that needs its knob searched."""
        config = self.result["config"]
        return None if config["strategy"] == "Dense" else config.get("goal_sparsity")

    @property
    def recipe_hash(self) -> str:
        """The same for all seeds. Unlike the run's name, it is also the same on another processor,
        where the source's training ends in other weights.
        """
        return hash_value([usual_recipe(self.provenance["recipe"]), self.goal])


@dataclass(frozen=True)
class Replicates:
    records: tuple[FinishedRun, ...]
    notes: tuple[str, ...] = ()  # what tells its method from another of the same name

    @property
    def recipe(self) -> dict[str, Any]:
        return self.records[0].provenance["recipe"]

    @property
    def settings(self) -> dict[str, Any]:
        return self.recipe["settings"]

    @property
    def goal(self) -> float | None:
        return self.records[0].goal

    @property
    def origin(self) -> tuple[str, int | None]:
        """The source's strategy and its epochs, where they are known."""
        settings = self.recipe.get("source", {}).get("settings", {})
        is_live = "live" in (self.records[0].provenance["source"] or {})
        return settings.get("strategy", "Python" if is_live else "a file"), self.settings.get(
            "n_epochs"
        )

    @property
    def method(self) -> str:
        """What a reader would call it: the strategy, its retraining schedule and any control."""
        settings = self.settings
        name, schedule = settings["strategy"], settings.get("retrain_schedule")
        notes = [schedule] if schedule and (name, schedule) != ("BIMP", "ALLR") else []
        if criterion := settings.get("criterion"):
            notes.append(f"{criterion} masks" if criterion in ("random", "shuffled") else criterion)
        notes += [settings["method"]] if "method" in settings else []
        notes += ["steered"] if "steer_to" in settings else []
        notes += ["rewound"] if "rewind_epoch" in settings else []
        notes += [settings[key] for key in ("pattern", "allocation") if key in settings]
        notes += [f"{settings['target_flops']:.0%} FLOPs"] if "target_flops" in settings else []
        notes += [f"{settings['target_speedup']:g}x speed"] if "target_speedup" in settings else []
        notes += [settings["narrowing"]] if settings.get("narrowing", "search") != "search" else []
        notes += [f"soup of {settings['soup']}"] if "soup" in settings else []
        notes += ["distilled"] if "distill" in settings else []
        notes += quantization_notes(settings) if self.is_quantized else []
        notes += self._probe_notes() if self.is_probe else []
        notes += ["kNN"] if self.is_backbone else []
        notes += self.notes
        return printable(f"{name} ({', '.join(notes)})" if notes else name)

    @property
    def code(self) -> frozenset[str]:
        return frozenset().union(*(record.code for record in self.records))

    @property
    def is_mixed(self) -> bool:
        """Then its mean may be one over different algorithms. A model that was named is an input
        like a weights file, so its code only has to be the same for all seeds.
        """
        return len(self.code) > 1 or len({record.input_code for record in self.records}) > 1

    @property
    def marked_method(self) -> str:
        return f"{self.method} {MIXED_MARK}" if self.is_mixed else self.method

    @property
    def is_retraining(self) -> bool:
        return "source" in self.recipe

    def _probe_notes(self) -> list[str]:
        probe = self.records[0].result["probe"]
        kinds = {"untrained": self.settings["untrained"], "quantized": probe["is_quantized"]}
        return [probe["protocol"], *(kind for kind, applies in kinds.items() if applies)]

    @property
    def is_probe(self) -> bool:
        return "probe" in self.records[0].result

    @property
    def is_backbone(self) -> bool:
        """Then its accuracy is that of kNN."""
        return "effective_rank" in self.records[0].result["final"]

    @property
    def is_quantized(self) -> bool:
        return "quantization" in self.records[0].result

    @property
    def n_epochs(self) -> int:
        """The budget of the run itself, without its source's."""
        return self.records[0].values["training.n_epochs"]

    @cached_property
    def source_epochs(self) -> int | None:
        """Of all training before the run. None if nothing tells how a source was trained."""
        run, total = self.records[0].run, 0
        for _ in range(LONGEST_CHAIN):
            if not run.provenance()["source"]:
                break
            if (source := run.source_run()) is None:
                n_epochs = run.config().get("n_epochs")
                return n_epochs and total + n_epochs
            run, total = source, total + source.result()["training"]["n_epochs"]
        return total

    @property
    def cost(self) -> Cost:
        return Cost(self.source_epochs is not None, (self.source_epochs or 0) + self.n_epochs)

    @property
    def is_narrowed(self) -> bool:
        """By channel pruning, in this run."""
        return self.settings.get("pattern") == "channel"

    @property
    def is_sparsified(self) -> bool:
        """Whether it belongs in a comparison by sparsity."""
        is_other = self.is_quantized or self.is_probe or self.is_backbone or self.is_narrowed
        return not is_other and self.method != "Dense" and "search" not in self.records[0].result

    @property
    def sparsity(self) -> float:
        return self.mean("final.modular_sparsity")

    @property
    def goal_or_sparsity(self) -> float:
        """Runs without a goal are compared with those that reached the same whole percent."""
        return round(self.sparsity, 2) if self.goal is None else self.goal

    @property
    def misses_goal(self) -> bool:
        """Then its score cannot be compared with those of the methods that reached the goal."""
        goal = self.goal
        return (
            self.is_sparsified and goal is not None and miss(self.sparsity, goal) > GOAL_TOLERANCE
        )

    @property
    def scores(self) -> list[Score]:
        return scores_of(self.records[0].result)

    def spread(self, key: str) -> Spread | None:
        return spread_of([record.values for record in self.records], key)

    def mean(self, key: str) -> float:
        return statistics.fmean(record.values[key] for record in self.records)


def gathered(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def read_groups(runs: Iterable[Run]) -> list[Replicates]:
    records = filter(None, map(_read_record, runs))
    by_recipe = gathered(records, lambda record: record.recipe_hash)
    return [Replicates(_one_for_each_seed(members)) for members in by_recipe.values()]


def _read_record(run: Run) -> FinishedRun | None:
    if not run.finished:
        logger.info("Left out, as it has not finished: %s", run.name)
        return None
    try:
        provenance, result = run.provenance(), run.result()
        # Averaging over augmentations changes the accuracy, so it makes another row.
        if (n_copies := result["config"].get("test_duplicates", 1)) > 1:
            provenance["recipe"]["settings"]["test_duplicates"] = n_copies
        keys = ["final", "training"]
        if others := result.keys() & {"quantization", "probe"}:
            keys += [*others, *(result.keys() & {"trained"})]
        values = flattened({key: result[key] for key in keys})
        return FinishedRun(run, provenance, result, values, training_code(run), input_code(run))
    except (InputError, KeyError) as error:
        logger.warning("Left out, as it cannot be read: %s: %s", run.name, error)
        return None


def _one_for_each_seed(records: Iterable[FinishedRun]) -> tuple[FinishedRun, ...]:
    """A seed recurs if other things were measured, or with another copy of the source. The run
    from that seed's own source counts, and among those the newest.
    """

    def claim(record: FinishedRun) -> tuple[bool, str]:
        source = (record.provenance["source"] or {}).get("run", "")
        return f"-seed{record.seed}-" in source, record.provenance["time"]

    chosen = []
    for seed, rivals in sorted(gathered(records, lambda record: record.seed).items()):
        chosen.append(max(rivals, key=claim))
        for record in rivals:
            if record.result["weights_sha256"] != chosen[-1].result["weights_sha256"]:
                logger.warning(
                    "Left out, as %s stands for seed %d: %s",
                    chosen[-1].run.name,
                    seed,
                    record.run.name,
                )
    return tuple(chosen)


def with_notes(groups: Sequence[Replicates]) -> list[Replicates]:
    """Retraining in other phases, from another kind of source or from another epoch's weights is
    another method: it must neither compete with this one nor share its line.
    """
    describers: tuple[Callable[[Replicates], str], ...] = (
        lambda group: counted(group.settings.get("n_phases", 1), "phase"),
        lambda group: f"from {group.origin[0]}",
        lambda group: (
            f"after {counted(n, 'epoch') if (n := group.origin[1]) else 'unknown epochs'}"
        ),
    )

    def noted(group: Replicates) -> Replicates:
        strategy = group.settings["strategy"]
        peers = [g for g in groups if g.is_retraining and g.settings["strategy"] == strategy]
        telling = (describe for describe in describers if len(set(map(describe, peers))) > 1)
        notes = [describe(group) for describe in telling]
        epochs = {peer.settings.get("rewind_epoch") for peer in peers} - {None}
        if len(epochs) > 1 and "rewind_epoch" in group.settings:
            notes.insert(0, f"to epoch {group.settings['rewind_epoch']}")
        return replace(group, notes=tuple(notes))

    def with_version(group: Replicates) -> Replicates:
        """An edited plugin is another method too."""
        notes = list(group.notes)
        for key in (key for key in ("strategy", "criterion") if f"{key}_code" in group.settings):
            namesakes = (g.settings for g in groups if g.settings.get(key) == group.settings[key])
            if len({settings.get(f"{key}_code") for settings in namesakes}) > 1:
                notes.append(f"code {group.settings[f'{key}_code'][:8]}")
        return replace(group, notes=tuple(notes))

    return [with_version(noted(group) if group.is_retraining else group) for group in groups]


def best_by_validation(groups: Iterable[Replicates]) -> list[Replicates]:
    """For each method, goal and budget, the setting with the best mean validation score.

    A setting that misses the goal does not compete, since less sparsity is nearly always better.
    Nor does one with fewer seeds, such as a trial of the search, since it may win by luck. Where
    nothing was validated there is no contest, and every setting stays.
    """

    def contest(group: Replicates) -> Hashable:
        place = group.method, group.goal_or_sparsity, group.n_epochs
        return place if deciding(group.scores) else id(group)

    def merit(group: Replicates) -> tuple[float, int, float]:
        off = 0.0 if group.goal is None else miss(group.sparsity, group.goal)
        score = deciding(group.scores)
        spread = group.spread(f"final.{score.key}") if score else None
        quality = score.merit(spread.mean) if score and spread else -math.inf
        return -max(off, GOAL_TOLERANCE), len(group.records), quality

    return [max(rivals, key=merit) for rivals in gathered(groups, contest).values()]
