"""Tables (Markdown, CSV, LaTeX), figures (PNG, PDF) and one HTML page over a store's runs.

Runs are averaged only where they, and their sources, differ in nothing but the seed.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from runners.commands.parsing import program
from utilities.errors import InputError
from utilities.files import expanded_path
from utilities.settings.fields import Share
from utilities.settings.reading import Parser
from utilities.store.store import Store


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
    if options.label and not re.fullmatch(r"[A-Za-z0-9:._-]+", options.label):
        raise InputError(f"--label {options.label}: LaTeX takes letters, digits and any of : . _ -")
    try:
        columns = tuple(map(TypeAdapter(Share).validate_python, options.columns))
    except ValidationError:
        raise InputError("--columns takes sparsities, such as 90% 0.98.") from None
    rows = {method: name for method, _, name in (row.partition("=") for row in options.rows)}
    directory = report_directory(options.output)
    store = Store(expanded_path(options.store or options.out_dir))
    if not (runs := store.runs()):
        raise InputError(
            f"There are no runs in {store.path}. Name the store, as in `report STORE`."
        )
    # Only now, since this imports matplotlib and torch.
    from runners.report.document import Choices, write_report

    choices = Choices(rows, columns, options.caption, options.label)
    write_report(runs, directory, bool(options.select), choices)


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


def report_directory(text: str | Path) -> Path:
    directory = expanded_path(text)
    if in_the_way := [path for path in (directory, *directory.parents) if path.is_file()]:
        raise InputError(f"{in_the_way[0]} is a file; a report needs a directory.")
    return directory
