"""Finished runs, gathered into groups that differ only in the seed, and the groups into sections
that can be compared: one architecture on the same data.
"""

import logging
import math
import statistics
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from runners.identity import respelt_identity
from runners.report.summary import (
    TEST_ACCURACY,
    Score,
    data_name,
    folder_names,
    folder_of,
    main_score,
    proper_subject,
    quantization_notes,
    scores_of,
    selection_score,
    speed_goals,
)
from runners.sweeps.aiming import AIM_TOLERANCE, miss
from strategies.pruning.retraining import DERIVED_SCHEDULES
from utilities.errors import InputError
from utilities.files import hash_value
from utilities.names import counted, printable
from utilities.provenance import input_code, training_code
from utilities.snapshots import Snapshot, flattened
from utilities.store import Run

logger = logging.getLogger("prunelab")

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


# Twice the search's tolerance: seeds scatter around the one that the search ran on.
GOAL_TOLERANCE = 2 * AIM_TOLERANCE
MIXED_MARK = "†"
MIXED_NOTE = f"{MIXED_MARK} More than one version of the code made these runs or their sources."

# The columns and the method's name already say these.
SHOWN_ELSEWHERE = (
    *("strategy", "goal_sparsity", "retrain_schedule", "criterion"),
    *("strategy_code", "criterion_code"),
    *("pattern", "allocation", "soup", "distill", "narrowing"),
    *("untrained", "probe_augmentation", "probe_finetune"),
    *("pipeline", "weight_bits", "activation_bits", "size_budget", "loss_budget", "placement"),
)
# The settings that change what is measured, each with its words for a caption.
MEASURED_ON = {
    "limit_train": "{:,} training images",
    "limit_test": "{:,} test images",
    "test_duplicates": "{} views of each test image",
}
BUDGETS = ("n_epochs_per_phase", "n_epochs_to_split")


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
    """Return None unless every snapshot has a finite value."""
    values = [snapshot[key] for snapshot in snapshots if snapshot.get(key) is not None]
    return Spread.of(values) if len(values) == len(snapshots) else None


def _cost_of_model(result: dict[str, Any]) -> dict[str, int]:
    """Count what choosing the masks took, but not a control, which only repeats each stage."""
    n_repeats = 2 if result["config"].get("reinit_control") else 1
    cost = result["training"]
    return {
        "n_epochs": cost["n_epochs"] // n_repeats,
        "nonzero_flops": cost["nonzero_flops"] // n_repeats + result.get("mask_flops", 0),
    }


class FinishedRun:
    def __init__(self, run: Run) -> None:
        self.run, self.provenance, self.result = run, run.provenance(), run.result()
        config, self.identity = self.result["config"], self.provenance["recipe"]
        self.seed: int = config["seed"]
        self.goal: float | None = None  # as it was asked for, even if a knob decides the sparsity
        if config["strategy"] != "Dense":
            self.goal = config.get("goal_sparsity")
        # Averaging over augmentations changes the accuracy, so it makes another row.
        if (n_copies := config.get("test_duplicates", 1)) > 1:
            self.identity["settings"]["test_duplicates"] = n_copies
        # All seeds share this hash. Unlike the run's name, it is also the same on another
        # processor, where the source's training ends in other weights.
        self.identity_hash = hash_value([respelt_identity(self.identity), self.goal])
        keys = ["final", "training"]
        if others := self.result.keys() & {"quantization", "probe"}:
            keys += [*others, *(self.result.keys() & {"trained"})]
        self.values = flattened({key: self.result[key] for key in keys})
        self.values |= flattened({"training": _cost_of_model(self.result)})
        self.code, self.input_code = training_code(run), input_code(run)


