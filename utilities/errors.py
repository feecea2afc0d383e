"""The errors that `main.py` turns into exit codes, and what to say about other errors."""

import sysconfig
import traceback
from pathlib import Path

from utilities.own_modules import ROOT, TOP_NAMES


class InputError(ValueError):
    """Bad settings or input (exit code 2). The message names the cause and the remedy.

    It is a ValueError so that a validator of the settings may raise it.
    """


class Unsuited(InputError):
    """The strategy cannot take this model with these settings, but its fallback may."""


class RunError(Exception):
    """A failure while running (exit code 1)."""


class Diverged(RunError):
    """The loss or the weights are not finite any more."""


class Stopped(BaseException):
    """A signal ended the run. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def memory_advice(error: BaseException) -> str | None:
    """Return what to tell the user if the error is a lack of memory, on a GPU or the host."""
    # PyTorch's CPU allocator raises a plain RuntimeError, also from inside a loader's worker.
    signs = ("can't allocate memory", "out of memory")
    is_torchs = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    if not (is_torchs or isinstance(error, MemoryError)):
        return None
    return (
        "The memory ran out. --chunk_size runs fewer images at a time with the same batches; a "
        "lower --batch_size, --image_size or --num_workers needs less too."
    )


def users_line(error: BaseException) -> str | None:
    """Name the innermost place in the user's own code, such as `line 7 of data.py`."""
    frames = traceback.extract_tb(error.__traceback__)
    places = [(frame.lineno, Path(frame.filename)) for frame in reversed(frames)]
    return next((f"line {n} of {file.name}" for n, file in places if _is_users(file)), None)


def _is_users(file: Path) -> bool:
    others = [Path(sysconfig.get_path("stdlib")), *(ROOT / name for name in TOP_NAMES)]
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return file.is_file() and not is_installed and not any(map(file.is_relative_to, others))
