"""The code, packages and hardware that a run was made with."""

import functools
import logging
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from utilities import distributed
from utilities.devices import device_name
from utilities.files import hash_value, sha256
from utilities.own_modules import ROOT, SOURCE_FOLDERS

logger = logging.getLogger("prunelab")

PACKAGES = ("torch", "torchvision", "numpy", "pillow", "scikit-learn", "safetensors")


def environment(device: torch.device, is_compiled: bool, kernels: str) -> dict[str, Any]:
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": shlex.join(sys.argv),
        "code": code_version(),
        "packages": _package_versions(),
        "hardware": {
            "device": device.type,
            "device_name": device_name(device),
            "cpu_capability": torch.backends.cpu.get_cpu_capability(),
            "cpu_count": os.cpu_count(),
            "platform": platform.platform(),
            "host": platform.node(),
        },
        "threads": torch.get_num_threads(),
        "processes": distributed.size(),
        "compiled": is_compiled,
        "kernels": kernels,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }


@functools.cache
def code_version() -> dict[str, Any]:
    """The commit where there is a clone, and a hash of the source that needs none."""
    files = [ROOT / "main.py", *(p for f in SOURCE_FOLDERS for p in (ROOT / f).rglob("*.py"))]
    files += (ROOT / "models").rglob("*.[ch]")
    hashes = {path.relative_to(ROOT).as_posix(): _source_hash(path) for path in files}
    commit = _git("rev-parse", "HEAD")
    dirty = bool(_git("status", "--porcelain")) if commit else None
    return {"commit": commit, "dirty": dirty, "sha256": hash_value(hashes)}


def _source_hash(path: Path) -> str:
    """The same in a clone and in the wheel, whose imports have a prefix."""
    return sha256(path.read_bytes().replace(b"from prunelab.", b"from "))


@functools.cache
def _package_versions() -> dict[str, str | None]:
    versions = {name: metadata.version(name) for name in PACKAGES}
    return {"python": platform.python_version(), **versions, "cuda": torch.version.cuda}


def _git(*arguments: str) -> str | None:
    # An installed copy may lie inside someone else's repository.
    if not (ROOT / ".git").exists():
        return None
    try:
        command = ["git", "--no-optional-locks", "-C", str(ROOT), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def warn_of_other_conditions(began: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Both are records of `environment`."""
    for key in ("processes", "compiled", "kernels"):
        if began.get(key, now[key]) != now[key]:
            logger.warning(
                "It began with %s = %s, so it will not end exactly as an unbroken run.",
                key,
                began[key],
            )
    if (first := _processor(began["hardware"])) != (second := _processor(now["hardware"])):
        logger.warning(
            "It began on %s and goes on on %s, which rounds differently. Its bits will differ "
            "from those of an unbroken run.",
            first,
            second,
        )


def _processor(hardware: Mapping[str, Any]) -> str:
    instructions = f", {hardware['cpu_capability']}" if hardware["device"] == "cpu" else ""
    return f"{hardware['device']} ({hardware['device_name']}{instructions})"
