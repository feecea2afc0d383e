"""Writing a report: each section's table of results, the CSV files, the table that a paper would
print (methods by sparsity), and the page that gathers them with the figures.
"""

import contextlib
import logging
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from runners.report.drawing import one_notice_of_missing_glyphs
from runners.report.figures import figure_names, render_figures
from runners.report.pairing import PAIRED_NOTE, Pairs, paired_csv, paired_rows, paired_table
from runners.report.replicates import (
    MIXED_MARK,
    MIXED_NOTE,
    Cost,
    Replicates,
    Section,
    Spread,
    best_by_validation,
    gathered,
    longest_dense,
    make_sections,
    method_order,
    read_groups,
    spread_of,
)
from runners.report.summary import TEST_ACCURACY, Score, is_diluted, selection_score
from strategies.settings import RunSettings
from utilities.errors import InputError
from utilities.files import write_bytes, write_text
from utilities.names import canonical, counted, listing
from utilities.provenance import SHOWN_LENGTH
from utilities.snapshots import flattened
from utilities.store import Run
from utilities.terminal.tables import (
    LATEX_PREAMBLE,
    Bold,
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
PAIRED_TITLE = ": paired differences"
RUNS_FILE = "runs.csv"
ROW_LABELS = ("section", "method", "settings", "goal_sparsity", "epochs")
LAYER_KEYS = ("weight_bits", "activation_bits", "n_weights", "n_masked", "n_zero", "error", "snr")


class Column(NamedTuple):
    """A column of the tables: its titles, the key of its value, and how that is printed."""

    title: str
    name: str  # in the CSV files, which have unscaled values
    key: str
    scale: float = 100.0
    digits: int | None = 2  # after the point; None: `significant` ones
    significant: int = 3

    @classmethod
    def of(cls, score: Score, prefix: str = "final.") -> "Column":
        name, key = score.key.replace(".", "_"), prefix + score.key
        if score.is_share:
            return cls(score.heading.replace("accuracy", "(%)"), name, key)
        return cls(score.heading, name, key, 1.0, digits=None, significant=4)

    def cell(self, group: Replicates) -> str:
        return self.text(group.spread(self.key))

    def text(self, spread: Spread | None) -> str:
        if spread is None:
            return ""
        value, digits = self.scale * spread.mean, self.digits
        if digits is None:
            exponent = math.floor(math.log10(abs(value))) if value else self.significant
            digits = max(0, self.significant - 1 - exponent)
        # An accuracy always shows its spread; an exact count that has none does not.
        if spread.std is None or (spread.std == 0 and "accuracy" not in self.key):
            return f"{value:.{digits}f}"
        return f"{value:.{digits}f} ± {self.scale * spread.std:.{digits}f}"


COLUMNS = (
    Column("Sparsity (%)", "sparsity", "final.modular_sparsity"),
    Column("Val. (%)", "val_accuracy", "final.val.accuracy"),
    Column("Test (%)", "test_accuracy", "final.test.accuracy"),
    Column("Worst class (%)", "worst_class_accuracy", "final.test.worst_class_accuracy", digits=1),
    Column("Speed-up", "theoretical_speedup", "final.theoretical_speedup", 1.0, digits=1),
    Column("Training GFLOPs", "training_flops", "training.nonzero_flops", 1e-9, digits=None),
)
OF_ALL_PARAMETERS = Column("Of all parameters (%)", "global_sparsity", "final.global_sparsity")
STORED_BYTES = Column("Stored bytes", "stored_bytes", "quantization.stored_bytes", 1.0, digits=0)
CALIBRATION_LOSS = Column("Calibration loss", "", "calibration_loss", 1.0, digits=None)
PROBE_COLUMNS = (
    Column("kNN (%)", "knn_accuracy", "probe.knn.test.accuracy"),
    Column("Own head (%)", "own_head_accuracy", "trained.test.accuracy"),
)


@dataclass(frozen=True)
class Choices:
    """What the user chose for the tables. Without rows or columns, the paper's shows all."""

    rows: dict[str, str] = field(default_factory=dict)  # each method, with the name to print
    columns: tuple[float, ...] = ()  # sparsities
    caption: str | None = None
    label: str | None = None
    against: str | None = None  # the method or run with which the rows are paired

    def includes(self, group: Replicates) -> bool:
        is_row = not self.rows or group.method in self.rows
        return is_row and (not self.columns or group.goal_or_sparsity in self.columns)


def write_report(
    runs: Sequence[Run], directory: Path, select: bool, choices: Choices, stderr: bool = False
) -> None:
    """Write the files and print the tables. `select` keeps each method's best setting."""
    groups = read_groups(with_sources(runs))
    if not groups:
        raise InputError("None of the runs has finished, so there is nothing to report.")
    sections = make_sections(groups, select, RunSettings.model_fields)
    note = (_selection_note(sections) if select else "") + _made_with(groups)
    pairs = paired_rows(sections, choices.against) if choices.against else {}
    note = f"{PAIRED_NOTE} {note}" if pairs else note
    _write_files(sections, pairs, note, directory, choices)
    for section in sections:
        for title, table in _result_tables(section, pairs):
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


def _write_files(
    sections: Sequence[Section], pairs: Pairs, note: str, directory: Path, choices: Choices
) -> None:
    for_paper = list(_paper_tables(sections, choices))
    directory.mkdir(parents=True, exist_ok=True)
    texts = _text_files(sections, pairs, for_paper, note)
    for name in filter(texts.get, texts):
        write_text(directory / name, texts[name])

    with one_notice_of_missing_glyphs():
        figures = [list(render_figures(section)) for section in sections]
    body, written = [f'<p class="note">{html_text(f"{_legend(sections)} {note}")}</p>'], set()
    for table, caption, _ in for_paper:
        body.append(f'<figure><div class="scroll">{table.html()}</div>')
        body.append(f"<figcaption>{html_text(caption)}</figcaption></figure>")
    for number, section in enumerate(sections, 1):
        for title, table in _result_tables(section, pairs):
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
    sections: Sequence[Section],
    pairs: Pairs,
    for_paper: Sequence[tuple[Table, str, str]],
    note: str,
) -> dict[str, str]:
    """Return each file's text by its name. It is empty if the runs give no such table."""
    markdown, latex = [], []
    for section in sections:
        for title, table in _result_tables(section, pairs):
            markdown.append(f"## {markdown_text(title)}\n\n{table.markdown()}\n")
            legend = PAIRED_NOTE if title.endswith(PAIRED_TITLE) else _legend([section])
            latex.append(table.latex(f"{title}. {legend}"))
    as_csv = _csv_tables(sections) | {"paired.csv": paired_csv(pairs)}
    paper_latex = [table.latex(caption, label) for table, caption, label in for_paper]
    return {
        "by_sparsity.md": "\n".join(
            f"{table.markdown()}\n\n{markdown_text(caption)}\n" for table, caption, _ in for_paper
        ),
        "by_sparsity.tex": "\n".join([LATEX_PREAMBLE, *paper_latex, ""]) if for_paper else "",
        "results.md": "\n".join([*markdown, _legend(sections), markdown_text(note), ""]),
        "results.tex": "\n".join([LATEX_PREAMBLE, *latex, ""]),
        **{name: table.csv() if table.rows else "" for name, table in as_csv.items()},
    }


