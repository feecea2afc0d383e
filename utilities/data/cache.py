"""Work on data files that is worth keeping: decoded images, unpacked parquet, content hashes.

An entry is named after the paths, sizes and times of the files it came from, so changed data never
meets an old entry. A damaged entry is rebuilt, and the whole directory may be deleted at any time.
"""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from utilities.data.raw import Integers, hash_arrays
from utilities.errors import RunError
from utilities.files import atomic_file, hash_value, write_bytes

logger = logging.getLogger("prunelab")

Arrays = dict[str, NDArray[Any]]


def directory() -> Path:
    if chosen := os.environ.get("PRUNELAB_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "prunelab"


def key_for(purpose: str, files: Sequence[Path]) -> str:
    digest, here = hashlib.sha256(), bytes(Path.cwd())
    for path in files:
        status = os.stat(path)
        times = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        digest.update(os.path.join(here, bytes(path)) + times.encode())
    return f"{purpose}-{digest.hexdigest()[:24]}"


def load(key: str) -> tuple[Arrays, Any] | None:
    """The arrays and the note stored under `key`, if they are there and whole."""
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


def unpacked(
    files: Sequence[Path], rows: Callable[[], Iterator[tuple[bytes, str, int]]]
) -> tuple[list[tuple[Path, int, int]], Integers]:
    """Copy encoded images end to end into one file; their places in it, and their labels."""
    key = key_for("unpacked", files)
    path = directory() / f"{key}.bin"
    entry = load(key)
    if entry and path.exists() and entry[1] == key_for("copy", [path]):
        index = entry[0]["index"]
    else:
        logger.info("Unpacking the images into %s, once. PRUNELAB_CACHE moves it.", path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as file:
            places = [(file.tell(), file.write(content), label) for content, _, label in rows()]
        index = np.array(places, dtype=np.int64).reshape(-1, 3)
        store(key, {"index": index}, key_for("copy", [path]))
    return [(path, offset, length) for offset, length, _ in index.tolist()], index[:, 2].copy()


def _checksum(arrays: Arrays, note: str) -> str:
    return hash_value([note, {name: hash_arrays(array) for name, array in arrays.items()}])
