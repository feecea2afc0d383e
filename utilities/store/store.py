"""The directory that holds runs, and a stand-in for it that writes nothing."""

import glob
import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from utilities.errors import InputError
from utilities.files import expanded_path
from utilities.names import listing, suggestion
from utilities.store.run import MemoryRun, Run

logger = logging.getLogger("prunelab")

SHORTEST_ID = 4
# Long enough to outlast the moment in which `is_running` holds a lock.
LOCK_PATIENCE_SECONDS = 1.0


class Busy(InputError):
    """Another process holds the lock."""


class Store:
    is_stored = True

    def __init__(self, path: str | Path) -> None:
        self.path = expanded_path(path)

    def run(self, name: str) -> Run:
        return Run(self.path / name)

    def runs(self, prefix: str = "") -> list[Run]:
        runs = map(Run, sorted(self.path.glob(f"{glob.escape(prefix)}*")))
        return [run for run in runs if run.started]

    def run_of(self, result: dict[str, Any]) -> Run:
        return Run(Path(result["run_dir"]))

    def find(self, reference: str) -> Run:
        """Find a run by its directory, its name, or the first characters of its hash."""
        for run in (Run(expanded_path(reference)), self.run(reference)):
            if run.started:
                return run
        names = [run.name for run in self.runs()]
        matches = [name for name in names if name.rpartition("-")[2].startswith(reference.lower())]
        if len(reference) < SHORTEST_ID or not matches:
            raise InputError(
                f"{reference} is neither a file nor a run, here or in {self.path}."
                f"{suggestion(reference, names)} The `runs` command lists a store."
            )
        if len(matches) > 1:
            raise InputError(f"{reference} fits several runs: {listing(matches)}. Give more of it.")
        return self.run(matches[0])

    @contextmanager
    def locked(self, run: Run, wait: bool = False) -> Iterator[None]:
        """Keep other processes off the run. The system frees the lock of one that has died."""
        try:
            self._lock_path(run).parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self._lock_path(run))
            try:
                lock.acquire(timeout=LOCK_PATIENCE_SECONDS)
            except Timeout:
                if not wait:
                    raise Busy(
                        f"Another process is working on {run.path}. Wait for it, or stop it and "
                        "run this command again."
                    ) from None
                logger.info("Waiting for the process that is working on %s.", run.name)
                lock.acquire()
        except OSError as error:
            raise InputError(
                f"Cannot write to the store {self.path} ({error.strerror}). Pass another --out_dir."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def is_running(self, run: Run) -> bool:
        if not self._lock_path(run).exists():
            return False
        try:
            with FileLock(self._lock_path(run), timeout=0):
                return False
        except OSError as error:
            return isinstance(error, Timeout)

    def set_aside(self, run: Run) -> Path:
        """Move a run out of the store's sight without deleting it."""
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        target = self.path / ".replaced" / stamp / run.name
        target.parent.mkdir(parents=True)
        return run.path.replace(target)

    def _lock_path(self, run: Run) -> Path:
        return self.path / ".locks" / f"{run.name}.lock"


class MemoryStore(Store):
    """A call from Python without an `out_dir` keeps its runs here."""

    is_stored = False

    def __init__(self) -> None:
        self._runs: dict[str, MemoryRun] = {}

    def run(self, name: str) -> Run:
        return self._runs.setdefault(name, MemoryRun(name))

    def runs(self, prefix: str = "") -> list[Run]:
        return [run for name, run in self._runs.items() if name.startswith(prefix) and run.started]

    def run_of(self, result: dict[str, Any]) -> Run:
        return next(run for run in self.runs() if run.config() == result["config"])

    @contextmanager
    def locked(self, run: Run, wait: bool = False) -> Iterator[None]:
        yield
