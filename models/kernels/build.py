"""Building and loading the C kernels. Each kind, such as "sparse", is a folder here."""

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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from utilities.data import cache
from utilities.errors import InputError, RunError
from utilities.files import hash_value, sha256, write_bytes

logger = logging.getLogger("prunelab")

SOURCES = Path(__file__).parent
FLAGS = ("-O3", "-std=gnu11", "-fPIC", "-fno-strict-aliasing", "-Wno-psabi")
AVX2 = ("-mavx2", "-mfma", "-mtune=skylake")  # generic tuning splits unaligned loads
AVX512 = (*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
# The sparse library holds its kernels once for each of these, and chooses when it loads.
INSTRUCTION_SETS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        "avx2": AVX2,
        "avx_vnni": (*AVX2, "-mavxvnni"),
        "avx512": AVX512,
        "avx512_vnni": (*AVX512, "-mavx512vnni"),
    },
    "aarch64": {"i8mm": ("-march=armv8.2-a+i8mm",)},
}
CACHE_LINE = 64  # bytes
HOW_TO_INSTALL = (
    "Install one: `apt install gcc` on Debian or Ubuntu, `dnf install gcc` on Fedora, or "
    "`xcode-select --install` on macOS. The variable CC names another."
)


class NoCompiler(InputError):
    """The kernels cannot be built here."""


def processor_flags() -> tuple[str, ...]:
    """Follow PyTorch's choice of instructions, so that ATEN_CPU_CAPABILITY=avx2 limits both."""
    return {"AVX512": AVX512, "AVX2": AVX2}.get(torch.backends.cpu.get_cpu_capability(), ())


def build_name(kind: str, flags: Sequence[str]) -> str:
    """The name differs between versions, compilers and processors, which may share one cache."""
    texts = [
        path.read_text()
        for path in (SOURCES / "vectors.h", *sorted(SOURCES.glob(f"{kind}/*.[ch]")))
    ]
    facts = [texts, FLAGS, INSTRUCTION_SETS, list(flags), platform.machine(), os.environ.get("CC")]
    return f"{kind}-{hash_value(facts)[:16]}"


def sparse_library() -> Path:
    """Return the library that ONNX Runtime loads. It runs on any processor of this family."""
    return library("sparse", (), cache.directory())


def load(kind: str, flags: Sequence[str] = ()) -> ctypes.CDLL:
    path = library(kind, flags, cache.directory())
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise InputError(
            f"The {kind} kernels do not load ({error}). Name another folder in PRUNELAB_CACHE."
        ) from None


def library(kind: str, flags: Sequence[str], folder: Path) -> Path:
    """Find the library in the folder, or build it there."""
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
    found = compiler or os.environ.get("CC") or next(filter(shutil.which, ("gcc", "clang")), "cc")
    command = shlex.split(found)
    if not shutil.which(command[0]):
        raise NoCompiler(
            f"The {kind} kernels need a C compiler, and {found} is missing. {HOW_TO_INSTALL}"
        )
    logger.info("Building the %s kernels, once.", kind)
    command += [*FLAGS, *flags]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "kernels.so")
        linking: list[str | Path] = [*command, "-shared", "-o", output]
        try:
            if kind == "sparse":
                _output_of(*linking, *sparse_objects(command, Path(folder)))
            else:
                try:  # With OpenMP, the library shares the threads that PyTorch has started.
                    _output_of(*linking, SOURCES / kind / "run.c", "-lm", "-fopenmp")
                except subprocess.CalledProcessError:  # Apple's compiler has no OpenMP.
                    _output_of(*linking, SOURCES / kind / "run.c", "-lm")
        except subprocess.CalledProcessError as error:
            cause = next((x for x in error.stderr.splitlines() if "error" in x), error.stderr)
            raise NoCompiler(
                f"{found} cannot build the {kind} kernels ({cause.strip()}). They need GCC 11 or "
                f"Clang 12 or later, with the C library's headers. {HOW_TO_INSTALL}"
            ) from None
        return output.read_bytes()


def sparse_objects(command: Sequence[str], folder: Path) -> list[Path]:
    """Compile the parts of the sparse library side by side."""
    family = _output_of(*command, "-dumpmachine").partition("-")[0]
    parts = {path.stem: [str(path)] for path in sorted(SOURCES.glob("sparse/*.c"))}
    kernels = parts.pop("kernels")
    for name, flags in {"plain": (), **INSTRUCTION_SETS.get(family, {})}.items():
        parts[name] = [*kernels, f"-DINSTRUCTIONS={name}", *flags]

    def compile_part(name: str) -> Path:
        path = folder / f"{name}.o"
        _output_of(*command, "-fvisibility=hidden", "-c", *parts[name], "-o", path)
        return path

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(compile_part, parts))


def _output_of(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def aligned(n_bytes: int) -> NDArray[np.uint8]:
    """Return unset memory that begins at a cache line."""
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
