"""Tables (Markdown, CSV, LaTeX), figures (PNG, PDF) and one HTML page over a store's runs.

Runs are averaged only where they, and their sources, differ in nothing but the seed.
"""

from __future__ import annotations

import contextlib
import logging
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError

from runners.commands import program
from runners.report.scores import deciding
from utilities.errors import InputError
from utilities.files import expanded_path
from utilities.names import counted
from utilities.settings.fields import Share
from utilities.settings.flags import Parser
from utilities.store.code import SHOWN_LENGTH
from utilities.store.run import Run
from utilities.store.store import Store
from utilities.terminal.output import print_table

if TYPE_CHECKING:
    from runners.report.replicates import Replicates
    from runners.report.sections import Section

logger = logging.getLogger("prunelab")


def add_selection(parser: Parser) -> None:
    parser.add_argument(
        "--select",
        choices=["val"],
        type=str.lower,
        help="Keep each method's best setting by validation accuracy, per goal and budget. With "
        "data of your own, it goes by your metric if there is one, or without classes by the loss.",
    )


def main(arguments: Sequence[str]) -> None:
    parser = Parser(program("report"), __doc__)
    parser.add_argument("store", nargs="?", help="The store. Default: runs.")
    parser.add_argument("--out_dir", default="runs", help="Another way to name the store.")
    parser.add_argument("--output", required=True, metavar="DIR", help="Where to write.")
    add_selection(parser)
    _add_table_choices(parser)
    options, _ = parser.read(arguments)
    table = _table_choices(options)
    directory = report_directory(options.output)
    store = Store(expanded_path(options.store or options.out_dir))
    runs = store.runs()
    if not runs:
        raise InputError(
            f"There are no runs in {store.path}. Name the store, as in `report STORE`."
        )
    write_report(runs, directory, options.select, stderr=False, table=table)


def _add_table_choices(parser: Parser) -> None:
    group = parser.add_argument_group("the table of methods by sparsity")
    group.add_argument(
        "--rows",
        nargs="+",
        default=[],
        metavar="METHOD[=NAME]",
        help='The methods to show, in order, each with any other name: "IMP (ALLR)=Ours" GMP.',
    )
    group.add_argument(
        "--columns", nargs="+", default=[], metavar="SPARSITY", help="As in 90%% 0.98."
    )
    group.add_argument("--caption", help="Plain text. Unset: what the table shows.")
    group.add_argument("--label", help="For LaTeX's \\ref. Default: tab:prunelab.")


def _table_choices(options: Namespace) -> dict[str, Any]:
    if options.label and not re.fullmatch(r"[A-Za-z0-9:._-]+", options.label):
        raise InputError(f"--label {options.label}: LaTeX takes letters, digits and any of : . _ -")
    try:
        columns = tuple(map(TypeAdapter(Share).validate_python, options.columns))
    except ValidationError:
        raise InputError("--columns takes sparsities, such as 90% 0.98.") from None
    rows = {method: name for method, _, name in (row.partition("=") for row in options.rows)}
    return {"rows": rows, "columns": columns, "caption": options.caption, "label": options.label}


def report_directory(text: str | Path) -> Path:
    directory = expanded_path(text)
    if in_the_way := [path for path in (directory, *directory.parents) if path.is_file()]:
        raise InputError(f"{in_the_way[0]} is a file; a report needs a directory.")
    return directory


def write_report(
    runs: Sequence[Run],
    directory: Path,
    select: str | None,
    stderr: bool,
    table: Mapping[str, Any] | None = None,
) -> None:
    """`table` has the `Choices` for the table of methods by sparsity."""
    # Only now, since these import matplotlib and torch.
    from runners.report.document import write_document
    from runners.report.paper_tables import Choices
    from runners.report.replicates import MIXED_NOTE, read_groups
    from runners.report.sections import make_sections
    from runners.report.tables import tables_of
    from strategies.settings import RunSettings

    directory = report_directory(directory)
    groups = read_groups(with_sources(runs))
    if not groups:
        raise InputError("None of the runs has finished, so there is nothing to report.")
    sections = make_sections(groups, select is not None, RunSettings.model_fields)
    selection = _selection_note(sections) if select else ""
    page = write_document(
        sections, selection + _made_with(groups), directory, Choices(**table or {})
    )
    for section in sections:
        for title, (header, rows, n_text_columns) in tables_of(section):
            logger.info("%s", title)
            print_table(header, rows, stderr, n_text_columns)
    if n_mixed := sum(group.is_mixed for section in sections for group in section.groups):
        logger.warning(
            "%s That concerns %s. `sweep GRID --retrain_stale` trains a grid's older runs anew.",
            MIXED_NOTE,
            counted(n_mixed, "row"),
        )
    logger.info("The report is in %s", page)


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


def with_sources(runs: Sequence[Run]) -> list[Run]:
    """The dense model that a run started from is the baseline to show beside it."""
    by_path = {run.path.absolute(): run for run in runs}
    for run in runs:
        with contextlib.suppress(InputError):  # reading the groups will say what is wrong
            if source := run.source_run():
                by_path.setdefault(source.path.absolute(), source)
    return list(by_path.values())


def _made_with(groups: Sequence[Replicates]) -> str:
    records = [record for group in groups for record in group.records]
    facts = {
        "Seeds": {record.result["config"]["seed"] for record in records},
        "Hardware": {record.provenance["hardware"]["device_name"] for record in records},
        "Threads": {record.provenance["threads"] for record in records},
        "PyTorch": {record.provenance["packages"]["torch"] for record in records},
        "Code": {version[:SHOWN_LENGTH] for record in records for version in record.code},
    }
    return " ".join(
        f"{name}: {', '.join(map(str, sorted(values)))}." for name, values in facts.items()
    )
