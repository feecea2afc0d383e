"""Messages name settings as flags. A caller from Python knows them as keywords."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from utilities.errors import InputError, RunError

_FLAG = re.compile(r"(?<![\w/-])--([a-z]\w+)(?![\w-])( (?=-?\d))?")
_SHELL_COMMAND = re.compile(r"main\.py |\bprunelab [a-z]+ (\S+ )?--|pip install")


def with_keywords(message: str) -> str:
    """Turn `--n_steps 20` into `n_steps=20`, unless the message quotes a shell command."""
    if _SHELL_COMMAND.search(message):
        return message
    return _FLAG.sub(lambda flag: flag[1] + ("=" if flag[2] else ""), message)


@contextmanager
def naming_keywords() -> Iterator[None]:
    """Apply `with_keywords` to the notices and errors of the block."""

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
