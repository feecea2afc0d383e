"""A report's figures. Each function draws one for a section, or returns None if no run suits it.

Where a method ran in several settings, its line follows the best by the validation score.
"""

import math
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from models.export.registry import FORMATS
from runners.identity import respelt_identity
from runners.report.drawing import (
    DENSE_LOOK,
    GREY,
    RC,
    Chart,
    add_title,
    file_of,
    height,
    inches_of,
    label_sparsity_axis,
    make_room,
    mark_if_mixed,
    nth_look,
    panels,
    plotted,
    sparsity_position,
    whole_ticks,
)
from runners.report.replicates import (
    MIXED_MARK,
    MIXED_NOTE,
    FinishedRun,
    Replicates,
    Section,
    best_by_validation,
    gathered,
    longest_dense,
    spread_of,
)
from runners.report.summary import TEST_ACCURACY, Score, selection_score
from strategies.pruning.options import CONTROL_SUFFIX
from utilities.files import hash_value
from utilities.names import counted, printable
from utilities.snapshots import flattened, lookup

Draw = Callable[[Section], Figure | None]

FIGURES: dict[str, tuple[Draw, str]] = {}  # by name, with a caption that `render_figures` fills
MOST_RATE_POINTS = 4_000
MOST_NAMED_LAYERS, LONGEST_LAYER_NAME = 8, 20
N_RATE_MARKERS = 4
NEARLY_DENSE = 0.01  # a dense model may have a few zeros by chance
HOLLOW: dict[str, Any] = {"linestyle": "", "markerfacecolor": "none", "alpha": 0.6}


class Rendered(NamedTuple):
    name: str
    caption: str
    png: bytes
    pdf: bytes


def render_figures(section: Section) -> Iterator[Rendered]:
    """Draw the section's figures. With own data, a loss or a metric may replace accuracy."""
    kind, chooser = section.score.kind, selection_score(section.scores)
    words = {
        "score": kind.capitalize(),
        "curve": _curve_score(section).name.capitalize(),
        "losers": f"; hollow markers are settings that lost on {chooser.name}" if chooser else "",
    }
    for name, (draw, caption) in FIGURES.items():
        with matplotlib.rc_context(RC):
            if (figure := draw(section)) is None:
                continue
            add_title(figure, section.title_in_words)
            texts = (text.get_text() for text in figure.findobj(Text))
            if section.has_mixed_code and any(text.endswith(MIXED_MARK) for text in texts):
                figure.supxlabel(MIXED_NOTE, fontsize="small")
            files = file_of(figure), file_of(figure, "pdf")
        yield Rendered(name.replace("accuracy", kind), caption.format(**words), *files)


def figure_names() -> set[str]:
    """Return every name that a report's figure can have."""
    kinds = ("accuracy", "loss", "metric")
    return {name.replace("accuracy", kind) for name in FIGURES for kind in kinds}


def _figure(caption: str) -> Callable[[Draw], Draw]:
    """Add a function to `FIGURES`. Its name becomes that of the files."""

    def add(draw: Draw) -> Draw:
        FIGURES[draw.__name__] = draw, caption
        return draw

    return add


@_figure(
    "{score} against achieved sparsity. A panel has the methods that trained equally long, "
    "their sources included. Bars are one standard deviation over seeds{losers}."
)
def accuracy_by_sparsity(section: Section) -> Figure | None:
    pruned = [group for group in section.groups if group.is_sparsified]
    if not (pruned and section.scores):
        return None
    by_budget = [groups for _, groups in sorted(gathered(pruned, lambda g: g.cost).items())]
    titles, y_label = list(map(_budget_title, by_budget)), section.score.axis_label
    # A goal that was met stands for the sparsity, since a method with a knob only comes near it.
    nominal = {round(g.sparsity if g.goal is None or g.misses_goal else g.goal, 4) for g in pruned}
    if len(nominal) == len(by_budget) == 1:
        return _row_for_each_method(
            section, pruned, f"{100 * nominal.pop():.4g}% sparsity, {titles[0]}"
        )
    chart = Chart(panels(titles, "Achieved sparsity (%)", y_label), _trained(section))
    for axes, groups in zip(chart.grid, by_budget, strict=True):
        _score_lines(chart, axes, section, groups, lambda group: sparsity_position(group.sparsity))
        label_sparsity_axis(axes)
    return chart.finished()


