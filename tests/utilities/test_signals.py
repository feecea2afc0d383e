import signal
import sys
import time

import pytest

from utilities.errors import Stopped
from utilities.signals import OutOfTime, handled, time_limit


class Finalized:
    def __init__(self, action):
        self.action = action

    def __del__(self):
        self.action()


def work():
    for _ in range(1000):
        time.sleep(0.01)


def work_after_finalizing(action):
    Finalized(action)
    work()


def test_a_time_limit_that_falls_into_a_finalizer_still_ends_its_block():
    with pytest.raises(OutOfTime), time_limit(0.1):
        work_after_finalizing(work)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_arrives_in_a_finalizer_still_stops(number):
    with pytest.raises(Stopped) as stop, handled():
        work_after_finalizing(lambda: signal.raise_signal(number))
    assert stop.value.signal_number == number


def test_another_error_in_a_finalizer_is_reported_as_usual(monkeypatch):
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", reported.append)
    with handled():
        Finalized(lambda: 1 / 0)
    assert [dropped.exc_type for dropped in reported] == [ZeroDivisionError]
    assert sys.unraisablehook == reported.append
