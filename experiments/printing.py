"""What the experiments that are programs share: flags, tables, and the exit on bad input."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from runners.resolve.known_settings import settings_by_group
from utilities.errors import InputError
from utilities.settings.flags import Parser


def run_parser(script: str, description: str) -> Parser:
    """It takes all the settings of a run."""
    parser = Parser(script, description)
    for title, fields in settings_by_group().items():
        parser.add_settings(title, fields)
    return parser


def table_lines(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    yield f"\n| {' | '.join(header)} |\n|---{'|--:' * (len(header) - 1)}|"
    for row in rows:
        yield f"| {' | '.join(row)} |"


def print_markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Each row as soon as it is measured."""
    for line in table_lines(header, rows):
        print(line, flush=True)


def run_program(main: Callable[[Sequence[str]], None]) -> None:
    try:
        main(sys.argv[1:])
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


def folder_of(data_dir: Path, name: str) -> Path:
    if not (folder := data_dir / name).is_dir():
        raise InputError(f"There is no {folder}. Name the folder that holds it with --data_dir.")
    return folder
