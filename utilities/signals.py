"""Stopping work, on a signal or at a time limit: at once, or where a checkpoint can be taken."""

import _thread
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import TypeVar

from utilities.errors import Stopped

T = TypeVar("T")

# What `time_limit` pretends to receive. SIGALRM may be the caller's, while this one is seldom used.
TIME_UP = signal.SIGURG
RESEND_SECONDS = 0.05


@dataclass
class _State:
    postponing: bool = False
    received: int | None = None


_state = _State()


def _on_signal(number: int, _frame: FrameType | None) -> None:
    if not _state.postponing or (number == signal.SIGINT and _state.received is not None):
        raise Stopped(number)
    # Schedulers send SIGTERM along with a signal that says more, such as "requeue".
    if _state.received in (None, TIME_UP) or (
        _state.received == signal.SIGTERM and number != TIME_UP
    ):
        _state.received = number


@contextmanager
def handled(numbers: Iterable[int] = (signal.SIGINT, signal.SIGTERM)) -> Iterator[None]:
    """Turn these signals into `Stopped`."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    report = sys.unraisablehook

    def resend(dropped: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception in a finalizer or a garbage collector's callback."""
        if isinstance(stop := dropped.exc_value, Stopped):
            threading.Timer(RESEND_SECONDS, _thread.interrupt_main, [stop.signal_number]).start()
        else:
            report(dropped)

    previous = {n: signal.signal(n, _on_signal) for n in numbers}
    sys.unraisablehook = resend
    try:
        yield
    finally:
        sys.unraisablehook = report
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def postponed() -> Iterator[None]:
    """Hold signals back until the block ends. Only a further Ctrl-C stops at once."""
    _state.postponing = True
    try:
        yield
    finally:
        _state.postponing = False
        received, _state.received = _state.received, None
    if received is not None:
        raise Stopped(received)


def held_back() -> int:
    """Return the signal that is waiting for the end of a `postponed` block, or 0."""
    return _state.received or 0


class OutOfTime(Exception):
    """A `time_limit` has ended its block."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """End the block as a signal would, so that a training keeps its checkpoint. Only the main
    thread can be interrupted.
    """
    timer = threading.Timer(seconds, _thread.interrupt_main, [TIME_UP])
    try:
        with handled([TIME_UP]):
            try:
                if threading.current_thread() is threading.main_thread():
                    timer.start()
                yield
            finally:
                timer.cancel()
    except Stopped as stop:
        if stop.signal_number != TIME_UP:
            raise
        raise OutOfTime from None


def within(seconds: float, action: Callable[[], T]) -> T:
    """Return the action's result, or raise TimeoutError and leave the action behind. It runs in
    a daemon thread, because an executor's thread would delay the exit.
    """
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(seconds)
    if not future.done():
        raise TimeoutError(f"no answer in {seconds:g} s")
    return future.result()