@dataclass(eq=False)
class Replicates:
    """The runs of one setting, one for each seed, and what they have in common."""

    records: tuple[FinishedRun, ...]
    notes: tuple[str, ...] = ()  # what tells its method from another of the same name
    differences: str = ""  # the settings that set it apart within its section

    def __post_init__(self) -> None:
        first = self.records[0]
        self.first_result = result = first.result
        self.identity: dict[str, Any] = first.identity
        self.settings: dict[str, Any] = self.identity["settings"]
        self.folder = folder_of(first.provenance)
        self.n_epochs: int = first.values["training.n_epochs"]  # without the source's

        self.is_retraining = "source" in self.identity
        self.is_quantized = "quantization" in result
        self.is_probe = "probe" in result
        self.is_backbone = "effective_rank" in result["final"]  # its accuracy is that of kNN
        self.is_narrowed = self.settings.get("pattern") == "channel"  # by this run itself
        self.method = self._method_name()
        # Only sparsified groups belong in a comparison by sparsity.
        is_other = self.is_quantized or self.is_probe or self.is_backbone or self.is_narrowed
        self.is_sparsified = not is_other and self.method != "Dense" and "search" not in result

        self.goal, self.sparsity = first.goal, self.mean("final.modular_sparsity")
        # Runs without a goal are compared with those that reached the same whole percent.
        self.goal_or_sparsity = round(self.sparsity, 2) if self.goal is None else self.goal
        self.goal_miss = 0.0 if self.goal is None else miss(self.sparsity, self.goal)
        self.misses_goal = self.is_sparsified and self.goal_miss > GOAL_TOLERANCE

        # A mean over several versions of the code may be one over different algorithms. A source
        # that the user named is an input, so its code only has to be the same for all seeds.
        self.code = {version for record in self.records for version in record.code}
        self.is_mixed = len(self.code) > 1 or len({r.input_code for r in self.records}) > 1
        self.marked_method = f"{self.method} {MIXED_MARK}" if self.is_mixed else self.method

    @cached_property
    def source_epochs(self) -> int | None:
        """Count all training before the run. Return None if a source's is unknown."""
        chain = list(self.records[0].run.chain())
        total = sum(_cost_of_model(source.result())["n_epochs"] for source in chain[1:])
        if not chain[-1].provenance()["source"]:
            return total
        n_epochs = chain[-1].config().get("n_epochs")  # of a source that the store lacks
        return n_epochs and total + n_epochs

    @property
    def cost(self) -> Cost:
        return Cost(self.source_epochs is not None, (self.source_epochs or 0) + self.n_epochs)

    def spread(self, key: str) -> Spread | None:
        return spread_of([record.values for record in self.records], key)

    def merit(self, score: Score | None) -> float:
        """Return the final score's mean so that higher is better, and unknown is worst."""
        spread = self.spread(f"final.{score.key}") if score else None
        return score.merit(spread.mean) if score and spread else -math.inf

    def mean(self, key: str) -> float:
        return statistics.fmean(record.values[key] for record in self.records)

    def _method_name(self) -> str:
        """Name the method by its strategy, its retraining schedule and any variation."""
        settings = self.settings
        name, schedule = settings["strategy"], settings.get("retrain_schedule")
        notes = [schedule] if schedule and (name, schedule) != ("BIMP", "ALLR") else []
        if criterion := settings.get("criterion"):
            notes.append(f"{criterion} masks" if criterion in ("random", "shuffled") else criterion)
        notes += [settings["method"]] if "method" in settings else []
        notes += ["steered"] if "steer_to" in settings else []
        notes += ["rewound"] if "rewind_epoch" in settings else []
        notes += [settings[key] for key in ("pattern", "allocation") if key in settings]
        notes += speed_goals(settings)
        notes += [settings["narrowing"]] if settings.get("narrowing", "search") != "search" else []
        notes += [f"soup of {settings['soup']}"] if "soup" in settings else []
        notes += ["distilled"] if "distill" in settings else []
        notes += quantization_notes(settings) if self.is_quantized else []
        if probe := self.first_result.get("probe"):
            notes.append(probe["protocol"])
            notes += ["untrained"] if settings["untrained"] else []
            notes += ["quantized"] if probe["is_quantized"] else []
        notes += ["kNN"] if self.is_backbone else []
        notes += self.notes
        return printable(f"{name} ({', '.join(notes)})" if notes else name)


