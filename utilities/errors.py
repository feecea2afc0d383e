"""The errors that `main.py` turns into exit codes."""


class InputError(ValueError):
    """Bad settings or input (exit code 2). The message names the cause and the remedy.

    It is a ValueError so that a validator of the settings may raise it.
    """


class RunError(Exception):
    """A failure while running (exit code 1)."""


class Diverged(RunError):
    """The loss or the weights are not finite any more."""


class Stopped(BaseException):
    """A signal ended the run. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number
