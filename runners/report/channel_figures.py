"""Runs that removed channels, against what their models cost."""

import math
import re
import statistics
from collections.abc import Callable

from matplotlib.figure import Figure

from models.export.suffixes import SUFFIXES
from runners.report.replicates import (
    FinishedRun,
    Replicates,
    best_by_validation,
    gathered,
    spread_of,
)
from runners.report.scores import Score, headline
from runners.report.sections import Section
from runners.report.style import Styles, finished, height, panels
from strategies.spellings import usual_recipe
from utilities.files import hash_value
from utilities.metrics.snapshots import flattened
from utilities.names import counted
from utilities.store.exports import noted_export

# A run's cost and that of the dense model, if they are known.
Costs = Callable[[FinishedRun], tuple[float, float] | None]
GOAL_IN_A_NAME = r", (\d+% FLOPs|[\d.]+x speed)"  # which the axis shows here


def accuracy_by_flops(section: Section) -> Figure | None:
    groups = [group for group in best_by_validation(section.groups) if group.is_narrowed]
    if not groups or not (score := headline(section.scores)):
        return None
    format_name = max(["onnx", *SUFFIXES], key=lambda name: _n_exported(groups, name))
    measures: dict[str, Costs] = {
        "Multiply-adds (millions)": _flops,
        f"Size as {format_name} (kB)": lambda record: _bytes(record, format_name),
        "Latency at the largest timed batch (ms)": lambda record: _latency(record, format_name),
    }
    points = {title: _points(groups, costs) for title, costs in measures.items()}
    points = {title: found for title, found in points.items() if found}
    lines = gathered(groups, _line_of)
    styles, grid = (
        Styles(groups, ["Dense", *lines]),
        panels([""] * len(points), "", score.axis_label),
    )
    for axes, (title, found) in zip(grid, points.items(), strict=True):
        for line in lines:
            own = sorted(
                (x, *height(group, score)) for group, x, _ in found if _line_of(group) == line
            )
            if own:
                x, means, errors = zip(*own, strict=True)
                axes.errorbar(x, means, errors, elinewidth=0.8, **styles.of(line))
        for (group, _, dense_cost), *_ in gathered(found, lambda p: _source_of(p[0])).values():
            dense_score = _source_score(group, score)
            axes.axhline(dense_score, **styles.of("Dense"))
            axes.plot(dense_cost, dense_score, "s", color=styles.of("Dense")["color"])
        axes.set(xlabel=title, xlim=(0, None))
    return finished(grid, section.title, styles, set(styles.methods))


def _source_of(group: Replicates) -> str:
    return hash_value(usual_recipe(group.recipe.get("source", {})))


def _source_score(group: Replicates, score: Score) -> float:
    """The mean over the seeds' sources, as plotted."""
    sources = [flattened(record.result.get("trained", {})) for record in group.records]
    spread = spread_of(sources, score.key)
    return score.scale * spread.mean if spread else math.nan


def _line_of(group: Replicates) -> str:
    return f"{re.sub(GOAL_IN_A_NAME, '', group.method)}, {counted(group.n_epochs, 'epoch')}"


def _points(groups: list[Replicates], costs: Costs) -> list[tuple[Replicates, float, float]]:
    """Each group with its mean cost and the dense model's, over the seeds that have them."""
    points = []
    for group in groups:
        if known := list(filter(None, map(costs, group.records))):
            own, dense = map(statistics.fmean, zip(*known, strict=True))
            points.append((group, own, dense))
    return points


def _n_exported(groups: list[Replicates], format_name: str) -> int:
    return sum(bool(noted_export(r.run, format_name)) for group in groups for r in group.records)


def _flops(record: FinishedRun) -> tuple[float, float]:
    own, dense = (record.result[key]["baseline_inference_flops"] for key in ("final", "trained"))
    return own / 1e6, dense / 1e6


def _bytes(record: FinishedRun, format_name: str) -> tuple[float, float] | None:
    if (noted := noted_export(record.run, format_name)) is None:
        return None
    return noted["bytes"] / 1000, noted["source"]["bytes"] / 1000


def _latency(record: FinishedRun, format_name: str) -> tuple[float, float] | None:
    if not (timings := (noted_export(record.run, format_name) or {}).get("latency")):
        return None
    return timings[-1]["export_ms"], timings[-1]["source_ms"]


FIGURES = {
    "accuracy_by_flops": (
        accuracy_by_flops,
        "{score} after channel pruning, against the multiply-adds and against any size and latency "
        "that `export` has measured. A square is a source.",
    ),
}
