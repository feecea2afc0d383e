"""Work on data files that is worth keeping: decoded images, unpacked parquet, content hashes.

An entry is named after the paths, sizes and times of the files it came from, so changed data never
meets an old entry. A damaged entry is rebuilt, and the whole directory may be deleted at any time.
"""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from utilities.errors import RunError
from utilities.files import hash_value, write_bytes

logger = logging.getLogger("prunelab")

Arrays = dict[str, NDArray[Any]]


def directory() -> Path:
    if chosen := os.environ.get("PRUNELAB_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "prunelab"


def key_for(purpose: str, files: Sequence[str | Path]) -> str:
    """Name the entry for work on these files as they are now."""
    digest, here = hashlib.sha256(), bytes(Path.cwd())
    for path in files:
        status = os.stat(path)
        times = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        digest.update(os.path.join(here, os.fsencode(path)) + times.encode())
    return f"{purpose}-{digest.hexdigest()[:24]}"


def load(key: str) -> tuple[Arrays, Any] | None:
    """Return the arrays and the note stored under `key`, if they are there and whole."""
    path = directory() / f"{key}.safetensors"
    if not os.path.exists(path):
        return None
    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata()
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
        if metadata["checksum"] == _checksum(arrays, metadata["note"]):
            return arrays, json.loads(metadata["note"])
    except (SafetensorError, OSError, KeyError, TypeError):
        pass
    logger.warning("The cache file %s is damaged; rebuilding it.", path)
    return None


def store(key: str, arrays: Arrays, note: Any = None) -> None:
    text = json.dumps(note)
    content = save(arrays, {"note": text, "checksum": _checksum(arrays, text)})
    try:
        directory().mkdir(parents=True, exist_ok=True)
        write_bytes(directory() / f"{key}.safetensors", content)
    except (OSError, RunError) as error:
        logger.warning("Going on without a data cache (PRUNELAB_CACHE moves it): %s", error)


def cached(key: str, compute: Callable[[], tuple[Arrays, Any]]) -> tuple[Arrays, Any]:
    """Return the arrays and the note under `key`. Compute and store them if they are missing."""
    if not (entry := load(key)):
        store(key, *(entry := compute()))
    return entry


def hash_arrays(*arrays: NDArray[np.generic]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _checksum(arrays: Arrays, note: str) -> str:
    return hash_value([note, {name: hash_arrays(array) for name, array in arrays.items()}])
