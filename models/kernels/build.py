"""Building and loading the C kernels. Each kind, "sparse" or "training", is a folder here."""

import ctypes
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from utilities.data import cache
from utilities.errors import InputError, RunError
from utilities.files import hash_value, sha256, write_bytes

logger = logging.getLogger("prunelab")

SOURCES = Path(__file__).parent
FLAGS = ("-O3", "-std=gnu11", "-shared", "-fPIC", "-fno-strict-aliasing", "-Wno-psabi")
AVX2 = ("-mavx2", "-mfma", "-mtune=skylake")  # generic tuning splits unaligned loads
AVX512 = (*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
CACHE_LINE = 64  # bytes
HOW_TO_INSTALL = (
    "Install one: `apt install gcc` on Debian or Ubuntu, `dnf install gcc` on Fedora, or "
    "`xcode-select --install` on macOS. The variable CC names another."
)


class NoCompiler(InputError):
    """The kernels cannot be built here."""


def processor_flags() -> tuple[str, ...]:
    """For the instructions that PyTorch uses, so that ATEN_CPU_CAPABILITY=avx2 limits both."""
    level, has = torch.backends.cpu.get_cpu_capability(), torch.cpu.get_capabilities().get
    if level == "AVX512":
        return (*AVX512, "-mavx512vnni") if has("avx512_vnni") else AVX512
    if level == "AVX2":
        return (*AVX2, "-mavxvnni") if has("avx_vnni") and not has("avx512_f") else AVX2
    return ("-march=armv8.2-a+i8mm",) if has("i8mm") else ()


def build_name(kind: str, flags: Sequence[str]) -> str:
    """The name differs between versions, compilers and processors, which may share one cache."""
    texts = [
        path.read_text()
        for path in (SOURCES / "vectors.h", *sorted(SOURCES.glob(f"{kind}/*.[ch]")))
    ]
    facts = [texts, FLAGS, list(flags), platform.machine(), os.environ.get("CC")]
    return f"{kind}-{hash_value(facts)[:16]}"


def load(kind: str, flags: Sequence[str]) -> ctypes.CDLL:
    path = library(kind, flags, cache.directory())
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise InputError(
            f"The {kind} kernels do not load ({error}). Name another folder in PRUNELAB_CACHE."
        ) from None


def library(kind: str, flags: Sequence[str], folder: Path) -> Path:
    """Finds the library in the folder, or builds it there."""
    name = build_name(kind, flags)

    def path_of(content: bytes) -> Path:
        # Loading a damaged library can kill the process, so its name holds its checksum.
        return folder / f"{name}-{sha256(content)[:16]}.so"

    try:
        for path in sorted(folder.glob(f"{name}-*.so")):
            if path == path_of(path.read_bytes()):
                return path
        content = compiled(kind, flags)
        folder.mkdir(parents=True, exist_ok=True)
        write_bytes(path_of(content), content)
    except (OSError, RunError) as error:
        raise InputError(
            f"The {kind} kernels need a cache folder ({error}). Name one in PRUNELAB_CACHE."
        ) from None
    return path_of(content)


def compiled(kind: str, flags: Sequence[str], compiler: str | None = None) -> bytes:
    """With OpenMP, the library shares the pool of threads that PyTorch has loaded."""
    found = compiler or os.environ.get("CC") or next(filter(shutil.which, ("gcc", "clang")), "cc")
    command = shlex.split(found)
    if not shutil.which(command[0]):
        raise NoCompiler(
            f"The {kind} kernels need a C compiler, and {found} is missing. {HOW_TO_INSTALL}"
        )
    logger.info("Building the %s kernels for this processor, once.", kind)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "kernels.so")
        command += [*FLAGS, *flags, "-o", str(output), str(SOURCES / kind / "run.c"), "-lm"]
        for threads in (["-fopenmp"], []):  # Apple's compiler has no OpenMP
            process = subprocess.run([*command, *threads], capture_output=True, text=True)
            if process.returncode == 0:
                return output.read_bytes()
    cause = next((line for line in process.stderr.splitlines() if "error" in line), process.stderr)
    raise NoCompiler(
        f"{found} cannot build the {kind} kernels ({cause.strip()}). They need GCC 11 or Clang 12 "
        f"or later, with the C library's headers. {HOW_TO_INSTALL}"
    )


def aligned(n_bytes: int) -> NDArray[np.uint8]:
    """Returns unset memory that begins at a cache line."""
    memory = np.empty(n_bytes + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + n_bytes]


class Scratch(threading.local):
    """Memory for a kernel's call. Each calling thread has its own, which all its calls share, so
    that it stays in the processor's cache.
    """

    size = -1

    def address(self, n_bytes: int) -> int:
        if self.size < n_bytes:
            self.size, self.memory = n_bytes, aligned(n_bytes)
            self.memory.fill(0)
            self.start: int = self.memory.ctypes.data
        return self.start
