"""The results as Markdown, CSV, LaTeX and HTML. Whatever a name holds, it stays text."""

import csv
import html
import io
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from runners.report.replicates import MIXED_MARK, MIXED_NOTE, Replicates, Spread, spread_of
from runners.report.scores import TEST_ACCURACY, Score, is_diluted
from runners.report.sections import Section
from utilities.metrics.snapshots import flattened
from utilities.names import printable
from utilities.store.code import SHOWN_LENGTH


class Measure(NamedTuple):
    title: str
    column: str  # in the CSV file, which has unscaled values
    key: str
    scale: float = 100.0
    digits: int | None = 2  # after the point; None: `significant` ones
    significant: int = 3


MEASURES = (
    Measure("Sparsity (%)", "sparsity", "final.modular_sparsity"),
    Measure("Val. (%)", "val_accuracy", "final.val.accuracy"),
    Measure("Test (%)", "test_accuracy", "final.test.accuracy"),
    Measure("Worst class (%)", "worst_class_accuracy", "final.test.worst_class_accuracy", digits=1),
    Measure("Speed-up", "theoretical_speedup", "final.theoretical_speedup", 1.0, digits=1),
    Measure("Training GFLOPs", "training_flops", "training.nonzero_flops", 1e-9, digits=None),
)
OF_ALL_PARAMETERS = Measure("Of all parameters (%)", "global_sparsity", "final.global_sparsity")
QUANTIZED_MEASURES = (Measure("Stored bytes", "stored_bytes", "quantization.stored_bytes", 1.0, 0),)
PROBE_MEASURES = (
    Measure("kNN (%)", "knn_accuracy", "probe.knn.test.accuracy"),
    Measure("Own head (%)", "own_head_accuracy", "trained.test.accuracy"),
)
ROW_LABELS = ("section", "method", "settings", "goal_sparsity", "epochs")
LAYER_COLUMNS = (
    "weight_bits",
    "activation_bits",
    "n_weights",
    "n_masked",
    "n_zero",
    "error",
    "snr",
)
LEGEND = (
    "Mean ± standard deviation over n seeds. Epochs and training FLOPs (multiply-adds, skipping "
    "zeros) are those of the run itself, without its source. The speed-up is theoretical."
)


class Bold(str):
    """A cell to print in bold."""


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    n_text_columns: int


def legend(*sections: Section) -> str:
    is_marked = any(section.has_mixed_code for section in sections)
    return f"{LEGEND} {MIXED_NOTE}" if is_marked else LEGEND


def tables_of(section: Section) -> list[tuple[str, Table]]:
    """Each with its title."""
    found = [(section.title, _results(section))]
    if any(group.is_quantized for group in section.groups):
        found.append((f"{section.title}: the stages of quantization", _stages(section)))
    return found


def _measures(section: Section) -> list[Measure]:
    sparsity, _, _, worst_class, *costs = MEASURES
    groups = section.groups
    has_gap = any(is_diluted(group.sparsity, group.mean(OF_ALL_PARAMETERS.key)) for group in groups)
    return [
        sparsity,
        *([OF_ALL_PARAMETERS] if has_gap else []),
        *(_measure_of(score, "final.") for score in section.scores),
        *([worst_class] if TEST_ACCURACY in section.scores else []),
        *costs,
        *(QUANTIZED_MEASURES if any(group.is_quantized for group in groups) else ()),
        *(PROBE_MEASURES if any(group.is_probe for group in groups) else ()),
    ]


def _measure_of(score: Score, prefix: str = "") -> Measure:
    column, key = score.key.replace(".", "_"), prefix + score.key
    if score.is_share:
        return Measure(score.heading.replace("accuracy", "(%)"), column, key)
    return Measure(score.heading, column, key, 1.0, digits=None, significant=4)


def _csv_measures(sections: Sequence[Section]) -> list[Measure]:
    """A script finds the columns of image runs in their places, whatever the store holds."""
    used = [measure for section in sections for measure in _measures(section)]
    optional = [measure for measure in (*QUANTIZED_MEASURES, *PROBE_MEASURES) if measure in used]
    return list(dict.fromkeys([*MEASURES, *optional, *used]))


