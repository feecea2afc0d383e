"""When glibc hands freed memory back to the system. With another C library, nothing happens."""

import ctypes
import gc
import mmap
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

IS_GLIBC = platform.libc_ver()[0] == "glibc"
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h
SECONDS_BETWEEN_LOOKS = 0.05
LEAST_GROWTH = 2**28  # between two trims, since the pages that they free cost time to get back


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the system, which makes every step fault its
    activations in again. An allocator that the user has configured is left alone.

    This cannot be undone, so only a process of prunelab's own calls it.
    """
    is_configured = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if IS_GLIBC and not is_configured:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def trim() -> None:
    """Hand the holes in the heap back. After tensors of many sizes, they hold gigabytes."""
    if IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def return_freed_memory() -> None:
    gc.collect()  # An exporter's graph refers to itself, and to a copy of the model.
    trim()


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE if IS_GLIBC else 0


@contextmanager
def trimming_above(ceiling: float) -> Iterator[None]:
    """Inside the block, a thread trims the heap whenever the process grows past that many bytes."""
    has_ended = threading.Event()

    def watch() -> None:
        least = 0
        while not has_ended.wait(SECONDS_BETWEEN_LOOKS):
            least = min(least, resident := resident_bytes())
            if resident > max(ceiling, least + LEAST_GROWTH):
                trim()
                least = resident_bytes()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()
