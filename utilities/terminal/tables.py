"""One table, written as plain text, Markdown, CSV, LaTeX or HTML, and the page that shows it.

Whatever a cell holds stays text: no format reads it as markup, a formula or a control code.
"""

import base64
import csv
import html
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from utilities.names import printable

# Wide enough that a pipe or a log file gets every row on one line.
UNBOUNDED_WIDTH = 1000
LATEX_PREAMBLE = r"% Needs \usepackage{booktabs,graphicx}."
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
        "†": r"\dag{}",
    }
)
PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>prunelab report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 72rem;
       margin: 2rem auto; padding: 0 1rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; border-block: 2px solid; font-variant-numeric: tabular-nums; }
thead { border-bottom: 1px solid; }
tbody tr:nth-child(even) { background: #f5f5f5; }
th, td { padding: 0.2rem 0.7rem; }
.text { text-align: left; }
.number { text-align: right; white-space: nowrap; }
figure { margin: 2rem 0; }
img { max-width: 100%; max-height: 26rem; }
figcaption, .note { color: #555; }
</style>
</head>
<body>
<h1>prunelab report</h1>
BODY
</body>
</html>
"""


class Bold(str):
    """A cell to print in bold."""


@dataclass(frozen=True)
class Table:
    """The first `n_text_columns` are aligned left, and the others, which hold numbers, right.
    Cells are strings, but CSV takes numbers and None too.
    """

    header: Sequence[str]
    rows: Iterable[Sequence[Any]]
    n_text_columns: int = 1

    def print(self, stderr: bool = False) -> None:
        self._show(stderr=stderr)

    def text(self) -> str:
        """Return what `print` writes to a log, even on a terminal or in a notebook."""
        text = io.StringIO()
        self._show(file=text, force_terminal=False, color_system=None, force_jupyter=False)
        return text.getvalue().rstrip()

    def markdown(self) -> str:
        return "\n".join(self._markdown_lines())

    def print_markdown(self) -> None:
        """Print each row as it comes, since a generator may take minutes to measure the next."""
        print()
        for line in self._markdown_lines():
            print(line, flush=True)

    def csv(self) -> str:
        text = io.StringIO()
        rows = (map(_csv_cell, row) for row in (self.header, *self.rows))
        csv.writer(text, lineterminator="\n").writerows(rows)
        return text.getvalue()

    def latex(self, caption: str, label: str | None = None) -> str:
        """A table that is wider than the text shrinks, and a narrower one keeps its size."""
        header, *rows = (
            " & ".join(map(_latex_text, row)) + r" \\" for row in (self.header, *self.rows)
        )
        lines = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_latex_text(caption)}}}",
            *([rf"\label{{{label}}}"] if label else []),
            r"\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{''.join(self._by_column('l', 'r'))}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table}",
        ]
        return "\n".join(lines)

    def html(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            pairs = zip(self._by_column("text", "number"), map(html_text, cells), strict=True)
            inner = "".join(f'<{tag} class="{kind}">{cell}</{tag}>' for kind, cell in pairs)
            return f"<tr>{inner}</tr>"

        head, body = row(self.header, "th"), "\n".join(row(cells, "td") for cells in self.rows)
        return f"<table>\n<thead>{head}</thead>\n<tbody>\n{body}\n</tbody>\n</table>"

    def _by_column(self, for_text: str, for_numbers: str) -> list[str]:
        n_numbers = len(self.header) - self.n_text_columns
        return [for_text] * self.n_text_columns + [for_numbers] * n_numbers

    def _markdown_lines(self) -> Iterator[str]:
        def line(cells: Iterable[str]) -> str:
            return f"| {' | '.join(map(markdown_text, cells))} |"

        yield line(self.header)
        yield line(self._by_column("---", "--:"))
        yield from map(line, self.rows)

    def _show(self, **console_options: Any) -> None:
        from rich import box, table
        from rich.console import Console

        rows = [list(map(printable, row)) for row in self.rows]
        shown = table.Table(
            box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
        )
        for number, title in enumerate(self.header):
            is_text = number < self.n_text_columns
            # On a narrow terminal only sentences give way: an id or a number must stay whole.
            wraps = is_text and any(" " in row[number] for row in rows)
            shown.add_column(
                title, justify="left" if is_text else "right", no_wrap=not wraps, overflow="fold"
            )
        for row in rows:
            shown.add_row(*row)
        console = Console(markup=False, highlight=False, emoji=False, **console_options)
        if not console.is_terminal:
            console.width = UNBOUNDED_WIDTH
        console.print(shown)


def markdown_text(value: str) -> str:
    # An underscore between two letters or digits cannot start emphasis.
    text = re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(value))
    return f"**{text}**" if isinstance(value, Bold) else text


def html_text(value: str) -> str:
    text = html.escape(printable(value))
    return f"<strong>{text}</strong>" if isinstance(value, Bold) else text


def html_figure(png: bytes, caption: str) -> str:
    source, text = base64.b64encode(png).decode(), html_text(caption)
    image = f'<img src="data:image/png;base64,{source}" alt="{text}">'
    return f"<figure>{image}<figcaption>{text}</figcaption></figure>"


def html_page(parts: Iterable[str]) -> str:
    """Return a page that needs no other file. An element of the class `scroll` may be wider."""
    return PAGE.replace("BODY", "\n".join(parts))


def _latex_text(value: str) -> str:
    text = _one_line(value).translate(LATEX_SPECIALS)
    return rf"\textbf{{\boldmath {text}}}" if isinstance(value, Bold) else text


def _csv_cell(value: object) -> object:
    """A spreadsheet would take text that starts with one of = + - @ for a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if re.match(r"\s*[=+\-@]", text) else text


def _one_line(value: str) -> str:
    return " ".join(printable(value).split())
