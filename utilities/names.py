"""Names in messages: looking up what a person typed, listing, counting, and spelling flags."""

import difflib
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from utilities.errors import InputError, RunError

UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_FLAG = re.compile(r"(?<![\w/-])--([a-z]\w+)(?![\w-])( (?=-?\d))?")
_SHELL_COMMAND = re.compile(r"main\.py |\bprunelab [a-z]+ (\S+ )?--|pip install")


def suggestion(name: str, choices: Iterable[str], prefix: str = "") -> str:
    """Return a "Did you mean" sentence to append to a message, or "" if no choice is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean {prefix}{by_lower_case[matches[0]]}?" if matches else ""


def canonical(name: object, choices: Iterable[str], kind: str) -> str:
    """Return the choice that equals `name` in any letter case, or raise an InputError."""
    choices = list(choices)
    typed = str(name).strip()
    for choice in choices:
        if choice.lower() == typed.lower():
            return choice
    raise InputError(
        f"Unknown {kind} {typed!r}.{suggestion(typed, choices)} Choose from: {', '.join(choices)}."
    )


def printable(text: str) -> str:
    """Escape what could steer a terminal (control characters other than the line break), and the
    bytes of a file name that are not UTF-8.
    """
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1].replace("udc", "x"), text)


def listing(names: Sequence[str], most: int = 6) -> str:
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def with_keywords(message: str) -> str:
    """Turn `--n_steps 20` into `n_steps=20`, unless the message quotes a shell command."""
    if _SHELL_COMMAND.search(message):
        return message
    return _FLAG.sub(lambda flag: flag[1] + ("=" if flag[2] else ""), message)


@contextmanager
def naming_keywords() -> Iterator[None]:
    """Make the block's notices and errors name settings as a Python caller knows them."""

    def reworded(record: logging.LogRecord) -> bool:
        record.msg, record.args = with_keywords(record.getMessage()), ()
        return True

    (logger := logging.getLogger("prunelab")).addFilter(reworded)
    try:
        yield
    except (InputError, RunError) as error:
        error.args = (with_keywords(str(error)),)
        raise
    finally:
        logger.removeFilter(reworded)
