"""The results as Markdown, CSV, LaTeX and HTML. Whatever a name holds, it stays text."""

import csv
import html
import io
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from utilities.report.groups import Group
from utilities.report.sections import Section


class Measure(NamedTuple):
    title: str
    column: str  # in the CSV file, which has unscaled values
    key: str
    scale: float = 100.0
    digits: int | None = 2  # after the point; None: three significant ones


MEASURES = (
    Measure("Sparsity (%)", "sparsity", "final.modular_sparsity"),
    Measure("Val. (%)", "val_accuracy", "final.val.accuracy"),
    Measure("Test (%)", "test_accuracy", "final.test.accuracy"),
    Measure("Worst class (%)", "worst_class_accuracy", "final.test.worst_class_accuracy", digits=1),
    Measure("Speed-up", "theoretical_speedup", "final.theoretical_speedup", 1.0, digits=1),
    Measure("Training GFLOPs", "training_flops", "training.nonzero_flops", 1e-9, digits=None),
)
LEGEND = (
    "Mean ± standard deviation over n seeds. Epochs and training FLOPs (multiply-adds, skipping "
    "zeros) are those of the run itself, without its source. The speed-up is theoretical."
)


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    n_text_columns: int


def table_of(section: Section) -> Table:
    texts = ["Method", *(["Settings"] if any(section.differences) else [])]
    rows = [
        [
            *[group.method, differences][: len(texts)],
            str(group.n_epochs),
            str(len(group.records)),
            *(_cell(group, measure) for measure in MEASURES),
        ]
        for group, differences in zip(section.groups, section.differences, strict=True)
    ]
    return Table([*texts, "Epochs", "n", *(m.title for m in MEASURES)], rows, len(texts))


def _cell(group: Group, measure: Measure) -> str:
    spread = group.spread(measure.key)
    if spread is None:
        return ""
    value, digits = measure.scale * spread.mean, measure.digits
    if digits is None:
        digits = max(0, 2 - math.floor(math.log10(value))) if value else 0
    mean = f"{value:.{digits}f}"
    # An accuracy always shows its spread; an exact count that has none does not.
    if spread.std is None or (spread.std == 0 and "accuracy" not in measure.key):
        return mean
    return f"{mean} ± {measure.scale * spread.std:.{digits}f}"


def to_markdown(sections: Sequence[Section], note: str) -> str:
    def text(value: str) -> str:
        # An underscore between two letters or digits cannot start emphasis.
        return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(value))

    lines = []
    for section in sections:
        header, rows, n_text = table_of(section)
        rule = ["---"] * n_text + ["--:"] * (len(header) - n_text)
        cells = [list(map(text, header)), rule, *(list(map(text, row)) for row in rows)]
        lines += [f"## {text(section.title)}", "", *(f"| {' | '.join(row)} |" for row in cells), ""]
    return "\n".join([*lines, LEGEND, text(note), ""])


def to_csv(sections: Sequence[Section]) -> str:
    def text(value: str) -> str:
        """A spreadsheet would take these beginnings for a formula."""
        return f"'{value}" if re.match(r"\s*[=+\-@]|[\t\r]", value) else value

    content = io.StringIO()
    writer = csv.writer(content, lineterminator="\n")
    measured = [f"{measure.column}_{part}" for measure in MEASURES for part in ("mean", "std")]
    writer.writerow(
        ["section", "method", "settings", "goal_sparsity", "epochs", "n", *measured, "runs"]
    )
    for section in sections:
        for group, differences in zip(section.groups, section.differences, strict=True):
            spreads = (group.spread(measure.key) or (None, None) for measure in MEASURES)
            writer.writerow(
                [
                    *map(text, (section.title, group.method, differences)),
                    *(group.goal, group.n_epochs, len(group.records)),
                    *(number for spread in spreads for number in spread),
                    text(" ".join(record.run.name for record in group.records)),
                ]
            )
    return content.getvalue()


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
    }
)


def to_latex(sections: Sequence[Section]) -> str:
    def text(value: str) -> str:
        return _one_line(value).translate(LATEX_SPECIALS)

    def row(cells: Sequence[str]) -> str:
        return " & ".join(map(text, cells)) + r" \\"

    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    for section in sections:
        header, rows, n_text = table_of(section)
        lines += [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{text(f'{section.title}. {LEGEND}')}}}",
            r"\resizebox{\linewidth}{!}{%",
            rf"\begin{{tabular}}{{{'l' * n_text}{'r' * (len(header) - n_text)}}}",
            *(r"\toprule", row(header), r"\midrule", *map(row, rows), r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table}",
        ]
    return "\n".join([*lines, ""])


def to_html(section: Section) -> str:
    header, rows, n_text = table_of(section)

    def row(cells: Sequence[str], tag: str) -> str:
        kinds = ["text"] * n_text + ["number"] * (len(cells) - n_text)
        pairs = zip(kinds, map(html.escape, cells), strict=True)
        return "<tr>" + "".join(f'<{tag} class="{k}">{cell}</{tag}>' for k, cell in pairs) + "</tr>"

    body = "\n".join(row(cells, "td") for cells in rows)
    return f"<table>\n<thead>{row(header, 'th')}</thead>\n<tbody>\n{body}\n</tbody>\n</table>"


def _one_line(value: str) -> str:
    return " ".join(value.split())
