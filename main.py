"""prunelab's command line. See `python main.py --help`."""

import logging
import signal
import sys
from collections.abc import Sequence

from models.loading.user_code import forgetting_data
from runners.commands.parsing import COMMANDS, DEFAULT_COMMAND
from utilities import signals
from utilities.errors import InputError, RunError, Stopped, memory_advice
from utilities.heap import keep_freed_memory
from utilities.names import canonical
from utilities.own_modules import resolve
from utilities.terminal.output import show_notices

logger = logging.getLogger("prunelab")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default that of the process, and return its exit code."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    show_notices()
    keep_freed_memory()
    try:
        with signals.handled(), forgetting_data():
            is_named = bool(arguments) and not arguments[0].startswith("-")
            command = (
                canonical(arguments.pop(0), COMMANDS, "command") if is_named else DEFAULT_COMMAND
            )
            module, _ = COMMANDS[command]
            resolve(f"runners.commands.{module}:{command}_command")(arguments)
    except InputError as error:
        logger.error("%s", error)
        return 2
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (RunError, OSError) as error:
        logger.error("%s", error)
        return 1
    except (MemoryError, RuntimeError) as error:
        if (advice := memory_advice(error)) is None:
            raise
        logger.error("%s", advice)
        return 1
    except Stopped as stop:
        name = signal.Signals(stop.signal_number).name
        logger.info("Stopped by %s. The same command goes on from the last checkpoint.", name)
        return 128 + stop.signal_number
    return 0


if __name__ == "__main__":
    sys.exit(main())