def gathered(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def read_groups(runs: Iterable[Run]) -> list[Replicates]:
    records = []
    for run in runs:
        if not run.finished:
            logger.info("Left out, as it has not finished: %s", run.name)
            continue
        try:
            records.append(FinishedRun(run))
        except (InputError, KeyError) as error:
            logger.warning("Left out, as it cannot be read: %s: %s", run.name, error)
    by_identity = gathered(records, lambda record: record.identity_hash)
    return [Replicates(_one_for_each_seed(members)) for members in by_identity.values()]


def _one_for_each_seed(records: Iterable[FinishedRun]) -> tuple[FinishedRun, ...]:
    """Keep one run of each seed: the newest of those that started from that seed's own source.
    A seed recurs if other things were measured, or with another copy of the source.
    """

    def priority(record: FinishedRun) -> tuple[bool, str]:
        source = (record.provenance["source"] or {}).get("run", "")
        return f"-seed{record.seed}-" in source, record.provenance["time"]

    chosen = []
    for seed, rivals in sorted(gathered(records, lambda record: record.seed).items()):
        chosen.append(best := max(rivals, key=priority))
        for other in rivals:
            if other.result["weights_sha256"] != best.result["weights_sha256"]:
                names = best.run.name, seed, other.run.name
                logger.warning("Left out, as %s stands for seed %d: %s", *names)
    return tuple(chosen)


def _with_notes(group: Replicates, groups: Sequence[Replicates]) -> Replicates:
    """Add to a method's name what sets it apart from its namesakes: its phases, its kind of source,
    the epoch that it rewinds to, or its plugin's code. It then neither competes with them nor
    shares their line.
    """

    def retraining_notes(peer: Replicates) -> list[str]:
        is_live = "live" in (peer.records[0].provenance["source"] or {})
        source = peer.identity["source"].get("settings", {})
        origin = source.get("strategy", "Python" if is_live else "a file")
        n_phases, n_epochs = peer.settings.get("n_phases", 1), peer.settings.get("n_epochs")
        after = counted(n_epochs, "epoch") if n_epochs else "unknown epochs"
        return [counted(n_phases, "phase"), f"from {origin}", f"after {after}"]

    settings, notes = group.settings, []
    if group.is_retraining:
        strategy = settings["strategy"]
        peers = [g for g in groups if g.is_retraining and g.settings["strategy"] == strategy]
        epochs = {peer.settings.get("rewind_epoch") for peer in peers} - {None}
        if len(epochs) > 1 and "rewind_epoch" in settings:
            notes.append(f"to epoch {settings['rewind_epoch']}")
        for own, *others in zip(*map(retraining_notes, [group, *peers]), strict=True):
            notes += [own] if len(set(others)) > 1 else []
    for key in (key for key in ("strategy", "criterion") if f"{key}_code" in settings):
        namesakes = (g.settings for g in groups if g.settings.get(key) == settings[key])
        if len({other.get(f"{key}_code") for other in namesakes}) > 1:
            notes.append(f"code {settings[f'{key}_code'][:8]}")
    return replace(group, notes=tuple(notes))


def best_by_validation(groups: Iterable[Replicates]) -> list[Replicates]:
    """Keep the setting with the best mean validation score for each method, goal and budget.

    A setting that misses the goal does not compete, since less sparsity is nearly always better.
    Nor does one with fewer seeds, such as a trial of the search, since it may win by luck. Where
    nothing was validated there is no contest, and every setting stays.
    """

    def contest(group: Replicates) -> Hashable:
        place = group.method, group.goal_or_sparsity, group.n_epochs
        return place if selection_score(scores_of(group.first_result)) else group

    def merit(group: Replicates) -> tuple[float, int, float]:
        quality = group.merit(selection_score(scores_of(group.first_result)))
        return -max(group.goal_miss, GOAL_TOLERANCE), len(group.records), quality

    return [max(rivals, key=merit) for rivals in gathered(groups, contest).values()]


def paired_differences(group: Replicates, reference: Replicates, key: str) -> list[float]:
    """Subtract the reference's value from the group's, within each seed that both have.

    A value that is not finite empties the list, since leaving out its seed would flatter the rest.
    """
    others = {record.seed: record.values.get(key) for record in reference.records}
    pairs = [(r.values.get(key), others[r.seed]) for r in group.records if r.seed in others]
    differences = [own - other for own, other in pairs if own is not None and other is not None]
    return differences if len(differences) == len(pairs) else []


def longest_dense(groups: Iterable[Replicates]) -> Replicates | None:
    dense = (group for group in groups if group.method == "Dense")
    return max(dense, key=lambda group: group.n_epochs, default=None)


class Section:
    def __init__(self, title: str, groups: list[Replicates]) -> None:
        self.title, self.groups = title, groups
        # The groups share their data and any metric, and so what was measured.
        self.scores = scores_of(groups[0].first_result)
        self.score = main_score(self.scores) or TEST_ACCURACY  # for figures and the paper's table
        self.has_mixed_code = any(group.is_mixed for group in groups)

    @property
    def title_in_words(self) -> str:
        """Spell out the title for a paper, whose readers do not know the settings' names."""
        settings = self.groups[0].settings
        limits = [
            text.format(settings[key]) for key, text in MEASURED_ON.items() if key in settings
        ]
        subject = proper_subject(self.title.replace(_limits(settings), ""))
        return f"{subject} ({', '.join(limits)})" if limits else subject


def make_sections(
    groups: Iterable[Replicates], select: bool, common: Collection[str]
) -> list[Section]:
    """Sort the groups into sections. `select` keeps only each method's best setting, and `common`
    names the settings that every strategy has.
    """
    groups = list(groups)
    # Copies of a folder in several places are the same data, and go by one of their names.
    folders = {
        fingerprint: min((group.folder for group in members if group.folder), default=None)
        for fingerprint, members in gathered(groups, lambda group: group.identity["data"]).items()
    }
    names = folder_names(folders.values())

    def subject(group: Replicates) -> tuple[str, str]:
        settings, fingerprint = group.settings, group.identity["data"]
        folder = f" {names[path]}" if (path := folders[fingerprint]) else ""
        data = data_name(settings["dataset"]) + folder + _limits(settings)
        return printable(f"{settings['arch']} on {data}"), fingerprint

    by_data = gathered(groups, subject)
    titles = [title for title, _ in by_data]
    sections = []
    for (title, fingerprint), found in sorted(by_data.items()):
        members = [_with_notes(group, found) for group in found]
        shown = best_by_validation(members) if select else members
        across = [key for key in _varied_keys(members) if key in common]
        varied = {
            strategy: sorted({*across, *_varied_keys(rivals)})
            for strategy, rivals in gathered(members, lambda g: g.settings["strategy"]).items()
        }
        rows = [replace(g, differences=_describe(g, varied[g.settings["strategy"]])) for g in shown]
        copy = f", data {fingerprint[:8]}" if titles.count(title) > 1 else ""
        sections.append(Section(title + copy, sorted(rows, key=_row_order)))
    return sections


def method_order(group: Replicates) -> tuple[bool, int, str]:
    schedule = group.settings.get("retrain_schedule")
    rank = [*DERIVED_SCHEDULES, schedule].index(schedule)  # any other comes last
    return group.method != "Dense", rank, group.method


def _row_order(group: Replicates) -> tuple[Any, ...]:
    sparsity = group.goal or group.sparsity
    return group.is_quantized, sparsity, group.n_epochs, method_order(group), group.differences


def _limits(settings: dict[str, Any]) -> str:
    return "".join(f", {key} {settings[key]}" for key in MEASURED_ON if key in settings)


def _facts(group: Replicates) -> dict[str, Any]:
    """Collect the group's settings, and those of its sources and teachers."""
    facts = {key: value for key, value in group.settings.items() if key not in SHOWN_ELSEWHERE}
    facts |= {"start": group.identity["start"][:8]} if "start" in group.identity else {}
    return facts | _facts_of_inputs(group.identity, "")


def _facts_of_inputs(identity: dict[str, Any], prefix: str) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    for role in (role for role in ("source", "teacher") if role in identity):
        inner, name = identity[role], f"{prefix}{role}."
        facts |= {name + key: value for key, value in inner.get("settings", {}).items()}
        facts |= {
            name + k: inner[k][:8] for k in ("weights_sha256", "history", "data") if inner.get(k)
        }
        facts |= _facts_of_inputs(inner, name)
    return facts


def _varied_keys(groups: list[Replicates]) -> list[str]:
    facts = [_facts(group) for group in groups]
    keys = {key for group_facts in facts for key in group_facts}

    def tells_something(key: str) -> bool:
        role, _, own = key.rpartition(".")
        # Only groups that have such a source or teacher can differ in its settings.
        among = [f for f in facts if any(name.startswith(role) for name in f)]
        echoes = bool(role) and all(f.get(key) == f.get(own) for f in among)
        return not echoes and any(f.get(key) != among[0].get(key) for f in among)

    # The epochs have their own column, which is enough unless both ways to give them were used.
    redundant = () if keys >= set(BUDGETS) else BUDGETS
    return [key for key in keys if key not in redundant and tells_something(key)]


def _describe(group: Replicates, keys: list[str]) -> str:
    facts = _facts(group)
    # A method with a knob may miss its goal, so its sparsity does not tell the goal.
    is_aimed = group.goal and "goal_sparsity" not in group.settings
    goal = [f"goal_sparsity={group.goal}"] if is_aimed else []
    return printable(", ".join([*goal, *(f"{key}={facts[key]}" for key in keys if key in facts)]))
