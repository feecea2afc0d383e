"""A section holds the groups that can be compared: one architecture on the same images."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from utilities.report.groups import Group, best_by_validation, gathered
from utilities.training.retraining import DERIVED_SCHEDULES

# The columns and the method's name already say these.
SHOWN_ELSEWHERE = ("strategy", "goal_sparsity", "retrain_schedule", "criterion")
SHAPING = ("limit_train", "limit_test", "test_duplicates")
BUDGETS = ("n_epochs_per_phase", "n_epochs_to_split")


@dataclass(frozen=True)
class Section:
    title: str
    groups: list[Group]
    differences: list[str]  # for each group, the settings that set it apart


def make_sections(groups: Iterable[Group], select: bool) -> list[Section]:
    by_data = gathered(groups, lambda group: (_title(group), group.recipe["data"]))
    titles = [title for title, _ in by_data]
    sections = []
    for (title, fingerprint), members in sorted(by_data.items()):
        shown = best_by_validation(members) if select else members
        varied = {
            strategy: _varied_keys(rivals)
            for strategy, rivals in gathered(members, lambda g: g.settings["strategy"]).items()
        }
        rows = [(group, _describe(group, varied[group.settings["strategy"]])) for group in shown]
        rows.sort(key=lambda row: (_order(row[0]), row[1]))
        copy = f", data {fingerprint[:8]}" if titles.count(title) > 1 else ""
        sections.append(Section(title + copy, [g for g, _ in rows], [text for _, text in rows]))
    return sections


def method_order(group: Group) -> tuple[bool, int, str]:
    schedule = group.settings.get("retrain_schedule")
    rank = (
        DERIVED_SCHEDULES.index(schedule)
        if schedule in DERIVED_SCHEDULES
        else len(DERIVED_SCHEDULES)
    )
    return group.method != "Dense", rank, group.method


def _order(group: Group) -> tuple[Any, ...]:
    return group.goal or group.sparsity, group.n_epochs, method_order(group)


def _title(group: Group) -> str:
    settings = group.settings
    limits = [f", {key} {settings[key]}" for key in SHAPING if key in settings]
    return f"{settings['arch']} on {settings['dataset']}{''.join(limits)}"


def _facts(group: Group) -> dict[str, Any]:
    """The settings, and those of sources and teachers where they differ from the run's own."""
    facts = {key: value for key, value in group.settings.items() if key not in SHOWN_ELSEWHERE}
    return facts | _facts_of_inputs(group.recipe, group, "")


def _facts_of_inputs(recipe: dict[str, Any], group: Group, prefix: str) -> dict[str, Any]:
    facts = {}
    for role in (role for role in ("source", "teacher") if role in recipe):
        inner, name = recipe[role], f"{prefix}{role}."
        for key, value in inner.get("settings", {}).items():
            if key in SHOWN_ELSEWHERE or group.settings.get(key) != value:
                facts[name + key] = value
        for key in ("weights_sha256", "history", "data"):
            if inner.get(key) not in (None, group.recipe["data"]):
                facts[name + key] = inner[key][:8]
        facts |= _facts_of_inputs(inner, group, name)
    return facts


def _varied_keys(groups: list[Group]) -> list[str]:
    facts = [_facts(group) for group in groups]
    keys = dict.fromkeys(key for group_facts in facts for key in group_facts)
    varied = [key for key in keys if any(f.get(key) != facts[0].get(key) for f in facts)]
    # The epochs have their own column, which is enough unless both ways to give them were used.
    both_ways = all(key in keys for key in BUDGETS)
    return [key for key in varied if both_ways or key not in BUDGETS]


def _describe(group: Group, keys: list[str]) -> str:
    facts = _facts(group)
    return ", ".join(f"{key}={facts[key]}" for key in keys if key in facts)