def _legend(sections: Sequence[Section]) -> str:
    is_marked = any(section.has_mixed_code for section in sections)
    return f"{LEGEND} {MIXED_NOTE}" if is_marked else LEGEND


def _selection_note(sections: Sequence[Section]) -> str:
    scores = [selection_score(section.scores) for section in sections]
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


def _result_tables(section: Section, pairs: Pairs) -> Iterator[tuple[str, Table]]:
    """Yield the section's tables, each with its title."""
    texts = ["Method", "Settings"] if any(g.differences for g in section.groups) else ["Method"]
    columns = _columns(section)
    rows = [
        [
            *[group.marked_method, group.differences][: len(texts)],
            "" if group.is_quantized else str(group.n_epochs),
            str(len(group.records)),
            *(column.cell(group) for column in columns),
        ]
        for group in section.groups
    ]
    header = [*texts, "Epochs", "n", *(column.title for column in columns)]
    yield section.title, Table(header, rows, len(texts))
    if section in pairs:
        yield section.title + PAIRED_TITLE, paired_table(pairs[section], section.score)
    if any(group.is_quantized for group in section.groups):
        yield f"{section.title}: the stages of quantization", _stage_table(section)


def _columns(section: Section) -> list[Column]:
    sparsity, _, _, worst_class, *costs = COLUMNS
    groups = section.groups
    has_gap = any(is_diluted(group.sparsity, group.mean(OF_ALL_PARAMETERS.key)) for group in groups)
    return [
        sparsity,
        *([OF_ALL_PARAMETERS] if has_gap else []),
        *map(Column.of, section.scores),
        *([worst_class] if TEST_ACCURACY in section.scores else []),
        *costs,
        *([STORED_BYTES] if any(group.is_quantized for group in groups) else []),
        *(PROBE_COLUMNS if any(group.is_probe for group in groups) else []),
    ]


