"""The figures of a section's dense and pruned runs. Where a method ran in several settings, the
line follows the best by its validation score.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from runners.report.replicates import Replicates, best_by_validation, gathered
from runners.report.scores import TEST_ACCURACY, curve_score, headline
from runners.report.sections import Section
from runners.report.style import (
    Styles,
    finished,
    height,
    label_sparsity_axis,
    mark_if_mixed,
    panels,
    sparsity_position,
)
from utilities.metrics.snapshots import lookup
from utilities.names import counted, printable

ACCURACY = f"final.{TEST_ACCURACY.key}"
MOST_RATE_POINTS = 4_000
MOST_NAMED_LAYERS = 8


class _Drawing:
    def __init__(self, section: Section) -> None:
        self.section = section
        self.groups = [
            group for group in section.groups if not group.is_quantized and not group.is_probe
        ]
        self.score = headline(section.scores) or TEST_ACCURACY
        self.styles = Styles(self.groups)
        self.best = best_by_validation(self.groups)
        self.sparse = [group for group in self.best if group.is_sparsified]
        dense = [group for group in self.best if group.method == "Dense"]
        self.dense = max(dense, key=lambda group: group.n_epochs, default=None)

    def accuracy_by_sparsity(self) -> Figure | None:
        pruned = [group for group in self.groups if group.is_sparsified]
        if not (pruned and self.section.scores):
            return None
        if len({(_nominal_sparsity(g), g.cost) for g in pruned}) == 1:
            return self._accuracy_by_method(pruned)
        by_budget = sorted(gathered(pruned, lambda group: group.cost).items())
        titles = [_budget_title(groups) for _, groups in by_budget]
        grid = panels(titles, "Achieved sparsity (%)", self.score.axis_label)
        for axes, (_, groups) in zip(grid, by_budget, strict=True):
            self._accuracy_lines(axes, groups, lambda group: sparsity_position(group.sparsity))
            label_sparsity_axis(axes)
        return self._finished(grid, self.groups)

    def _accuracy_by_method(self, groups: list[Replicates]) -> Figure:
        """At one sparsity and budget, the methods stand side by side instead."""
        methods = [method for method in self.styles.methods if method != "Dense"]
        title = f"{100 * _nominal_sparsity(groups[0]):.4g}% sparsity, {_budget_title(groups)}"
        (axes,) = panels([title], "", self.score.axis_label)
        self._accuracy_lines(axes, groups, lambda group: methods.index(group.method))
        axes.set_xticks(range(len(methods)), methods, rotation=30, ha="right")
        axes.set_xlim(-0.5, len(methods) - 0.5)
        return self._finished([axes], self.groups)

    def accuracy_by_budget(self) -> Figure | None:
        retrained = [
            g for g in self.groups if g.is_retraining and g.goal is not None and not g.is_narrowed
        ]
        if len({group.n_epochs for group in retrained}) < 2 or not self.section.scores:
            return None
        by_goal = _by_goal(retrained)
        grid = panels(list(by_goal), "Retraining epochs", self.score.axis_label, share_y=False)
        for axes, groups in zip(grid, by_goal.values(), strict=True):
            self._accuracy_lines(axes, groups, lambda group: group.n_epochs)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        return self._finished(grid, [*retrained, *filter(None, [self.dense])])

    def rate_schedules(self) -> Figure | None:
        # One group for each method: its longest budget, at its highest sparsity.
        by_method = gathered((g for g in self.best if g.n_epochs), lambda group: group.method)
        chosen = [max(gs, key=lambda g: (g.n_epochs, g.sparsity)) for gs in by_method.values()]
        by_kind = sorted(gathered(chosen, lambda group: group.is_retraining).items())
        if not by_kind:
            return None
        titles = ["Retraining" if retrains else "Training from scratch" for retrains, _ in by_kind]
        grid = panels(titles, "Epoch", "Learning rate")
        for axes, (_, groups) in zip(grid, by_kind, strict=True):
            for number, group in enumerate(groups):
                rates = np.concatenate(list(group.records[0].run.stage_rates().values()))
                epochs = np.arange(len(rates)) * group.n_epochs / len(rates)
                kept = slice(None, None, max(1, len(rates) // MOST_RATE_POINTS))
                # Markers are staggered, so that schedules which coincide all show.
                staggered = (0.3 * number / len(groups), 0.3)
                axes.plot(
                    epochs[kept], rates[kept], markevery=staggered, **self.styles.of(group.method)
                )
        return self._finished(grid, chosen)

    def layer_sparsity(self) -> Figure | None:
        by_goal = _by_goal(_longest(self.sparse))
        if not by_goal:
            return None
        grid = panels(list(by_goal), "Layer, in the model's order", "Sparsity (%)", share_y=False)
        for axes, groups in zip(grid, by_goal.values(), strict=True):
            for group in groups:
                layers = [record.values["final.layer_sparsity"] for record in group.records]
                self._band(axes, group, [list(sparsities.values()) for sparsities in layers])
            names = list(map(printable, groups[0].records[0].values["final.layer_sparsity"]))
            if len(names) <= MOST_NAMED_LAYERS:
                axes.set_xticks(
                    range(1, len(names) + 1), names, rotation=30 if len(names) > 3 else 0
                )
        return self._finished(grid, self.sparse)

    def training_curves(self) -> Figure | None:
        shown = [group for group in _longest(self.best) if group.n_epochs > 1]
        by_panel: dict[str, list[Replicates]] = {}
        for kind, retrains in (("Training", False), ("Retraining", True)):
            groups = [g for g in shown if g.is_retraining == retrains and g.method != "Dense"]
            dense = [] if retrains or self.dense is None else [self.dense]
            by_panel |= {f"{kind}, {goal}": dense + gs for goal, gs in _by_goal(groups).items()}
            by_panel |= {kind: dense} if dense and not groups else {}
        if not by_panel:
            return None
        score = curve_score(self.section.scores)
        grid = panels(list(by_panel), "Epoch", score.axis_label, share_y=False)
        for axes, groups in zip(grid, by_panel.values(), strict=True):
            for group in groups:
                curves = [
                    [lookup(line, score.key) for line in record.run.snapshots() if line["epoch"]]
                    for record in group.records
                ]
                self._band(axes, group, curves, score.scale)
        return self._finished(grid, shown)

    def _accuracy_lines(
        self, axes: Axes, groups: list[Replicates], x_of: Callable[[Replicates], float]
    ) -> None:
        if self.dense:
            axes.axhline(height(self.dense, self.score)[0], **self.styles.of("Dense"))
        best = {id(group) for group in self.best}
        for method, members in gathered(sorted(groups, key=x_of), lambda g: g.method).items():
            style = self.styles.of(method)
            chosen = [group for group in members if id(group) in best]
            others = [group for group in members if id(group) not in best]
            heights = [height(group, self.score) for group in chosen]
            means, errors = [mean for mean, _ in heights], [std for _, std in heights]
            axes.errorbar(list(map(x_of, chosen)), means, errors, elinewidth=0.8, **style)
            hollow: dict[str, Any] = style | {
                "linestyle": "",
                "markerfacecolor": "none",
                "alpha": 0.6,
            }
            lost = [height(group, self.score)[0] for group in others]
            axes.plot(list(map(x_of, others)), lost, **hollow)
            for group in members:
                mark_if_mixed(axes, group, x_of(group), height(group, self.score)[0])

    def _band(
        self, axes: Axes, group: Replicates, rows: Sequence[Sequence[float]], scale: float = 100.0
    ) -> None:
        """The mean over seeds, within one standard deviation."""
        values, style = scale * np.array(rows, dtype=float), self.styles.of(group.method)
        measured = np.flatnonzero(np.isfinite(values).all(0))  # `test_interval` skips epochs
        values = values[:, measured]
        x, mean = 1 + measured, values.mean(0)
        axes.plot(x, mean, markevery=max(1, len(x) // 20), **style)
        if len(values) > 1:
            std = values.std(0, ddof=1)
            axes.fill_between(
                x, mean - std, mean + std, color=style["color"], alpha=0.15, linewidth=0
            )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))

    def _finished(self, grid: list[Axes], groups: Sequence[Replicates]) -> Figure:
        return finished(grid, self.section.title, self.styles, {group.method for group in groups})


def _nominal_sparsity(group: Replicates) -> float:
    """The goal if it was met, since a method with a knob only comes near it."""
    return round(group.sparsity if group.goal is None or group.misses_goal else group.goal, 4)


def _by_goal(groups: Sequence[Replicates]) -> dict[str, list[Replicates]]:
    by_goal = sorted(gathered(groups, lambda g: g.goal_or_sparsity).items())
    return {f"{100 * goal:.4g}% sparsity": members for goal, members in by_goal}


def _longest(groups: Sequence[Replicates]) -> list[Replicates]:
    """Each method at each goal, with its longest budget."""
    rivals = gathered(groups, lambda g: (g.method, g.goal_or_sparsity))
    return [max(members, key=lambda group: group.n_epochs) for members in rivals.values()]


def _budget_title(groups: Sequence[Replicates]) -> str:
    if all(group.is_retraining and group.n_epochs == groups[0].n_epochs for group in groups):
        return f"{counted(groups[0].n_epochs, 'epoch')} of retraining"
    return f"{counted(groups[0].cost.n_epochs, 'epoch')} in total"


FIGURES = {
    "accuracy_by_sparsity": (
        lambda section: _Drawing(section).accuracy_by_sparsity(),
        "{score} against achieved sparsity. A panel has the methods that trained equally long, "
        "their sources included. Bars are one standard deviation over seeds{losers}.",
    ),
    "accuracy_by_budget": (
        lambda section: _Drawing(section).accuracy_by_budget(),
        "{score} against the retraining budget.",
    ),
    "rate_schedules": (
        lambda section: _Drawing(section).rate_schedules(),
        "The rates that each method used, at its longest budget and highest sparsity.",
    ),
    "layer_sparsity": (
        lambda section: _Drawing(section).layer_sparsity(),
        "Where the zeros are, at the longest budget.",
    ),
    "training_curves": (
        lambda section: _Drawing(section).training_curves(),
        "{curve} after each epoch.",
    ),
}
