"""Handing freed memory back to the system."""

import subprocess
import sys

import pytest

from utilities.heap import IS_GLIBC
from utilities.own_modules import ROOT

# Every thousandth block stays, so that the 500 MB of the others become holes in the heap.
LEAVING_HOLES = """
import sys, time
from utilities.heap import resident_bytes, trimming_above

start = resident_bytes()
blocks = [bytearray(b"x") * 50_000 for _ in range(10_000)][999::1000]
with trimming_above(start + float(sys.argv[1])):
    deadline = time.monotonic() + float(sys.argv[2])
    while resident_bytes() > start + 1e8 and time.monotonic() < deadline:
        time.sleep(0.01)
print(resident_bytes() - start)
"""


@pytest.mark.skipif(not IS_GLIBC, reason="Only glibc's heap is trimmed.")
@pytest.mark.parametrize(("room", "patience", "is_trimmed"), [(3e8, 60, True), (1e9, 0.3, False)])
def test_the_heap_is_trimmed_only_above_the_ceiling(room, patience, is_trimmed):
    command = [sys.executable, "-c", LEAVING_HOLES, str(room), str(patience)]
    growth = int(subprocess.check_output(command, cwd=ROOT))
    assert growth < 1e8 if is_trimmed else growth > 4e8
