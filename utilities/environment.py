"""Switches for the whole process: the libraries' telemetry, and the C allocator."""

import os

# Each library reads its variable once, when it is imported.
TELEMETRY_SWITCHES = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_ERROR_REPORTING": "false",
    "NNCF_CI": "1",
}
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h


def turn_off_telemetry() -> None:
    """Keep the libraries from reporting to a network. A value that the user has set stays."""
    for name, value in TELEMETRY_SWITCHES.items():
        os.environ.setdefault(name, value)


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the system, which makes every step fault its
    activations in again. An allocator that the user has configured is left alone.

    This cannot be undone, so only a process of prunelab's own calls it.
    """
    import ctypes
    import platform

    is_configured = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_configured:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    """Hand the holes in glibc's heap back to the system. After many tensors they hold gigabytes."""
    import ctypes
    import gc

    gc.collect()  # An exporter's graph refers to itself, and to a copy of the model.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
