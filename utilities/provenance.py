"""The code, packages and hardware that a run was made with."""

from __future__ import annotations

import contextlib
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
from typing import TYPE_CHECKING, Any

from utilities import distributed
from utilities.errors import InputError
from utilities.files import hash_value, sha256
from utilities.own_modules import ROOT, SOURCE_FOLDERS
from utilities.store import Run

if TYPE_CHECKING:
    import torch

logger = logging.getLogger("prunelab")

PACKAGES = ("torch", "torchvision", "numpy", "pillow", "scikit-learn", "safetensors")
SHOWN_LENGTH = 8  # of a hash of the code


def environment(device: torch.device, is_compiled: bool, kernels: str) -> dict[str, Any]:
    import torch

    from utilities.devices import device_name

    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": shlex.join(sys.argv),
        "code": code_version(),
        "packages": _package_versions() | {"cuda": torch.version.cuda},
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
    """Return a hash of the source, and in a clone the commit."""
    files = [ROOT / "main.py", *(p for f in SOURCE_FOLDERS for p in (ROOT / f).rglob("*.py"))]
    files += (ROOT / "models").rglob("*.[ch]")
    hashes = {path.relative_to(ROOT).as_posix(): _source_hash(path) for path in files}
    commit = _git("rev-parse", "HEAD")
    dirty = bool(_git("status", "--porcelain")) if commit else None
    return {"commit": commit, "dirty": dirty, "sha256": hash_value(hashes)}


def _source_hash(path: Path) -> str:
    """The hash is the same in a clone and in the wheel, whose imports have a prefix."""
    return sha256(path.read_bytes().replace(b"from prunelab.", b"from "))


@functools.cache
def _package_versions() -> dict[str, str | None]:
    versions = {name: metadata.version(name) for name in PACKAGES}
    return {"python": platform.python_version(), **versions}


def _git(*arguments: str) -> str | None:
    # An installed copy may lie inside someone else's repository.
    if not (ROOT / ".git").exists():
        return None
    try:
        command = ["git", "--no-optional-locks", "-C", str(ROOT), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def warn_of_other_code(run: Run) -> None:
    code = run.provenance()["code"]
    if code["sha256"] != code_version()["sha256"]:
        changed = ", with changes" if code["dirty"] else ""
        commit = f" (commit {code['commit'][:10]}{changed})" if code["commit"] else ""
        logger.warning("%s was made by other code%s.", run.name, commit)


def warn_of_other_conditions(began: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Warn if a resumed run will round differently. Both arguments come from `environment`."""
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


def training_code(run: Run) -> frozenset[str]:
    """Return the hashes of the code that trained the run, and a source that it found or trained."""
    with contextlib.suppress(InputError):  # a damaged source says nothing about this run
        if not run.config().get("checkpoint") and (source := _source_as_it_was(run)):
            return _own_code(run) | _own_code(source)
    return _own_code(run)


def input_code(run: Run) -> frozenset[str]:
    """Return the hashes of the code behind the runs that `--checkpoint` and `--teacher` named."""
    versions: frozenset[str] = frozenset()
    with contextlib.suppress(InputError):
        config = run.config()
        if config.get("checkpoint") and (source := _source_as_it_was(run)):
            versions |= training_code(source)
        if config.get("teacher") and (teacher := Run(run.store_path / config["teacher"])).started:
            versions |= training_code(teacher)
    return versions


def _source_as_it_was(run: Run) -> Run | None:
    """Find the source with the recorded weights. It may have been trained anew since."""
    record = run.provenance()["source"] or {}
    if "run" not in record:
        return None
    present = run.source_run()
    if present and present.result()["weights_sha256"] == record["weights_sha256"]:
        return present
    for earlier in map(Run, sorted(run.store_path.glob(f".replaced/*/{record['run']}"))):
        if earlier.finished and earlier.result()["weights_sha256"] == record["weights_sha256"]:
            return earlier
    return present  # a probe, for one, records the weights with its own head


def _own_code(run: Run) -> frozenset[str]:
    """Return the hashes of the code that began the run, and of any that resumed it."""
    provenance = run.provenance()
    return frozenset(start["code"]["sha256"] for start in (provenance, *provenance["resumes"]))
