"""A section holds the groups that can be compared: one architecture on the same data."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from runners.report.labels import data_name, folder_names, folder_of
from runners.report.replicates import Replicates, best_by_validation, gathered, with_notes
from runners.report.scores import Score
from strategies.pruning.retraining import DERIVED_SCHEDULES
from utilities.names import printable

# The columns and the method's name already say these.
SHOWN_ELSEWHERE = (
    *("strategy", "goal_sparsity", "retrain_schedule", "criterion"),
    *("strategy_code", "criterion_code"),
    *("pattern", "allocation", "soup", "distill", "narrowing"),
    *("untrained", "probe_augmentation", "probe_finetune"),
    *("pipeline", "weight_bits", "activation_bits", "size_budget", "loss_budget", "placement"),
)
# The settings that change what is measured, each with its words for a caption.
SHAPING = {
    "limit_train": "{:,} training images",
    "limit_test": "{:,} test images",
    "test_duplicates": "{} views of each test image",
}
BUDGETS = ("n_epochs_per_phase", "n_epochs_to_split")


@dataclass(frozen=True)
class Section:
    title: str
    groups: list[Replicates]
    differences: list[str]  # for each group, the settings that set it apart

    @property
    def scores(self) -> list[Score]:
        """The groups share their data and any metric, and so what was measured."""
        return self.groups[0].scores

    @property
    def title_in_words(self) -> str:
        """For a paper, whose readers do not know the names of the settings."""
        settings = self.groups[0].settings
        limits = [words.format(settings[key]) for key, words in SHAPING.items() if key in settings]
        subject = self.title.replace(_limits(settings), "")
        return f"{subject} ({', '.join(limits)})" if limits else subject

    @property
    def has_mixed_code(self) -> bool:
        return any(group.is_mixed for group in self.groups)


def make_sections(
    groups: Iterable[Replicates], select: bool, common: Collection[str]
) -> list[Section]:
    """`common` names the settings that every strategy has."""
    groups = list(groups)
    # Copies of a folder in several places are the same data, and go by one of their names.
    folders = {
        fingerprint: min(filter(None, map(_folder, members)), default=None)
        for fingerprint, members in gathered(groups, lambda group: group.recipe["data"]).items()
    }
    names = folder_names(folders.values())

    def subject(group: Replicates) -> tuple[str, str]:
        folder = folders[group.recipe["data"]]
        return _title(group, names[folder] if folder else None), group.recipe["data"]

    by_data = gathered(groups, subject)
    titles = [title for title, _ in by_data]
    sections = []
    for (title, fingerprint), found in sorted(by_data.items()):
        members = with_notes(found)
        shown = best_by_validation(members) if select else members
        across = [key for key in _varied_keys(members) if key in common]
        varied = {
            strategy: sorted({*across, *_varied_keys(rivals)})
            for strategy, rivals in gathered(members, lambda g: g.settings["strategy"]).items()
        }
        rows = [(group, _describe(group, varied[group.settings["strategy"]])) for group in shown]
        rows.sort(key=lambda row: (_order(row[0]), row[1]))
        copy = f", data {fingerprint[:8]}" if titles.count(title) > 1 else ""
        sections.append(Section(title + copy, [g for g, _ in rows], [text for _, text in rows]))
    return sections


def method_order(group: Replicates) -> tuple[bool, int, str]:
    schedule = group.settings.get("retrain_schedule")
    rank = (
        DERIVED_SCHEDULES.index(schedule)
        if schedule in DERIVED_SCHEDULES
        else len(DERIVED_SCHEDULES)
    )
    return group.method != "Dense", rank, group.method


def _order(group: Replicates) -> tuple[Any, ...]:
    return group.is_quantized, group.goal or group.sparsity, group.n_epochs, method_order(group)


def _folder(group: Replicates) -> PurePath | None:
    return folder_of(group.records[0].provenance)


def _title(group: Replicates, folder_name: str | None) -> str:
    settings = group.settings
    data = " ".join(filter(None, (data_name(settings["dataset"]), folder_name)))
    return printable(f"{settings['arch']} on {data}{_limits(settings)}")


def _limits(settings: dict[str, Any]) -> str:
    return "".join(f", {key} {settings[key]}" for key in SHAPING if key in settings)


def _facts(group: Replicates) -> dict[str, Any]:
    """The settings, and those of sources and teachers."""
    facts = {key: value for key, value in group.settings.items() if key not in SHOWN_ELSEWHERE}
    facts |= {"start": group.recipe["start"][:8]} if "start" in group.recipe else {}
    return facts | _facts_of_inputs(group.recipe, "")


def _facts_of_inputs(recipe: dict[str, Any], prefix: str) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    for role in (role for role in ("source", "teacher") if role in recipe):
        inner, name = recipe[role], f"{prefix}{role}."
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
    aim = (
        [f"goal_sparsity={group.goal}"]
        if group.goal and "goal_sparsity" not in group.settings
        else []
    )
    return printable(", ".join([*aim, *(f"{key}={facts[key]}" for key in keys if key in facts)]))
