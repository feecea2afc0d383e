"""Writing a report's files, and the page that gathers them."""

import base64
import re
from collections.abc import Sequence
from pathlib import Path

from runners.report import tables
from runners.report.figures import figure_names, one_notice_of_missing_glyphs, render_figures
from runners.report.paper_tables import Choices, as_latex, as_markdown, paper_tables
from runners.report.sections import Section
from utilities.files import write_bytes, write_text

PAGE = "index.html"
PAPER_FILES = {"by_sparsity.md": as_markdown, "by_sparsity.tex": as_latex}
RUNS = "runs.csv"
LAYERS = "quantized_layers.csv"
TEMPLATE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>prunelab report</title>
<style>{style}</style>
</head>
<body>
<h1>prunelab report</h1>
{body}
</body>
</html>
"""
STYLE = """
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
"""


def write_document(
    sections: Sequence[Section], note: str, directory: Path, choices: Choices | None = None
) -> Path:
    """Returns the page, which needs no other file."""
    for_paper = paper_tables(sections, choices or Choices())
    directory.mkdir(parents=True, exist_ok=True)
    texts = {name: render(for_paper) if for_paper else "" for name, render in PAPER_FILES.items()}
    texts |= {
        "results.md": tables.to_markdown(sections, note),
        "results.csv": tables.to_csv(sections),
        RUNS: tables.runs_to_csv(sections),
        "results.tex": tables.to_latex(sections),
        LAYERS: tables.layers_to_csv(sections),
    }
    for name in filter(texts.get, texts):
        write_text(directory / name, texts[name])

    with one_notice_of_missing_glyphs():
        figures = [list(render_figures(section)) for section in sections]
    opening = tables.html_text(f"{tables.legend(*sections)} {note}")
    body, written = [f'<p class="note">{opening}</p>'], set()
    for table, caption, _ in for_paper:
        body += [f'<figure><div class="scroll">{tables.to_html(table)}</div>']
        body += [f"<figcaption>{tables.html_text(caption)}</figcaption></figure>"]
    for number, section in enumerate(sections, 1):
        for title, table in tables.tables_of(section):
            body += [f"<h2>{tables.html_text(title)}</h2>"]
            body += [f'<div class="scroll">{tables.to_html(table)}</div>']
        slug = re.sub(r"[^a-z0-9]+", "_", section.title.lower()).strip("_")[:60]
        prefix = f"{number}-{slug}-" if len(sections) > 1 else ""
        for name, caption, png, pdf in figures[number - 1]:
            for suffix, content in (("png", png), ("pdf", pdf)):
                write_bytes(directory / f"{prefix}{name}.{suffix}", content)
                written.add(f"{prefix}{name}.{suffix}")
            source, text = base64.b64encode(png).decode(), tables.html_text(caption)
            body += [
                f'<figure><img src="data:image/png;base64,{source}" alt="{text}">'
                f"<figcaption>{text}</figcaption></figure>"
            ]
    write_text(directory / PAGE, TEMPLATE.format(style=STYLE, body="\n".join(body)))
    _remove_outdated(directory, written, {name for name, text in texts.items() if not text})
    return directory / PAGE


def _remove_outdated(directory: Path, figures: set[str], empty_tables: set[str]) -> None:
    """An earlier report's figure or table would pass for one of these runs."""
    pattern = re.compile(rf"(\d+-[a-z0-9_]*-)?({'|'.join(figure_names())})\.(png|pdf)")
    for path in directory.iterdir():
        if path.name in empty_tables or (pattern.fullmatch(path.name) and path.name not in figures):
            path.unlink()
