"""Notices on standard error, and tables. Nothing that is printed is read as markup, or as a
terminal's control code.
"""

from __future__ import annotations

import decimal
import io
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from utilities import distributed
from utilities.names import printable
from utilities.terminal.notebook import is_in_notebook

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

# Wide enough that a pipe or a log file gets every table row on one line.
UNBOUNDED_WIDTH = 1000


def console(stderr: bool = True) -> Console:
    from rich.console import Console

    result = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not result.is_terminal:
        result.width = UNBOUNDED_WIDTH
    return result


class _Handler(logging.Handler):
    def __init__(self, prefix: str) -> None:
        super().__init__()
        self.prefix = prefix

    def emit(self, record: logging.LogRecord) -> None:
        if not distributed.is_main() and record.levelno < logging.ERROR:
            return
        label = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        stream = sys.stdout if is_in_notebook() else sys.stderr  # a notebook paints stderr red
        # Plain print: while a progress bar is up, rich redirects it above the bar.
        print(f"{self.prefix}{label}{printable(record.getMessage())}", file=stream, flush=True)


def show_notices(prefix: str = "") -> None:
    logger = logging.getLogger("prunelab")
    logger.handlers = [_Handler(prefix)]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def hide_notices() -> None:
    """Handlers that the user has set up still get them. With none, Python would print warnings."""
    logger = logging.getLogger("prunelab")
    kept = [handler for handler in logger.handlers if not isinstance(handler, _Handler)]
    logger.handlers = [*kept, logging.NullHandler()]


@contextmanager
def silenced() -> Iterator[None]:
    """Inside the block, no notice and no bar is shown."""
    logger = logging.getLogger("prunelab")
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [logging.NullHandler()], False
    try:
        yield
    finally:
        logger.handlers, logger.propagate = before


def are_notices_shown() -> bool:
    """By prunelab itself, which may then draw bars too."""
    return any(isinstance(handler, _Handler) for handler in logging.getLogger("prunelab").handlers)


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], stderr: bool, n_text_columns: int = 1
) -> None:
    console(stderr).print(_table(header, rows, n_text_columns))


def table_text(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """What `print_table` writes to a log, wherever the process runs."""
    from rich.console import Console

    text = io.StringIO()
    Console(
        file=text,
        width=UNBOUNDED_WIDTH,
        color_system=None,
        force_jupyter=False,
        markup=False,
        emoji=False,
    ).print(_table(header, rows, 1))
    return text.getvalue().rstrip()


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], n_text_columns: int) -> Table:
    from rich import box
    from rich.table import Table

    rows = [list(map(printable, row)) for row in rows]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for number, title in enumerate(header):
        is_text = number < n_text_columns
        # On a narrow terminal only sentences give way: an id or a number must stay whole.
        wraps = is_text and any(" " in row[number] for row in rows)
        table.add_column(
            title, justify="left" if is_text else "right", no_wrap=not wraps, overflow="fold"
        )
    for row in rows:
        table.add_row(*row)
    return table


def percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.2%}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{rest} s"


def rounded_up(limit: float) -> float:
    """To three digits. Rounded down, a limit just over a bound would seem to keep it."""
    return float(decimal.Context(3, decimal.ROUND_CEILING).create_decimal(str(limit)))


def change_by(ratio: float, better: str, worse: str) -> str:
    if round(ratio, 2) == 1:
        return "the same"
    return f"{ratio:.2f}x {better}" if ratio > 1 else f"{1 / ratio:.2f}x {worse}"
