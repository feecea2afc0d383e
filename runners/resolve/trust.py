"""A stored run may be a stranger's, so it only gets to import a file that the user has named.

A mark in the cache says that the user has named a `FILE.py:FACTORY` or a plugin's file before.
"""

import contextlib
import shlex
from pathlib import Path

from models.loading.user_code import canonical_file_name, is_from_file
from utilities.data import cache
from utilities.errors import InputError
from utilities.files import hash_value
from utilities.store import Run


def remember(*names: str) -> None:
    """Mark those of the names that are files. If the cache fails, the user is asked again."""
    for name in names:
        if is_from_file(name):
            with contextlib.suppress(OSError):
                _mark(name).parent.mkdir(parents=True, exist_ok=True)
                _mark(name).touch()


def remember_plugins(plugins: list[str]) -> None:
    remember(*(f"{plugin}:plugin" for plugin in plugins))


def is_named_plugin(file: str) -> bool:
    return Path(file).is_file() and _mark(f"{file}:plugin").exists()


def refuse_unnamed_file(arch: str | None, run: Run, flag: str = "arch") -> None:
    """Refuse `arch`, the value of that flag in the run's record, if it is an unmarked file."""
    if arch and is_from_file(arch) and not _mark(arch, flag).exists():
        # The command has to name all the run's files, or it would be refused for the next one.
        named = {key: run.config()[key] for key in ("arch", "dataset")} | {flag: arch}
        flags = [f"--{k} {shlex.quote(v)}" for k, v in named.items() if is_from_file(v)]
        raise InputError(
            f"{run.name} would run the code in {arch}, which you have not named before. If you "
            f"trust it, name it once: evaluate --checkpoint {shlex.quote(str(run.path))} "
            f"{' '.join(flags)}"
        )


def _mark(arch: str, flag: str = "arch") -> Path:
    return cache.directory() / "named" / hash_value(canonical_file_name(arch, flag))