def _results(section: Section) -> Table:
    texts = ["Method", "Settings"] if any(section.differences) else ["Method"]
    measures = _measures(section)
    rows = [
        [
            *[group.marked_method, differences][: len(texts)],
            "" if group.is_quantized else str(group.n_epochs),
            str(len(group.records)),
            *(_cell(group.spread(measure.key), measure) for measure in measures),
        ]
        for group, differences in zip(section.groups, section.differences, strict=True)
    ]
    return Table([*texts, "Epochs", "n", *(m.title for m in measures)], rows, len(texts))


def _stages(section: Section) -> Table:
    """A stage that was undone shows what it would have given."""
    measures = (
        *map(_measure_of, section.scores),
        Measure("Calibration loss", "", "calibration_loss", 1.0, digits=None),
    )
    rows = []
    for group, differences in zip(section.groups, section.differences, strict=True):
        label = ", ".join(filter(None, (group.marked_method, differences)))
        for seeds in zip(*(r.result.get("stages", ()) for r in group.records), strict=True):
            values = list(map(flattened, seeds))
            cells = (_cell(spread_of(values, m.key), m) for m in measures)
            n_undone = sum(stage["undone"] for stage in seeds)
            rows.append(
                [label, seeds[0]["name"], *cells, f"{n_undone} of {len(seeds)}" if n_undone else ""]
            )
            label = ""
    return Table(["Method", "Stage", *(m.title for m in measures), "Undone"], rows, 2)


def _cell(spread: Spread | None, measure: Measure) -> str:
    if spread is None:
        return ""
    value, digits = measure.scale * spread.mean, measure.digits
    if digits is None:
        digits = (
            max(0, measure.significant - 1 - math.floor(math.log10(abs(value)))) if value else 0
        )
    mean = f"{value:.{digits}f}"
    # An accuracy always shows its spread; an exact count that has none does not.
    if spread.std is None or (spread.std == 0 and "accuracy" not in measure.key):
        return mean
    return f"{mean} ± {measure.scale * spread.std:.{digits}f}"


def score_cell(group: Replicates, score: Score) -> str:
    measure = _measure_of(score, "final.")
    return _cell(group.spread(measure.key), measure)


def to_markdown(sections: Sequence[Section], note: str) -> str:
    lines = []
    for title, table in _all_tables(sections):
        lines += [f"## {markdown_text(title)}", "", *markdown_lines(table), ""]
    return "\n".join([*lines, legend(*sections), markdown_text(note), ""])


def markdown_lines(table: Table) -> list[str]:
    header, rows, n_text = table
    rule = ["---"] * n_text + ["--:"] * (len(header) - n_text)
    first, *others = (list(map(markdown_text, row)) for row in (header, *rows))
    return [f"| {' | '.join(row)} |" for row in (first, rule, *others)]


def markdown_text(value: str) -> str:
    # An underscore between two letters or digits cannot start emphasis.
    text = re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(value))
    return f"**{text}**" if isinstance(value, Bold) else text


def to_csv(sections: Sequence[Section]) -> str:
    content, measures = io.StringIO(), _csv_measures(sections)
    writer = csv.writer(content, lineterminator="\n")
    measured = [f"{measure.column}_{part}" for measure in measures for part in ("mean", "std")]
    writer.writerow([*ROW_LABELS, "n", *measured, "runs", "mixed_code", "code"])
    for section in sections:
        for group, differences in zip(section.groups, section.differences, strict=True):
            spreads = (group.spread(measure.key) or (None, None) for measure in measures)
            writer.writerow(
                [
                    *_row_labels(section, group, differences),
                    len(group.records),
                    *(number for spread in spreads for number in spread),
                    _csv_text(" ".join(record.run.name for record in group.records)),
                    *(group.is_mixed, _code(group)),
                ]
            )
    return content.getvalue()


def runs_to_csv(sections: Sequence[Section]) -> str:
    """A row for each seed, from which a reader can take paired differences."""
    content, measures = io.StringIO(), _csv_measures(sections)
    writer = csv.writer(content, lineterminator="\n")
    writer.writerow(
        [*ROW_LABELS, "seed", *(measure.column for measure in measures), "run", "recipe"]
    )
    for section in sections:
        for group, differences in zip(section.groups, section.differences, strict=True):
            writer.writerows(
                [
                    *_row_labels(section, group, differences),
                    record.seed,
                    *(record.values.get(measure.key) for measure in measures),
                    *(_csv_text(record.run.name), f"sha256:{record.recipe_hash}"),
                ]
                for record in group.records
            )
    return content.getvalue()


