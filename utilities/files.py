"""Paths as people type them, atomic writes, strict JSON and content hashes."""

import hashlib
import json
import math
import os
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from utilities.errors import InputError, RunError

PARTIAL_SUFFIX = ".partial"


def expanded_path(text: str | Path) -> Path:
    """Expand the `~` in a path that a person gave. A shell leaves it alone in `--flag=~/x`."""
    if "\0" in str(text):
        raise InputError(f"The path {str(text)!r} holds a NUL character. Remove it.")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        user = Path(text).parts[0]
        raise InputError(
            f"{user} is nobody's home directory. For a folder of that name, write ./{text}."
        ) from None


@contextmanager
def reading_input() -> Iterator[None]:
    """Turn a failure to read one of the user's files into an InputError."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Open a file that appears at `path` whole, or not at all."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise RunError(f"Could not write {path}: {error.strerror or error}.") from error
    finally:
        if partial.exists():
            partial.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_file(path) as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def to_json(value: Any, indent: int | None = None) -> str:
    """Return strict JSON, in which a number that is not finite becomes null."""
    return json.dumps(_without_non_finite(value), indent=indent, allow_nan=False)


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def _without_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def hash_value(value: Any) -> str:
    """Hash JSON-like data, whatever the order of its keys."""
    return sha256(json.dumps(value, sort_keys=True, allow_nan=False).encode())


class Spilled:
    """Bytes that wait in a temporary file without a name, which ends with this object."""

    def __init__(self, content: bytes) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.write(content)

    def __bytes__(self) -> bytes:
        self._file.seek(0)
        return self._file.read()

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(self),)


def spilled(content: bytes) -> bytes | Spilled:
    """Move large content out of the memory. `bytes` brings it back."""
    return Spilled(content) if len(content) > 2**24 else content
