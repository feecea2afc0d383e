"""Choosing and describing the hardware."""

import logging
import os
import platform
import re
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from utilities import distributed
from utilities.errors import InputError

logger = logging.getLogger("prunelab")

# Read before any run changes it, so that one run's `--threads` does not leak into the next.
DEFAULT_THREADS = torch.get_num_threads()
# The oldest Linux driver that runs each major version of CUDA.
LEAST_DRIVER = {11: 450, 12: 525, 13: 580}
OLDER_BUILD = "PyTorch's cu126 build, which runs from compute capability 5.0 and driver 525 on"
QUERY_SECONDS = 20


def select_device(name: str) -> torch.device:
    """Return the device that `--device` names. A GPU is started, with exact float32."""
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
        obstacle = _why_kernels_lack(index)
    else:
        obstacle = None if n_gpus else _why_cuda_fails()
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
    # Without TF32, float32 is as exact on a GPU as on a CPU.
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    return torch.device("cuda", index)


def _why_cuda_fails() -> str | None:
    """Return why CUDA is not available, with the remedy, or None if there is no GPU to use."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # hidden on purpose
        return None
    found = _gpu_and_driver()
    if found is None and not torch.cuda.device_count():
        return None
    name, driver = found or ("NVIDIA GPU", None)
    problem = f"PyTorch {torch.__version__} cannot use this machine's {name}"
    if torch.version.cuda is None:
        return f"{problem}, as it was built without CUDA. Install a CUDA build."
    least = LEAST_DRIVER.get(int(torch.version.cuda.partition(".")[0]))
    if least is None or (driver and driver >= least):
        return f"{problem}. Check CUDA_VISIBLE_DEVICES, and the driver with nvidia-smi."
    return (
        f"{problem}: CUDA {torch.version.cuda} needs driver {least} or later"
        f"{f', and this is {driver}' if driver else ''}. Update it, or install {OLDER_BUILD}."
    )


def _why_kernels_lack(index: int) -> str | None:
    """Say if this build has no kernels for the GPU. CUDA would start, and then fail."""
    built = [
        (kind, divmod(int(number), 10))
        for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    ]
    if not built:  # as under ROCm
        return None
    own = torch.cuda.get_device_capability(index)
    # Machine code (`sm`) runs within its major version, and `compute` code on anything later.
    if any(level <= own and (kind == "compute" or level[0] == own[0]) for kind, level in built):
        return None
    least = min(level for _, level in built)
    problem = f"The {torch.cuda.get_device_name(index)} has compute capability {own[0]}.{own[1]}"
    if own < least:
        return (
            f"{problem}, and PyTorch {torch.__version__} needs {least[0]}.{least[1]} or more. "
            f"Install {OLDER_BUILD}."
        )
    return (
        f"{problem}, for which PyTorch {torch.__version__} has no kernels. Install a build for a "
        "later CUDA."
    )


def _gpu_and_driver() -> tuple[str, int] | None:
    """Ask for the first GPU's name and the driver's major version, which PyTorch does not tell."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=QUERY_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.match(r"(.+), (\d+)\.", answer.stdout)
    return (match[1], int(match[2])) if match else None


@contextmanager
def tf32_convolutions() -> Iterator[None]:
    """Let cuDNN round its inputs to 10 bits, which is fast, and harmless only in float training."""
    torch.backends.cudnn.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = False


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


def set_threads(n_threads: int | None) -> None:
    torch.set_num_threads(n_threads or DEFAULT_THREADS)


def timing_hardware() -> dict[str, Any]:
    """Describe what a latency is measured on, for a report."""
    return {"name": device_name(torch.device("cpu")), "threads": torch.get_num_threads()}


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu_info = Path("/proc/cpuinfo")
    text = cpu_info.read_text() if cpu_info.exists() else ""
    match = re.search(r"^model name\s*: (.+)$", text, re.MULTILINE)
    return match[1] if match else platform.processor() or platform.machine()


def has_exact_int8() -> bool:
    """Say whether ONNX Runtime multiplies int8 weights by uint8 activations without saturating.

    On x86 that takes VNNI, which also makes it fast.
    """
    features = torch.cpu.get_capabilities()
    is_x86 = "sse2" in features
    return not is_x86 or bool(features.get("avx512_vnni") or features.get("avx_vnni"))


def peak_gpu_memory() -> int | None:
    """Return the most bytes that tensors have held on the current GPU, if one is in use."""
    return torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else None
