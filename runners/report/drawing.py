"""How figures look, and the parts that they are drawn from.

Each method has its own colour, marker and line, so that colour alone never tells two apart.
"""

import io
import logging
import math
import re
import textwrap
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator

from runners.report.replicates import MIXED_MARK, Replicates, Spread, method_order
from runners.report.summary import Score, proper_method
from utilities.names import listing

logger = logging.getLogger("prunelab")

RC: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "figure.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "legend.handlelength": 2.8,
    "lines.linewidth": 1.3,
    "errorbar.capsize": 2,
    "savefig.dpi": 160,
    "pdf.fonttype": 42,  # venues refuse Type 3 fonts
    "text.parse_math": False,  # a `$` in a name stays a `$`
}

# Okabe and Ito's palette for colour-blind readers, without its yellow, and three of Paul Tol's.
COLOURS = (
    *("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9"),
    *("#D55E00", "#332288", "#999933", "#882255"),
)
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "<", "*", ">", "h")
LINES = ("-", "--", "-.", ":")
GREY = "#444444"
DENSE_LOOK: dict[str, Any] = {"color": GREY, "marker": "", "linestyle": (0, (1, 1.5))}
PANELS_PER_ROW = 3
LEGEND_WIDTH = 36  # characters
TITLE_CHARACTERS_PER_INCH = 12
# Where there is no room for all, the earlier ones stay.
SPARSITY_TICKS = (0.9, 0.99, 0.999, 0.9999, 0, 0.5, 0.95, 0.98, 0.8, 0.7, 0.995, 0.998)
LEAST_TICK_GAP = 0.125  # as a share of the axis
MISSING_GLYPH = r"Glyph (\d+) .* missing from|Matplotlib currently does not support"


def panels(titles: Collection[str], x_label: str, y_label: str, share_y: bool = True) -> list[Axes]:
    n_columns = 2 if len(titles) == 4 else min(len(titles), PANELS_PER_ROW)
    n_rows = math.ceil(len(titles) / n_columns)
    size = (max(4.2, 0.4 + 2.8 * n_columns), 0.4 + 2.7 * n_rows)
    figure = Figure(figsize=size, layout="constrained")
    grid = list(figure.subplots(n_rows, n_columns, sharey=share_y, squeeze=False).flat)
    for number, (axes, title) in enumerate(zip(grid, titles, strict=False)):
        axes.set(title=title, xlabel=x_label, ylabel="" if number % n_columns else y_label)
    for unused in grid[len(titles) :]:
        unused.remove()
    return grid[: len(titles)]


