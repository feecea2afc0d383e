"""The rows that `equal_time.py` has measured so far, as a table and a figure."""

import csv
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.recovery.candidates import ABLATION, COMPARISON
from runners.report.drawing import COLOURS, MARKERS, RC
from utilities.files import write_text
from utilities.terminal.tables import Table

MOST_COLUMNS = 3
HEADER = (
    *("Model", "Split", "Sparsity", "ALLR epochs", "Candidate", "Seeds", "Accuracy", "Seconds"),
    "Multiply-adds, 10¹²",
)


class Row(NamedTuple):
    arch: str
    split: str
    sparsity: float
    budget: float  # in epochs of ALLR
    candidate: str
    seed: int
    accuracy: float
    seconds: float
    multiply_adds: float
    run: str

    @property
    def case(self) -> tuple[object, ...]:
        return self[:6]


class Mean(NamedTuple):
    """The means are over the seeds of a case, and the accuracy is in percent."""

    first: Row
    n_seeds: int
    accuracy: float
    deviation: float
    seconds: float


def read_rows(directory: Path) -> list[Row]:
    if not (path := directory / "results.csv").exists():
        return []
    with path.open(newline="") as file:
        lines = list(csv.DictReader(file))
    kinds = Row.__annotations__.items()
    return [Row(*(kind(line[key]) for key, kind in kinds)) for line in lines]


def write_report(directory: Path, rows: Sequence[Row]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    means = _means(rows)
    write_text(directory / "results.csv", Table(Row._fields, sorted(rows)).csv())
    table = Table(HEADER, map(_cells, means), n_text_columns=len(HEADER))
    write_text(directory / "results.md", table.markdown() + "\n")
    if shown := [mean for mean in means if mean.first.candidate in COMPARISON | ABLATION]:
        with matplotlib.rc_context(RC):
            _figure(shown).savefig(directory / "accuracy_by_seconds.png")


def _means(rows: Sequence[Row]) -> list[Mean]:
    means = []
    for _, group in itertools.groupby(sorted(rows), lambda row: row[:5]):
        seeds = list(group)
        scores = [100 * row.accuracy for row in seeds]
        deviation = stdev(scores) if len(scores) > 1 else 0.0
        seconds = fmean(row.seconds for row in seeds)
        means.append(Mean(seeds[0], len(seeds), fmean(scores), deviation, seconds))
    return means


def _cells(mean: Mean) -> list[str]:
    row, spread = mean.first, f" ± {mean.deviation:.2f}" * (mean.n_seeds > 1)
    return [
        *(row.arch, row.split, f"{row.sparsity:.0%}", f"{row.budget:g}", row.candidate),
        *(str(mean.n_seeds), f"{mean.accuracy:.2f}{spread}", f"{mean.seconds:.0f}"),
        f"{row.multiply_adds / 1e12:.2f}",
    ]


def _figure(means: Sequence[Mean]) -> Figure:
    """Draw a panel for each model and sparsity, and one beside it if its ablation has run."""
    cases = defaultdict(list)
    for mean in means:
        cases[mean.first.arch, mean.first.split, mean.first.sparsity].append(mean)
    panels = []
    for (arch, split, sparsity), own in cases.items():
        title = f"{arch} at {sparsity:.0%}"
        panels.append((title, split, [m for m in own if m.first.candidate in COMPARISON]))
        budgets = {m.first.budget for m in own if m.first.candidate not in COMPARISON}
        ablated = [m for m in own if m.first.candidate in ABLATION and m.first.budget in budgets]
        panels.append((f"{title}: ablation", split, ablated))
    panels = [panel for panel in panels if panel[-1]]
    n_columns = min(MOST_COLUMNS, len(panels))
    n_rows = math.ceil(len(panels) / n_columns)
    figure = Figure(figsize=(4.5 * n_columns, 3.2 * n_rows), layout="constrained")
    for number, (title, split, own) in enumerate(panels, 1):
        axes = figure.add_subplot(n_rows, n_columns, number)
        _draw(axes, own)
        axes.set(title=title, xlabel="Seconds", ylabel=f"Accuracy in percent ({split})")
    return figure


def _draw(axes: Axes, means: Sequence[Mean]) -> None:
    for name, colour, marker in zip(COMPARISON | ABLATION, COLOURS, MARKERS, strict=False):
        own = [(m.seconds, m.accuracy, m.deviation) for m in means if m.first.candidate == name]
        if own:
            seconds, accuracies, deviations = zip(*own, strict=True)
            axes.errorbar(seconds, accuracies, deviations, color=colour, marker=marker, label=name)
    axes.set_xlim(0, 1.1 * max(mean.seconds for mean in means))
    axes.legend()