def _stage_table(section: Section) -> Table:
    """List the stages of quantization. One that was undone shows what it would have given."""
    columns = [*(Column.of(score, prefix="") for score in section.scores), CALIBRATION_LOSS]
    rows = []
    for group in section.groups:
        label = ", ".join(filter(None, (group.marked_method, group.differences)))
        for seeds in zip(*(r.result.get("stages", ()) for r in group.records), strict=True):
            values = list(map(flattened, seeds))
            cells = (column.text(spread_of(values, column.key)) for column in columns)
            n_undone = sum(stage["undone"] for stage in seeds)
            undone = f"{n_undone} of {len(seeds)}" if n_undone else ""
            rows.append([label, seeds[0]["name"], *cells, undone])
            label = ""
    return Table(["Method", "Stage", *(m.title for m in columns), "Undone"], rows, 2)


def _csv_tables(sections: Sequence[Section]) -> dict[str, Table]:
    """Return three tables by file name, with a row for each group, for each run (from which a
    reader can take paired differences), and for each layer of a quantized run.
    """
    # A script finds the columns of image runs in their places, whatever the store holds.
    used = [column for section in sections for column in _columns(section)]
    optional = [column for column in (STORED_BYTES, *PROBE_COLUMNS) if column in used]
    columns = list(dict.fromkeys([*COLUMNS, *optional, *used]))
    means, runs, layers = [], [], []
    for title, group in ((s.title, group) for s in sections for group in s.groups):
        labels = [title, group.method, group.differences, group.goal, group.n_epochs]
        spreads = [n for column in columns for n in group.spread(column.key) or (None, None)]
        names = [record.run.name for record in group.records]
        versions = group.code.union(*(record.input_code for record in group.records))
        # Without the hash's name in front, a spreadsheet would read 12e45678 as a number.
        code = " ".join(f"sha256:{version[:SHOWN_LENGTH]}" for version in sorted(versions))
        means.append([*labels, len(names), *spreads, " ".join(names), group.is_mixed, code])
        for name, record in zip(names, group.records, strict=True):
            values = (record.values.get(column.key) for column in columns)
            runs.append([*labels, record.seed, *values, name, f"sha256:{record.identity_hash}"])
            for key, layer in record.result.get("quantization", {}).get("layers", {}).items():
                figures = map(layer.get, LAYER_KEYS)
                layers.append([group.method, name, key, *figures, group.is_mixed])
    headings = [column.name for column in columns]
    of_spreads = [f"{heading}_{part}" for heading in headings for part in Spread._fields]
    return {
        "results.csv": Table([*ROW_LABELS, "n", *of_spreads, "runs", "mixed_code", "code"], means),
        RUNS_FILE: Table([*ROW_LABELS, "seed", *headings, "run", "recipe"], runs),
        "quantized_layers.csv": Table(
            ["method", "run", "layer", *LAYER_KEYS, "mixed_code"], layers
        ),
    }


def _paper_tables(
    sections: Sequence[Section], choices: Choices
) -> Iterator[tuple[Table, str, str]]:
    """Yield a table, its caption and its LaTeX label for each section that has sparse runs."""
    by_section = [_paper_groups(section) for section in sections]
    choices = _checked(choices, [group for groups in by_section for group in groups])
    found = []
    for section, groups in zip(sections, by_section, strict=True):
        if (chosen := list(filter(choices.includes, groups))) and section.scores:
            found.append((section, chosen))
    for number, (section, groups) in enumerate(found, 1):
        caption = choices.caption or _caption(section, groups)
        # The marks in the cells need their explanation under the user's own caption too.
        if any(group.misses_goal for group in groups):
            caption += " A method that missed the sparsity shows its own, and does not compete."
        if any(group.is_mixed for group in groups):
            caption += f" {MIXED_NOTE}"
        label = (choices.label or "tab:prunelab") + (f"-{number}" if len(found) > 1 else "")
        yield _paper_table(groups, section.score, choices), caption, label


