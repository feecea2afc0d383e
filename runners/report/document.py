"""Writing a report: its tables, its figures, and the page that gathers them."""

import contextlib
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from runners.report.drawing import one_notice_of_missing_glyphs
from runners.report.figures import figure_names, render_figures
from runners.report.replicates import MIXED_NOTE, Replicates, Section, make_sections, read_groups
from runners.report.summary import deciding
from runners.report.tables import Choices, csv_tables, paper_tables, result_tables
from strategies.settings import RunSettings
from utilities.errors import InputError
from utilities.files import write_bytes, write_text
from utilities.names import counted
from utilities.store.code import SHOWN_LENGTH
from utilities.store.run import Run
from utilities.terminal.tables import (
    LATEX_PREAMBLE,
    Table,
    html_figure,
    html_page,
    html_text,
    markdown_text,
)

logger = logging.getLogger("prunelab")

LEGEND = (
    "Mean ± standard deviation over n seeds. Epochs and training FLOPs (multiply-adds, skipping "
    "zeros) are those of the run itself, without its source. The speed-up is theoretical."
)


def write_report(
    runs: Sequence[Run], directory: Path, select: bool, choices: Choices, stderr: bool = False
) -> None:
    """Write the files and print the tables. `select` keeps each method's best setting."""
    groups = read_groups(with_sources(runs))
    if not groups:
        raise InputError("None of the runs has finished, so there is nothing to report.")
    sections = make_sections(groups, select, RunSettings.model_fields)
    note = (_selection_note(sections) if select else "") + _made_with(groups)
    _write_files(sections, note, directory, choices)
    for section in sections:
        for title, table in result_tables(section):
            logger.info("%s", title)
            table.print(stderr)
    if n_mixed := sum(group.is_mixed for section in sections for group in section.groups):
        logger.warning(
            "%s That concerns %s. `sweep GRID --retrain_stale` trains a grid's older runs anew.",
            MIXED_NOTE,
            counted(n_mixed, "row"),
        )
    logger.info("The report is in %s", directory / "index.html")


def with_sources(runs: Sequence[Run]) -> list[Run]:
    """Add the runs that these started from, which are the baselines to show beside them."""
    by_path = {run.path.absolute(): run for run in runs}
    for run in runs:
        with contextlib.suppress(InputError):  # reading the groups will say what is wrong
            if source := run.source_run():
                by_path.setdefault(source.path.absolute(), source)
    return list(by_path.values())


def _write_files(sections: Sequence[Section], note: str, directory: Path, choices: Choices) -> None:
    for_paper = list(paper_tables(sections, choices))
    directory.mkdir(parents=True, exist_ok=True)
    texts = _text_files(sections, for_paper, note)
    for name in filter(texts.get, texts):
        write_text(directory / name, texts[name])

    with one_notice_of_missing_glyphs():
        figures = [list(render_figures(section)) for section in sections]
    body, written = [f'<p class="note">{html_text(f"{_legend(sections)} {note}")}</p>'], set()
    for table, caption, _ in for_paper:
        body.append(f'<figure><div class="scroll">{table.html()}</div>')
        body.append(f"<figcaption>{html_text(caption)}</figcaption></figure>")
    for number, section in enumerate(sections, 1):
        for title, table in result_tables(section):
            body += [f"<h2>{html_text(title)}</h2>", f'<div class="scroll">{table.html()}</div>']
        slug = re.sub(r"[^a-z0-9]+", "_", section.title.lower()).strip("_")[:60]
        prefix = f"{number}-{slug}-" if len(sections) > 1 else ""
        for name, caption, png, pdf in figures[number - 1]:
            for suffix, content in (("png", png), ("pdf", pdf)):
                write_bytes(directory / f"{prefix}{name}.{suffix}", content)
                written.add(f"{prefix}{name}.{suffix}")
            body.append(html_figure(png, caption))
    write_text(directory / "index.html", html_page(body))

    # An earlier report's figure or table would pass for one of these runs.
    figure_file = re.compile(rf"(\d+-[a-z0-9_]*-)?({'|'.join(figure_names())})\.(png|pdf)")
    for path in directory.iterdir():
        is_old_figure = figure_file.fullmatch(path.name) and path.name not in written
        if is_old_figure or texts.get(path.name) == "":
            path.unlink()


def _text_files(
    sections: Sequence[Section], for_paper: Sequence[tuple[Table, str, str]], note: str
) -> dict[str, str]:
    """Return each file's text by its name. It is empty if the runs give no such table."""
    markdown, latex = [], []
    for section in sections:
        for title, table in result_tables(section):
            markdown.append(f"## {markdown_text(title)}\n\n{table.markdown()}\n")
            latex.append(table.latex(f"{title}. {_legend([section])}"))
    paper_latex = [table.latex(caption, label) for table, caption, label in for_paper]
    return {
        "by_sparsity.md": "\n".join(
            f"{table.markdown()}\n\n{markdown_text(caption)}\n" for table, caption, _ in for_paper
        ),
        "by_sparsity.tex": "\n".join([LATEX_PREAMBLE, *paper_latex, ""]) if for_paper else "",
        "results.md": "\n".join([*markdown, _legend(sections), markdown_text(note), ""]),
        "results.tex": "\n".join([LATEX_PREAMBLE, *latex, ""]),
        **{name: table.csv() if table.rows else "" for name, table in csv_tables(sections).items()},
    }


def _legend(sections: Sequence[Section]) -> str:
    is_marked = any(section.has_mixed_code for section in sections)
    return f"{LEGEND} {MIXED_NOTE}" if is_marked else LEGEND


def _selection_note(sections: Sequence[Section]) -> str:
    scores = [deciding(section.scores) for section in sections]
    names = " or ".join(sorted({score.name for score in scores if score}))
    note = f"Each row is the method's best setting by {names}. " if names else ""
    if None in scores:
        unselected = (
            "Runs without validation data or a metric cannot be selected, so all are shown."
        )
        logger.warning("%s", unselected)
        note += f"{unselected} "
    return note


def _made_with(groups: Sequence[Replicates]) -> str:
    records = [record for group in groups for record in group.records]
    facts = {
        "Seeds": {record.seed for record in records},
        "Hardware": {record.provenance["hardware"]["device_name"] for record in records},
        "Threads": {record.provenance["threads"] for record in records},
        "PyTorch": {record.provenance["packages"]["torch"] for record in records},
        "Code": {version[:SHOWN_LENGTH] for record in records for version in record.code},
    }
    return " ".join(
        f"{name}: {', '.join(map(str, sorted(values)))}." for name, values in facts.items()
    )
