"""Choosing and describing the hardware."""

import logging
import os
import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from utilities import distributed
from utilities.cuda_support import why_cuda_fails, why_kernels_lack
from utilities.errors import InputError

logger = logging.getLogger("prunelab")

# Read before any run changes it, so that one run's `--threads` does not leak into the next.
DEFAULT_THREADS = torch.get_num_threads()


def select_device(name: str) -> torch.device:
    name = name.lower()
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"auto|cuda(?::(\d+))?", name)
    if match is None:
        raise InputError(f"Unknown --device {name!r}. Choose from: auto, cpu, cuda, cuda:N.")
    if match[1] and distributed.size() > 1:
        raise InputError(f"--device {name} would put all processes on one GPU. Pass --device cuda.")
    index = int(match[1] or distributed.local_rank())
    n_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index < n_gpus:
        # cuBLAS reads this when it starts, which may be a run earlier than the one that needs it.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        obstacle = why_kernels_lack(index)
    else:
        obstacle = None if n_gpus else why_cuda_fails()
    if name == "auto" and (obstacle or not n_gpus):
        if obstacle:
            logger.warning("This runs on the CPU. %s --device cpu hides this warning.", obstacle)
        return torch.device("cpu")
    if obstacle:
        raise InputError(f"--device {name} cannot be used. {obstacle} Or pass --device cpu.")
    if index >= n_gpus:
        raise InputError(
            f"--device {name} is not there: PyTorch sees {n_gpus} CUDA devices. "
            "Pass --device cpu, or check the driver and CUDA_VISIBLE_DEVICES."
        )
    torch.cuda.set_device(index)
    torch.cuda.init()
    forbid_tf32()
    return torch.device("cuda", index)


@contextmanager
def tf32_convolutions() -> Iterator[None]:
    """Let cuDNN round its inputs to 10 bits, which is fast, and harmless only in float training."""
    torch.backends.cudnn.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = False


def forbid_tf32() -> None:
    """Then float32 on a GPU is as exact as on a CPU."""
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")


def set_determinism(wanted: bool | None, device: torch.device) -> None:
    enabled = device.type == "cpu" if wanted is None else wanted
    # On a CPU, only MaxUnpool and `put_` are flagged. They vary only where an index recurs with
    # different values, which takes pooling windows that overlap, and several threads.
    mode = "warn" if device.type == "cpu" else "error"
    warnings.filterwarnings("ignore", "max_unpooling")
    # `use_deterministic_algorithms` sets the same flag, but imports the compiler to tell it too.
    torch.set_deterministic_debug_mode(mode if enabled else "default")
    # Nothing here reads uninitialised memory, and filling it would slow every allocation.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.deterministic = enabled
    torch.backends.cudnn.benchmark = not enabled


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu_info = Path("/proc/cpuinfo")
    text = cpu_info.read_text() if cpu_info.exists() else ""
    match = re.search(r"^model name\s*: (.+)$", text, re.MULTILINE)
    return match[1] if match else platform.processor() or platform.machine()


def peak_gpu_memory() -> int | None:
    """The most bytes that tensors have held on the current GPU; None if none is in use."""
    return torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else None
