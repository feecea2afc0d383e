"""Notices on standard error, and the words for shares, durations and ratios."""

import decimal
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from utilities import distributed
from utilities.names import printable

logger = logging.getLogger("prunelab")


def is_in_notebook() -> bool:
    """Look for a Jupyter kernel, which IPython in a terminal does not have."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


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
    logger.handlers = [_Handler(prefix)]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def hide_notices() -> None:
    """Keep the user's own handlers. Without any handler, Python would print the warnings."""
    kept = [handler for handler in logger.handlers if not isinstance(handler, _Handler)]
    logger.handlers = [*kept, logging.NullHandler()]


@contextmanager
def silenced() -> Iterator[None]:
    """Inside the block, no notice and no bar is shown."""
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [logging.NullHandler()], False
    try:
        yield
    finally:
        logger.handlers, logger.propagate = before


def are_notices_shown() -> bool:
    """Tell whether prunelab prints its own notices, and so may draw progress bars too."""
    return any(isinstance(handler, _Handler) for handler in logger.handlers)


def percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.2%}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{rest} s"


def rounded_up(limit: float) -> float:
    """Round up to three digits. Rounded down, a limit just over a bound would seem to keep it."""
    return float(decimal.Context(3, decimal.ROUND_CEILING).create_decimal(str(limit)))


def change_by(ratio: float, better: str, worse: str) -> str:
    if round(ratio, 2) == 1:
        return "the same"
    return f"{ratio:.2f}x {better}" if ratio > 1 else f"{1 / ratio:.2f}x {worse}"