def _row_labels(section: Section, group: Replicates, differences: str) -> list[object]:
    return [*map(_csv_text, (section.title, group.method, differences)), group.goal, group.n_epochs]


def _code(group: Replicates) -> str:
    """With the hash's name in front, or a spreadsheet would read 12e45678 as a number."""
    versions = group.code.union(*(record.input_code for record in group.records))
    return " ".join(f"sha256:{version[:SHOWN_LENGTH]}" for version in sorted(versions))


def layers_to_csv(sections: Sequence[Section]) -> str:
    """A row for each layer of each quantized run; empty if there is none."""
    rows = [
        [
            *map(_csv_text, (group.method, record.run.name, name)),
            *map(layer.get, LAYER_COLUMNS),
            group.is_mixed,
        ]
        for section in sections
        for group in section.groups
        for record in group.records
        for name, layer in record.result.get("quantization", {}).get("layers", {}).items()
    ]
    content = io.StringIO()
    csv.writer(content, lineterminator="\n").writerows(
        [["method", "run", "layer", *LAYER_COLUMNS, "mixed_code"], *rows]
    )
    return content.getvalue() if rows else ""


def _csv_text(value: str) -> str:
    """A spreadsheet would take these beginnings for a formula."""
    value = printable(value)
    return f"'{value}" if re.match(r"\s*[=+\-@]", value) else value


LATEX_NEEDS = r"% Needs \usepackage{booktabs,graphicx}."
LATEX_SPECIALS = str.maketrans(
    {
        **{special: f"\\{special}" for special in "&%$#_{}"},
        **{bracket: f"{{{bracket}}}" for bracket in "[]*"},  # `\\` would take them as its options
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        MIXED_MARK: r"\dag{}",
    }
)


def to_latex(sections: Sequence[Section]) -> str:
    lines = [LATEX_NEEDS]
    for section in sections:
        for title, table in tables_of(section):
            lines += latex_lines(table, f"{title}. {legend(section)}")
    return "\n".join([*lines, ""])


def latex_lines(table: Table, caption: str, label: str | None = None) -> list[str]:
    """A table that is wider than the text shrinks, and a narrower one keeps its size."""

    def text(value: str) -> str:
        plain = _one_line(value).translate(LATEX_SPECIALS)
        return rf"\textbf{{\boldmath {plain}}}" if isinstance(value, Bold) else plain

    def row(cells: Sequence[str]) -> str:
        return " & ".join(map(text, cells)) + r" \\"

    header, rows, n_text = table
    return [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{text(caption)}}}",
        *([rf"\label{{{label}}}"] if label else []),
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{'l' * n_text}{'r' * (len(header) - n_text)}}}",
        *(r"\toprule", row(header), r"\midrule", *map(row, rows), r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table}",
    ]


def to_html(table: Table) -> str:
    header, rows, n_text = table

    def cell_text(value: str) -> str:
        return (
            f"<strong>{html_text(value)}</strong>" if isinstance(value, Bold) else html_text(value)
        )

    def row(cells: Sequence[str], tag: str) -> str:
        kinds = ["text"] * n_text + ["number"] * (len(cells) - n_text)
        pairs = zip(kinds, map(cell_text, cells), strict=True)
        return "<tr>" + "".join(f'<{tag} class="{k}">{cell}</{tag}>' for k, cell in pairs) + "</tr>"

    body = "\n".join(row(cells, "td") for cells in rows)
    return f"<table>\n<thead>{row(header, 'th')}</thead>\n<tbody>\n{body}\n</tbody>\n</table>"


def html_text(value: str) -> str:
    return html.escape(printable(value))


def _all_tables(sections: Sequence[Section]) -> list[tuple[str, Table]]:
    return [titled for section in sections for titled in tables_of(section)]


def _one_line(value: str) -> str:
    return " ".join(printable(value).split())
