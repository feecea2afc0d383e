"""The table that a paper would print: a row for each method, and a column for each sparsity."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from runners.report import tables
from runners.report.replicates import (
    MIXED_MARK,
    MIXED_NOTE,
    Cost,
    Replicates,
    best_by_validation,
    gathered,
)
from runners.report.scores import Score, deciding, headline
from runners.report.sections import Section, method_order
from utilities.errors import InputError
from utilities.names import canonical, counted, listing


@dataclass(frozen=True)
class Choices:
    """Without rows or columns, all are shown."""

    rows: dict[str, str] = field(default_factory=dict)  # each method, with the name to print
    columns: tuple[float, ...] = ()  # sparsities
    caption: str | None = None
    label: str | None = None


class Column(NamedTuple):
    cost: Cost
    sparsity: float


class PaperTable(NamedTuple):
    table: tables.Table
    caption: str
    label: str


def paper_tables(sections: Sequence[Section], choices: Choices) -> list[PaperTable]:
    """One for each section that has sparse runs. Of a method's settings, validation chooses."""
    fields = [_contestants(section) for section in sections]
    choices = _checked(choices, [group for groups in fields for group in groups])
    found = []
    for section, groups in zip(sections, fields, strict=True):
        groups = [group for group in groups if _is_chosen(group, choices)]
        if groups and (score := headline(section.scores)):
            found.append((section, groups, score))
    return [
        PaperTable(
            _table(groups, score, choices),
            " ".join([choices.caption or _caption(section, groups, score), *_legend(groups)]),
            (choices.label or "tab:prunelab") + (f"-{number}" if len(found) > 1 else ""),
        )
        for number, (section, groups, score) in enumerate(found, 1)
    ]


def _contestants(section: Section) -> list[Replicates]:
    """Without validation nothing chooses among a method's settings, so each gets its own row."""
    best = [group for group in best_by_validation(section.groups) if group.is_sparsified]
    cells = gathered(best, lambda group: (group.method, _column(group)))
    ambiguous = {method for (method, _), members in cells.items() if len(members) > 1}
    settings = dict(zip(map(id, section.groups), section.differences, strict=True))
    return [
        replace(g, notes=(*g.notes, settings[id(g)] or "defaults")) if g.method in ambiguous else g
        for g in best
    ]


def _checked(choices: Choices, groups: Sequence[Replicates]) -> Choices:
    methods = dict.fromkeys(group.method for group in groups)
    rows = {canonical(method, methods, "method"): name for method, name in choices.rows.items()}
    known = sorted({group.goal_or_sparsity for group in groups})
    for sparsity in set(choices.columns) - set(known):
        raise InputError(
            f"No run has a sparsity of {_percent(sparsity)}. Choose from: "
            f"{listing(list(map(_percent, known)), len(known))}."
        )
    return Choices(rows, choices.columns, choices.caption, choices.label)


def _is_chosen(group: Replicates, choices: Choices) -> bool:
    is_row = not choices.rows or group.method in choices.rows
    return is_row and (not choices.columns or group.goal_or_sparsity in choices.columns)


def _column(group: Replicates) -> Column:
    return Column(group.cost, group.goal_or_sparsity)


def _table(groups: list[Replicates], score: Score, choices: Choices) -> tables.Table:
    def place(column: Column) -> tuple[float, Cost]:
        rank = choices.columns.index(column.sparsity) if choices.columns else column.sparsity
        return rank, column.cost

    by_column = gathered(groups, _column)
    columns, key = sorted(by_column, key=place), f"final.{score.key}"
    present = [group.method for group in sorted(groups, key=method_order)]
    methods = [method for method in choices.rows or dict.fromkeys(present) if method in present]
    has_one_budget = _has_one_budget(groups)
    header = ["Method"]
    rows = [[choices.rows.get(method) or method] for method in methods]

    def merit(group: Replicates) -> float:
        spread = group.spread(key)
        return score.merit(spread.mean) if spread else -math.inf

    for column in columns:
        rivals = by_column[column]
        header.append(
            _percent(column.sparsity) + ("" if has_one_budget else f", {_budget(rivals)}")
        )
        cells = {g.method: tables.score_cell(g, score) for g in rivals}
        means = {g.method: cells[g.method].partition(" ")[0] for g in rivals if not g.misses_goal}
        contestants = [group for group in rivals if group.method in means]
        best = means[max(contestants, key=merit).method] if len(contestants) > 1 else None
        remarks = {group.method: _remarks(group) for group in rivals}
        for row, method in zip(rows, methods, strict=True):
            text = cells.get(method, "") + remarks.get(method, "")
            row.append(tables.Bold(text) if best and means.get(method) == best else text)
    return tables.Table(header, rows, 1)


def _remarks(group: Replicates) -> str:
    reached = f" (at {group.sparsity:.1%})" if group.misses_goal else ""
    return reached + (f" {MIXED_MARK}" if group.is_mixed else "")


def _has_one_budget(groups: Sequence[Replicates]) -> bool:
    return len({group.cost for group in groups}) == 1


def _budget(groups: Sequence[Replicates]) -> str:
    first = groups[0]
    if first.source_epochs and all(group.n_epochs == first.n_epochs for group in groups):
        return f"{first.source_epochs} + {first.n_epochs} epochs"
    return counted(first.cost.n_epochs, "epoch")


def _caption(section: Section, groups: Sequence[Replicates], score: Score) -> str:
    counts = sorted({len(group.records) for group in groups})
    seeds = " to ".join(map(str, dict.fromkeys((counts[0], counts[-1]))))
    budget = f", after {_budget(groups)}" if _has_one_budget(groups) else ""
    spread = f"Mean ± standard deviation over {seeds} seeds." if seeds != "1" else "One seed."
    sentences = [f"{score.axis_label} of {section.title_in_words} by sparsity{budget}.", spread]
    sentences.append("The best of each column is in bold.")
    best = best_by_validation(section.groups)
    if len(best) < len(section.groups):
        chooser = deciding(section.scores) or score
        sentences.append(f"Each method has its best setting by {chooser.name}.")
    if dense := [group for group in best if group.method == "Dense"]:
        longest = max(dense, key=lambda group: group.n_epochs)
        sentences.append(f"The dense model has {tables.score_cell(longest, score)}.")
    return " ".join(sentences)


def _legend(groups: Sequence[Replicates]) -> Iterator[str]:
    """The marks in the cells need their explanation under the user's own caption too."""
    if any(group.misses_goal for group in groups):
        yield "A method that missed the sparsity shows its own, and does not compete."
    if any(group.is_mixed for group in groups):
        yield MIXED_NOTE


def _percent(share: float) -> str:
    return f"{100 * share:.6g}%"


def as_markdown(found: Sequence[PaperTable]) -> str:
    parts = (
        [*tables.markdown_lines(p.table), "", tables.markdown_text(p.caption), ""] for p in found
    )
    return "\n".join(line for part in parts for line in part)


def as_latex(found: Sequence[PaperTable]) -> str:
    parts = (tables.latex_lines(p.table, p.caption, p.label) for p in found)
    return "\n".join([tables.LATEX_NEEDS, *(line for part in parts for line in part), ""])