def _row_for_each_method(section: Section, groups: list[Replicates], title: str) -> Figure:
    best, score = best_by_validation(_trained(section)), section.score
    chart = Chart(panels([title], score.axis_label, ""), _trained(section))
    (axes,), present = chart.grid, {group.method for group in groups}
    methods = [method for method in chart.methods if method in present]
    for level in _dense_levels(section, groups, score):
        axes.axvline(level, **chart.look("Dense"))
    for group in groups:
        (mean, error), row = height(group, score), methods.index(group.method)
        if group in best:
            axes.errorbar(mean, row, xerr=error, elinewidth=0.8, **chart.look(group.method))
        else:
            axes.plot(mean, row, **chart.look(group.method) | HOLLOW)
        mark_if_mixed(axes, group, mean, row)
    axes.set_yticks(range(len(methods)), list(map(chart.label, methods)))
    axes.set_ylim(len(methods) - 0.5, -0.5)
    widest, tallest = np.max([inches_of(label) for label in axes.get_yticklabels()], axis=0)
    make_room(axes, more_width=widest, least_height=1.2 + len(methods) * (tallest + 0.08))
    return chart.finished(on_an_axis=methods)


@_figure(
    "{score} after each round of pruning, rewinding and training. A reinitialised control has "
    "the same masks and new random weights. Bars are one standard deviation over seeds."
)
def accuracy_by_round(section: Section) -> Figure | None:
    rewound = [group for group in section.groups if "rewind_epoch" in group.settings]
    # A run ties with its twin that has no control, and the first of a tie is kept.
    rewound.sort(key=lambda group: "reinit_control" not in group.settings)
    groups = [
        group
        for group in best_by_validation(rewound)
        if len(group.first_result["phases"]) > 1 or "reinit_control" in group.settings
    ]
    if not (groups and section.scores):
        return None
    lines = [
        (group, key, group.method + suffix)
        for group in groups
        for key, suffix in (("finetune", ""), ("control", ", reinitialised"))
        if key in group.first_result["phases"][0]
    ]
    score, names = section.score, [name for *_, name in lines]
    chart = Chart(panels([""], "Sparsity (%)", score.axis_label), groups, names)
    (axes,) = chart.grid
    _dense_lines(chart, axes, section, groups, score)
    for group, key, name in lines:
        points = []
        for by_seed in zip(*(record.result["phases"] for record in group.records), strict=True):
            snapshots = [flattened(phase.get(key, phase["pruned"])) for phase in by_seed]
            sparsity = statistics.fmean(snapshot["modular_sparsity"] for snapshot in snapshots)
            spread = spread_of(snapshots, score.key)
            points.append((sparsity_position(sparsity), *plotted(spread, score)))
        axes.errorbar(*np.array(points).T, elinewidth=0.8, **chart.look(name))
    label_sparsity_axis(axes)
    return chart.finished()


@_figure("{score} against the retraining budget.")
def accuracy_by_budget(section: Section) -> Figure | None:
    trained = _trained(section)
    retrained = [g for g in trained if g.is_retraining and g.goal is not None and not g.is_narrowed]
    if len({group.n_epochs for group in retrained}) < 2 or not section.scores:
        return None
    by_goal, y_label = _by_goal(retrained), section.score.axis_label
    chart = Chart(panels(by_goal, "Retraining epochs", y_label, share_y=False), trained)
    for axes, groups in zip(chart.grid, by_goal.values(), strict=True):
        _score_lines(chart, axes, section, groups, lambda group: group.n_epochs)
        whole_ticks(axes.xaxis)
    return chart.finished()