def _paper_groups(section: Section) -> list[Replicates]:
    """Keep each method's best setting by validation. Without that, each setting gets a row."""
    best = [group for group in best_by_validation(section.groups) if group.is_sparsified]
    cells = gathered(best, lambda group: (group.method, group.goal_or_sparsity, group.cost))
    ambiguous = {members[0].method for members in cells.values() if len(members) > 1}
    return [
        replace(g, notes=(*g.notes, g.differences or "defaults")) if g.method in ambiguous else g
        for g in best
    ]


def _checked(choices: Choices, groups: Sequence[Replicates]) -> Choices:
    methods = dict.fromkeys(group.method for group in groups)
    rows = {canonical(method, methods, "method"): name for method, name in choices.rows.items()}
    known = sorted({group.goal_or_sparsity for group in groups})
    for sparsity in set(choices.columns) - set(known):
        raise InputError(
            f"No run has a sparsity of {_percent(sparsity)}. Choose from: "
            f"{listing(list(map(_percent, known)), len(known))}."
        )
    return replace(choices, rows=rows)


def _paper_table(groups: list[Replicates], score: Score, choices: Choices) -> Table:
    def column_of(group: Replicates) -> tuple[float, Cost]:
        sparsity = group.goal_or_sparsity
        return choices.columns.index(sparsity) if choices.columns else sparsity, group.cost

    present = [group.method for group in sorted(groups, key=method_order)]
    methods = [method for method in choices.rows or dict.fromkeys(present) if method in present]
    header, rows = ["Method"], [[choices.rows.get(method) or method] for method in methods]
    for _, rivals in sorted(gathered(groups, column_of).items()):
        budget = "" if _has_one_budget(groups) else f", {_budget(rivals)}"
        header.append(_percent(rivals[0].goal_or_sparsity) + budget)
        cells = _paper_cells(rivals, score)
        for row, method in zip(rows, methods, strict=True):
            row.append(cells.get(method, ""))
    return Table(header, rows)


def _paper_cells(rivals: list[Replicates], score: Score) -> dict[str, str]:
    """Return a column's cells by method. All that print the same mean as the best are bold."""
    column = Column.of(score)
    means = {g: column.cell(g).partition(" ")[0] for g in rivals if not g.misses_goal}
    best = means[max(means, key=lambda group: group.merit(score))] if len(means) > 1 else None
    cells = {}
    for group in rivals:
        text = column.cell(group) + (f" (at {group.sparsity:.1%})" if group.misses_goal else "")
        text += f" {MIXED_MARK}" if group.is_mixed else ""
        cells[group.method] = Bold(text) if best and means.get(group) == best else text
    return cells


def _has_one_budget(groups: Sequence[Replicates]) -> bool:
    return len({group.cost for group in groups}) == 1


def _budget(groups: Sequence[Replicates]) -> str:
    first = groups[0]
    if first.source_epochs and all(group.n_epochs == first.n_epochs for group in groups):
        return f"{first.source_epochs} + {first.n_epochs} epochs"
    return counted(first.cost.n_epochs, "epoch")


def _caption(section: Section, groups: Sequence[Replicates]) -> str:
    score, counts = section.score, sorted({len(group.records) for group in groups})
    seeds = " to ".join(map(str, dict.fromkeys((counts[0], counts[-1]))))
    budget = f", after {_budget(groups)}" if _has_one_budget(groups) else ""
    spread = f"Mean ± standard deviation over {seeds} seeds." if seeds != "1" else "One seed."
    sentences = [f"{score.axis_label} of {section.title_in_words} by sparsity{budget}.", spread]
    sentences.append("The best of each column is in bold.")
    best = best_by_validation(section.groups)
    if len(best) < len(section.groups):
        chooser = selection_score(section.scores) or score
        sentences.append(f"Each method has its best setting by {chooser.name}.")
    if dense := longest_dense(best):
        sentences.append(f"The dense model has {Column.of(score).cell(dense)}.")
    return " ".join(sentences)


def _percent(share: float) -> str:
    return f"{100 * share:.6g}%"