class Chart:
    """A figure's panels, with a legend of the methods that are drawn in them.

    Charts of the same `groups` give a method the same look. `names` take the place of the groups'
    methods where a line joins several.
    """

    def __init__(
        self, grid: list[Axes], groups: Sequence[Replicates], names: Sequence[str] = ()
    ) -> None:
        self.grid = grid
        names = names or [group.method for group in sorted(groups, key=method_order)]
        self.methods = list(dict.fromkeys(["Dense", *names]))
        self.legend: dict[str, Artist] = {}  # what is drawn without a method's look
        self._mixed = {group.method for group in groups if group.is_mixed}
        self._drawn: set[str] = set()

    def look(self, method: str) -> dict[str, Any]:
        """Return the keywords that draw a method, which thereby enters the legend."""
        self._drawn.add(method)
        # Later methods are drawn on top and smaller, so that one cannot hide an equal one.
        size = {"markersize": 7 - 3.5 * (self.methods.index(method) / len(self.methods)) ** 0.5}
        if method == "Dense":
            return DENSE_LOOK | size
        return nth_look(self.methods.index(method) - 1) | size

    def label(self, method: str) -> str:
        mark = f" {MIXED_MARK}" if method in self._mixed else ""
        return textwrap.fill(proper_method(method), LEGEND_WIDTH) + mark

    def band(
        self, axes: Axes, method: str, by_seed: Sequence[Sequence[float]], scale: float
    ) -> None:
        """Draw the mean over the seeds, within one standard deviation."""
        values, look = scale * np.array(by_seed, dtype=float), self.look(method)
        measured = np.flatnonzero(np.isfinite(values).all(0))  # `test_interval` skips epochs
        values = values[:, measured]
        x, mean = 1 + measured, values.mean(0)
        axes.plot(x, mean, markevery=max(1, len(x) // 20), **look)
        if len(values) > 1:
            std = values.std(0, ddof=1)
            axes.fill_between(x, mean - std, mean + std, color=look["color"], alpha=0.15, lw=0)
        whole_ticks(axes.xaxis)

    def finished(self, on_an_axis: Collection[str] = ()) -> Figure:
        """Add the legend, which leaves out the methods that an axis names."""
        for method in self.methods:
            if method in self._drawn and method not in on_an_axis:
                (self.legend[self.label(method)],) = self.grid[0].plot([], [], **self.look(method))
        figure = self.grid[0].figure
        assert isinstance(figure, Figure)
        if self.legend:
            legend = figure.legend(self.legend.values(), self.legend, loc="outside right center")
            width, height = inches_of(legend)
            # The legend is centred, so it needs the title's room at both ends.
            make_room(self.grid[0], more_width=width, least_height=height + 1)
        return figure


def inches_of(artist: Artist) -> tuple[float, float]:
    assert artist.figure is not None
    box, dpi = artist.get_window_extent(), artist.figure.dpi
    return box.width / dpi, box.height / dpi


def make_room(axes: Axes, more_width: float = 0, least_height: float = 0) -> None:
    """Enlarge the figure by inches, so that its labels do not squeeze the panels."""
    figure = axes.figure
    assert isinstance(figure, Figure)
    width, height = figure.get_size_inches()
    figure.set_size_inches(width + more_width, max(height, least_height))


def add_title(figure: Figure, title: str) -> None:
    figure.suptitle(textwrap.fill(title, int(TITLE_CHARACTERS_PER_INCH * figure.get_figwidth())))


def nth_look(number: int) -> dict[str, Any]:
    kinds = {"color": COLOURS, "marker": MARKERS, "linestyle": LINES}
    return {key: values[number % len(values)] for key, values in kinds.items()}


def height(group: Replicates, score: Score, snapshot: str = "final") -> tuple[float, float]:
    return plotted(group.spread(f"{snapshot}.{score.key}"), score)


def plotted(spread: Spread | None, score: Score) -> tuple[float, float]:
    """Return a score's mean and standard deviation as plotted. NaN is unknown, and not drawn."""
    mean, std = spread or (math.nan, None)
    return score.scale * mean, score.scale * (std or math.nan)


def mark_if_mixed(axes: Axes, group: Replicates, x: float, y: float) -> None:
    """Mark a group's point if several versions of the code made its runs."""
    if group.is_mixed:
        axes.annotate(MIXED_MARK, (x, y), (4, 3), textcoords="offset points")


def sparsity_position(sparsity: float) -> float:
    """Place a sparsity on an axis on which 90%, 99% and 99.9% are equally far apart."""
    return -math.log10(max(1 - sparsity, 1e-5))


def label_sparsity_axis(axes: Axes) -> None:
    low, high = axes.get_xlim()
    middle = (low + high) / 2
    low, high = axes.set_xlim(min(low, middle - 0.35), max(high, middle + 0.35))
    ticks: list[float] = []
    for tick in map(sparsity_position, SPARSITY_TICKS):
        has_room = all(abs(tick - other) >= LEAST_TICK_GAP * (high - low) for other in ticks)
        if low <= tick <= high and has_room:
            ticks.append(tick)
    axes.xaxis.set_major_locator(FixedLocator(sorted(ticks)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{100 * (1 - 10**-x):.4g}"))


def whole_ticks(*axes: Axis) -> None:
    for axis in axes:
        axis.set_major_locator(MaxNLocator("auto", steps=(1, 2, 5), integer=True, min_n_ticks=1))


def file_of(figure: Figure, format: str = "png") -> bytes:
    """Render a PNG or a PDF without a date or a version, so that equal figures give equal bytes."""
    unset = ("Software",) if format == "png" else ("CreationDate", "Creator")
    figure.savefig(content := io.BytesIO(), format=format, metadata=dict.fromkeys(unset))
    return content.getvalue()


@contextmanager
def one_notice_of_missing_glyphs() -> Iterator[None]:
    """Gather matplotlib's warnings, one for each missing character in each file, into one."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", MISSING_GLYPH)
        yield
    characters = set()
    for warning in caught:
        if not (match := re.match(MISSING_GLYPH, str(warning.message))):
            warnings.warn_explicit(
                warning.message, warning.category, warning.filename, warning.lineno
            )
        elif match[1]:
            characters.add(chr(int(match[1])))
    if characters:
        logger.warning(
            "The figures' font lacks %s, so they show boxes there; the tables have the names "
            "whole. `font.family` in a matplotlibrc file chooses another font.",
            listing(sorted(characters)),
        )
