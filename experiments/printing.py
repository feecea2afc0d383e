"""What the experiments that are programs share: their tables, and their exit on bad input."""

import sys
from collections.abc import Callable, Iterable, Sequence

from utilities.errors import InputError


def print_markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Each row as soon as it is measured."""
    print(f"\n| {' | '.join(header)} |\n|---{'|--:' * (len(header) - 1)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def run_program(main: Callable[[Sequence[str]], None]) -> None:
    try:
        main(sys.argv[1:])
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