@_figure("The rates that each method used, at its longest budget and highest sparsity.")
def rate_schedules(section: Section) -> Figure | None:
    trained = _trained(section)
    by_method = gathered((g for g in best_by_validation(trained) if g.n_epochs), lambda g: g.method)
    chosen = [max(gs, key=lambda g: (g.n_epochs, g.sparsity)) for gs in by_method.values()]
    if not (by_kind := sorted(gathered(chosen, lambda group: group.is_retraining).items())):
        return None
    titles = ["Retraining" if retrains else "Training from scratch" for retrains, _ in by_kind]
    chart = Chart(panels(titles, "Epoch", "Learning rate"), trained)
    for axes, (_, groups) in zip(chart.grid, by_kind, strict=True):
        for number, group in enumerate(groups):
            stages = group.records[0].run.stage_rates().items()
            rates = np.concatenate([own for name, own in stages if not _is_control(name)])
            epochs = np.arange(len(rates)) * group.n_epochs / len(rates)
            kept = slice(None, None, max(1, len(rates) // MOST_RATE_POINTS))
            # Markers are staggered, so that schedules which coincide all show.
            gap = max(1, len(rates[kept]) // N_RATE_MARKERS)
            staggered = (gap * number // len(groups), gap)
            axes.plot(epochs[kept], rates[kept], markevery=staggered, **chart.look(group.method))
    return chart.finished()


@_figure("Where the zeros are, at the longest budget.")
def layer_sparsity(section: Section) -> Figure | None:
    trained = _trained(section)
    sparse = [group for group in best_by_validation(trained) if group.is_sparsified]
    if not (by_goal := _by_goal(_longest(sparse))):
        return None
    grid = panels(by_goal, "Layer, in the model's order", "Sparsity (%)", share_y=False)
    chart = Chart(grid, trained)
    for axes, groups in zip(grid, by_goal.values(), strict=True):
        for group in groups:
            by_seed = [list(r.values["final.layer_sparsity"].values()) for r in group.records]
            chart.band(axes, group.method, by_seed, 100)
        names = list(map(printable, groups[0].records[0].values["final.layer_sparsity"]))
        if len(names) <= MOST_NAMED_LAYERS and max(map(len, names)) <= LONGEST_LAYER_NAME:
            slanted: Any = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
            fit = len(names) * max(map(len, names)) <= LONGEST_LAYER_NAME
            axes.set_xticks(range(1, len(names) + 1), names, **{} if fit else slanted)
        low, high = axes.get_ylim()
        if high - low < 1:  # under a uniform allocation, the axis would show only the rounding
            axes.set_ylim(0, 100)
    return chart.finished()


@_figure("{curve} after each epoch.")
def training_curves(section: Section) -> Figure | None:
    trained, score = _trained(section), _curve_score(section)
    best = [group for group in best_by_validation(trained) if group.n_epochs > 1]
    shown = [group for group in _longest(best) if group.method != "Dense"]
    by_panel: dict[str, list[Replicates]] = {}
    for kind, retrains in (("Training", False), ("Retraining", True)):
        groups = [group for group in shown if group.is_retraining == retrains]
        dense = [] if retrains else list(filter(None, [longest_dense(best)]))
        for goal, members in _by_goal(groups).items():
            by_panel[f"{kind}, {goal}" if members[0].goal_or_sparsity else kind] = dense + members
        by_panel |= {kind: dense} if dense and not groups else {}
    if not by_panel:
        return None
    chart = Chart(panels(by_panel, "Epoch", score.axis_label, share_y=False), trained)
    for axes, groups in zip(chart.grid, by_panel.values(), strict=True):
        if groups[0].is_retraining:
            _dense_lines(chart, axes, section, groups, score)
        for group in groups:
            by_seed = [
                [
                    lookup(line, score.key)
                    for line in record.run.snapshots()
                    if line["epoch"] and not _is_control(line["stage"])
                ]
                for record in group.records
            ]
            chart.band(axes, group.method, by_seed, score.scale)
    return chart.finished()


def _trained(section: Section) -> list[Replicates]:
    return [group for group in section.groups if not (group.is_quantized or group.is_probe)]


def _is_control(stage_name: str) -> bool:
    return stage_name.endswith(CONTROL_SUFFIX)


def _source_level(group: Replicates, score: Score) -> float:
    """Return the source's score as the runs recorded it, since the store may lack the source."""
    sources = [flattened(record.result.get("trained", {})) for record in group.records]
    return plotted(spread_of(sources, score.key), score)[0]


def _dense_levels(section: Section, groups: Sequence[Replicates], score: Score) -> list[float]:
    """Return the scores of the dense models that these groups compare with: their own sources if
    they all have dense ones, and else the longest dense training.
    """
    from_dense = [
        group
        for group in groups
        if group.is_retraining
        and group.first_result.get("trained", {}).get("modular_sparsity", 1) < NEARLY_DENSE
    ]
    dense = longest_dense(best_by_validation(_trained(section)))
    if dense and len(from_dense) < len(groups):
        return [height(dense, score)[0]]
    return [_source_level(group, score) for group in _one_for_each_source(from_dense)]


def _dense_lines(
    chart: Chart, axes: Axes, section: Section, groups: Sequence[Replicates], score: Score
) -> None:
    for level in filter(math.isfinite, _dense_levels(section, groups, score)):
        axes.axhline(level, **chart.look("Dense"))


def _curve_score(section: Section) -> Score:
    """Pick a score that every epoch has."""
    return selection_score(section.scores) or Score("loss", "train")


def _score_lines(
    chart: Chart,
    axes: Axes,
    section: Section,
    groups: list[Replicates],
    x_of: Callable[[Replicates], float],
) -> None:
    """Draw a line through each method's best settings, and its others as hollow markers."""
    best, score = best_by_validation(_trained(section)), section.score
    _dense_lines(chart, axes, section, groups, score)
    for method, members in gathered(sorted(groups, key=x_of), lambda g: g.method).items():
        points = np.array([(x_of(group), *height(group, score)) for group in members])
        is_best = np.array([group in best for group in members])
        axes.errorbar(*points[is_best].T, elinewidth=0.8, **chart.look(method))
        axes.plot(*points[~is_best, :2].T, **chart.look(method) | HOLLOW)
        for group, (x, y, _) in zip(members, points, strict=True):
            mark_if_mixed(axes, group, x, y)


def _by_goal(groups: Sequence[Replicates]) -> dict[str, list[Replicates]]:
    by_goal = sorted(gathered(groups, lambda g: g.goal_or_sparsity).items())
    return {f"{100 * goal:.4g}% sparsity": members for goal, members in by_goal}


def _longest(groups: Sequence[Replicates]) -> list[Replicates]:
    """Keep each method's longest budget at each goal."""
    rivals = gathered(groups, lambda g: (g.method, g.goal_or_sparsity))
    return [max(members, key=lambda group: group.n_epochs) for members in rivals.values()]


def _budget_title(groups: Sequence[Replicates]) -> str:
    if all(group.is_retraining and group.n_epochs == groups[0].n_epochs for group in groups):
        return f"{counted(groups[0].n_epochs, 'epoch')} of retraining"
    return f"{counted(groups[0].cost.n_epochs, 'epoch')} in total"


@_figure(
    "{score} after channel pruning, against the multiply-adds and against any size and latency "
    "that `export` has measured. A square is a source."
)
def accuracy_by_flops(section: Section) -> Figure | None:
    groups = [group for group in best_by_validation(section.groups) if group.is_narrowed]
    if not (groups and section.scores):
        return None
    score, lines, costs = section.score, gathered(groups, _channel_line), _mean_costs(groups)
    chart = Chart(panels([""] * len(costs), "", score.axis_label), groups, list(lines))
    for axes, (title, known) in zip(chart.grid, costs.items(), strict=True):
        for line, members in lines.items():
            if points := sorted((known[g][0], *height(g, score)) for g in members if g in known):
                axes.errorbar(*np.array(points).T, elinewidth=0.8, **chart.look(line))
        for group in _one_for_each_source(known):
            level = _source_level(group, score)
            axes.axhline(level, **chart.look("Dense"))
            axes.plot(known[group][1], level, "s", color=GREY)
        axes.set(xlabel=title, xlim=(0, None))
    return chart.finished()


def _channel_line(group: Replicates) -> str:
    """Name a method without its goal, which the axis shows."""
    method = re.sub(r", (\d+% FLOPs|[\d.]+x speed)", "", group.method)
    return f"{method}, {counted(group.n_epochs, 'epoch')}"


def _one_for_each_source(groups: Iterable[Replicates]) -> list[Replicates]:
    """Keep, of the groups that share a source, the one with the most seeds."""
    shared = gathered(groups, lambda g: hash_value(respelt_identity(g.identity.get("source", {}))))
    return [max(members, key=lambda group: len(group.records)) for members in shared.values()]


def _mean_costs(groups: list[Replicates]) -> dict[str, dict[Replicates, list[float]]]:
    """Return, by axis label, each group's cost and its source's, over the seeds that have them."""
    runs = [record.run for group in groups for record in group.records]
    format_name = max(
        ["onnx", *FORMATS], key=lambda name: sum(bool(run.noted_export(name)) for run in runs)
    )
    costs: dict[str, dict[Replicates, list[float]]] = {}
    for group in groups:
        found = (cost for record in group.records for cost in _costs(record, format_name))
        for label, by_seed in gathered(found, lambda cost: cost[0]).items():
            _, *sides = zip(*by_seed, strict=True)
            costs.setdefault(label, {})[group] = list(map(statistics.fmean, sides))
    return costs


def _costs(record: FinishedRun, format_name: str) -> Iterator[tuple[str, float, float]]:
    own, dense = (record.result[key]["baseline_inference_flops"] for key in ("final", "trained"))
    yield "Multiply-adds (millions)", own / 1e6, dense / 1e6
    if noted := record.run.noted_export(format_name):
        yield f"Size as {format_name} (kB)", noted["bytes"] / 1e3, noted["source"]["bytes"] / 1e3
        if timings := noted.get("latency"):
            last = timings[-1]
            yield "Latency at the largest timed batch (ms)", last["export_ms"], last["source_ms"]


@_figure("{score} against the bytes of weights, masks, scales and biases, beside the float models.")
def accuracy_by_bytes(section: Section) -> Figure | None:
    groups, score = [group for group in section.groups if group.is_quantized], section.score
    if not (groups and section.scores):
        return None
    chart = Chart(panels([""], "Stored kilobytes", score.axis_label), groups)
    (axes,) = chart.grid
    for group in groups:
        size, (mean, error) = group.mean("quantization.stored_bytes") / 1e3, height(group, score)
        axes.errorbar(size, mean, error, **chart.look(group.method))
        mark_if_mixed(axes, group, size, mean)
    for group in _one_for_each_source(groups):
        size, level = group.mean("quantization.float_bytes") / 1e3, _source_level(group, score)
        axes.axhline(level, **DENSE_LOOK)
        look: dict[str, Any] = DENSE_LOOK | {"marker": "o", "markerfacecolor": "none"}
        (chart.legend["In float"],) = axes.plot(size, level, **look)
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: f"{size:,.6g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    return chart.finished()


@_figure(
    "Each layer's widths, and the error of its output against the float model's, as means "
    "over seeds. A layer that stays in float lies above the panel of widths."
)
def layer_bits(section: Section) -> Figure | None:
    if not (groups := [group for group in section.groups if group.is_quantized]):
        return None
    titles = ("Weight bits", "Input bits", "Output's signal to noise (dB)")
    chart = Chart(panels(titles, "Layer, in execution order", "", share_y=False), groups)
    for axes, key in zip(chart.grid, ("weight_bits", "activation_bits", "snr"), strict=True):
        for group in groups:
            by_seed = (r.result["quantization"]["layers"].values() for r in group.records)
            values = np.array([[layer.get(key) for layer in own] for own in by_seed], dtype=float)
            axes.plot(1 + np.arange(values.shape[1]), values.mean(0), **chart.look(group.method))
        whole_ticks(axes.xaxis)
        if key.endswith("bits"):
            axes.set(ylim=(1.5, 8.5), yticks=range(2, 9))
    return chart.finished()


@_figure("Each block's widths. The dotted line is the source's.")
def block_widths(section: Section) -> Figure | None:
    if not (groups := _searched(section, "widths")):
        return None
    titles = ("Heads", "Channels of a head", "MLP width", "Embedding width")
    chart = Chart(panels(titles, "Block", "", share_y=False), groups)
    for axes, key in zip(chart.grid, ("heads", "head_channels", "mlp", "embedding"), strict=True):
        for group in groups:
            own, dense = chart.look(group.method) | {"alpha": 0.75}, chart.look("Dense")
            for search in (record.result["search"] for record in group.records):
                for name, look in (("source_widths", dense), ("widths", own)):
                    widths = [(search[name] | block)[key] for block in search[name]["blocks"]]
                    axes.plot(1 + np.arange(len(widths)), widths, **look)
        axes.set_ylim(bottom=0)
        whole_ticks(axes.xaxis, axes.yaxis)
    return chart.finished()


@_figure("The cost over the search, up to where the widths were fixed. Thin lines are the budgets.")
def search_flops(section: Section) -> Figure | None:
    if not (groups := _searched(section, "trace")):
        return None
    titles = ("Expected", "Of the units that are alive")
    grid = panels(titles, "Progress of the search (%)", "Share of the dense FLOPs (%)")
    chart = Chart(grid, _searched(section, "widths"))
    for axes, key in zip(grid, ("expected_share", "alive_share"), strict=True):
        for group in groups:
            look = chart.look(group.method)
            axes.axhline(100 * group.settings["target_flops"], color=look["color"], linewidth=0.5)
            for trace in (record.result["search"]["trace"] for record in group.records):
                points = 100 * np.array([(point["progress"], point[key]) for point in trace])
                axes.plot(*points.T, markevery=[-1], **look)
        axes.set(xlim=(0, 100), ylim=(0, 105))
    return chart.finished()


def _searched(section: Section, key: str) -> list[Replicates]:
    return [group for group in section.groups if key in group.first_result.get("search", {})]


@_figure(
    "What a new linear head and kNN read from each backbone, beside the model's own head and "
    "an untrained backbone."
)
def probe_accuracy(section: Section) -> Figure | None:
    """Each protocol has a panel. Lines join the backbones only where each has its own sparsity."""
    probes = [group for group in section.groups if group.is_probe]
    if not (by_protocol := gathered(probes, lambda g: g.first_result["probe"]["protocol"])):
        return None
    titles = [f"Protocol: {protocol}" for protocol in by_protocol]
    chart = Chart(panels(titles, "Sparsity of the backbone (%)", "Test accuracy (%)"), ())
    snapshots = {"Probe": "final", "kNN": "probe.knn", "Own head": "trained"}
    for axes, groups in zip(chart.grid, by_protocol.values(), strict=True):
        for number, (name, snapshot) in enumerate(snapshots.items()):
            measured = (g for g in groups if g.spread(f"{snapshot}.{TEST_ACCURACY.key}"))
            for kind, members in gathered(measured, _backbone_kind).items():
                look, label = nth_look(number), ", ".join(filter(None, (name, kind)))
                members.sort(key=_backbone_position)
                x = list(map(_backbone_position, members))
                means, errors = np.array([height(g, TEST_ACCURACY, snapshot) for g in members]).T
                if kind == "untrained":
                    label += f" {MIXED_MARK}" if any(group.is_mixed for group in members) else ""
                    chart.legend[label] = axes.axhline(means.mean(), color=look["color"], ls=":")
                    continue
                look |= {"markerfacecolor": "none"} if kind else {}
                look |= {"linestyle": ""} if kind or len(set(x)) < len(x) else {}
                chart.legend[label] = axes.errorbar(x, means, errors, elinewidth=0.8, **look)[0]
                for group, *point in zip(members, x, means, strict=True):
                    mark_if_mixed(axes, group, *point)
        label_sparsity_axis(axes)
    return chart.finished()


def _backbone_kind(group: Replicates) -> str:
    if group.settings["untrained"]:
        return "untrained"
    return "quantized" if group.first_result["probe"]["is_quantized"] else ""


def _backbone_position(group: Replicates) -> float:
    return sparsity_position(group.mean("probe.backbone_sparsity"))
