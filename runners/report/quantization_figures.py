"""The figures of a section's quantized runs."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from runners.report.replicates import Replicates, gathered
from runners.report.scores import headline
from runners.report.sections import Section
from runners.report.style import Styles, finished, height, mark_if_mixed, panels

LAYER_PANELS = {
    "Weight bits": "weight_bits",
    "Input bits": "activation_bits",
    "Output's signal to noise (dB)": "snr",
}


def accuracy_by_bytes(section: Section) -> Figure | None:
    groups, score = _quantized(section), headline(section.scores)
    if not (groups and score):
        return None
    (axes,), styles = panels([""], "Stored kilobytes", score.axis_label), Styles(groups)
    for group in groups:
        size, (mean, error) = group.mean("quantization.stored_bytes"), height(group, score)
        axes.errorbar(size / 1e3, mean, error, **styles.of(group.method))
        mark_if_mixed(axes, group, size / 1e3, mean)
    for group, *_ in gathered(groups, lambda group: str(group.recipe["source"])).values():
        point = group.mean("quantization.float_bytes") / 1e3, height(group, score, "trained")[0]
        axes.plot(*point, marker="o", markerfacecolor="none", color="#444444")
        axes.annotate("float", point, (-5, -3), textcoords="offset points", ha="right", va="top")
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: f"{size:,.6g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    return finished([axes], section.title, styles, set(styles.methods))


def layer_bits(section: Section) -> Figure | None:
    if not (groups := _quantized(section)):
        return None
    grid = panels(list(LAYER_PANELS), "Layer, in execution order", "", share_y=False)
    styles = Styles(groups)
    for axes, key in zip(grid, LAYER_PANELS.values(), strict=True):
        for group in groups:
            by_seed = [record.result["quantization"]["layers"] for record in group.records]
            values = np.array(
                [[layer[key] for layer in ls.values()] for ls in by_seed], dtype=float
            )
            axes.plot(1 + np.arange(values.shape[1]), values.mean(0), **styles.of(group.method))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if key.endswith("bits"):
            axes.set(ylim=(1.5, 8.5), yticks=range(2, 9))
    return finished(grid, section.title, styles, set(styles.methods))


def _quantized(section: Section) -> list[Replicates]:
    return [group for group in section.groups if group.is_quantized]


FIGURES = {
    "accuracy_by_bytes": (
        accuracy_by_bytes,
        "{score} against the bytes of weights, masks, scales and biases, beside the float models.",
    ),
    "layer_bits": (
        layer_bits,
        "Each layer's widths, and the error of its output against the float model's, as means "
        "over seeds. A layer that stays in float lies above the panel of widths.",
    ),
}
