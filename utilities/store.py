"""Runs on disk: one run's directory with its files, and the store that holds many.

A call from Python without an `out_dir` uses the stand-ins for both, which write nothing.
"""

from __future__ import annotations

import contextlib
import glob
import io
import itertools
import json
import logging
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import yaml
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from utilities import distributed
from utilities.errors import InputError, RunError
from utilities.files import (
    PARTIAL_SUFFIX,
    Spilled,
    atomic_file,
    expanded_path,
    sha256,
    spilled,
    to_json,
    write_bytes,
    write_json,
)
from utilities.names import listing, suggestion
from utilities.schedules import RateHistory
from utilities.settings.reading import to_yaml
from utilities.snapshots import Snapshot
from utilities.tensors import Weights, deserialise, serialise

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger("prunelab")

FORMAT_VERSION = 1

CONFIG = "config.yaml"
PROVENANCE = "provenance.json"
METRICS = "metrics.jsonl"
DESCRIPTION = "description.json"
MODEL = "model.safetensors"
MASKS = "masks.safetensors"
RATES = "rates.safetensors"
RESULT = "result.json"
IMAGE_SPLITS = "image_splits.json"
TEACHER_LOGITS = "teacher_logits.safetensors"
VARIANTS = {"ema.safetensors": "ema", "best.safetensors": "best"}
# The newest three, so that a damaged one is not the end of the run.
CHECKPOINTS = ("checkpoint.pt", "checkpoint.1.pt", "checkpoint.2.pt")
DAMAGED = ".damaged"

_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
T = TypeVar("T")

SHORTEST_ID = 4
# Long enough to outlast the moment in which `is_running` holds a lock.
LOCK_PATIENCE_SECONDS = 1.0


class Run:
    is_stored = True

    def __init__(self, path: Path, variant: str | None = None) -> None:
        """With a `variant`, the run stands for those weights instead of its final ones."""
        self.path, self.variant = path, variant
        self.checkpoints = [path / name for name in CHECKPOINTS]

    @property
    def name(self) -> str:
        return self.path.resolve().name

    @property
    def store_path(self) -> Path:
        return self.path.resolve().parent

    @property
    def started(self) -> bool:
        return self._has(PROVENANCE)

    @property
    def finished(self) -> bool:
        return self._has(RESULT)

    def owns(self, name: str) -> bool:
        """Tell whether the run has a file of this name, or may still write one."""
        fixed = (CONFIG, PROVENANCE, METRICS, DESCRIPTION, MODEL, MASKS, RATES, RESULT, *VARIANTS)
        others = (TEACHER_LOGITS, "initial.safetensors", "epoch-*.safetensors", "checkpoint*.pt*")
        names = (*fixed, IMAGE_SPLITS, *others)
        return self.started and any(fnmatch(name.lower(), own) for own in names)

    def provenance(self) -> dict[str, Any]:
        provenance = self._read(PROVENANCE, _json_object)
        if (version := provenance.get("format_version")) != FORMAT_VERSION:
            raise InputError(
                f"{self.path} has run format {version}, and this prunelab reads format "
                f"{FORMAT_VERSION}. Update prunelab."
            )
        return {"kernels": "pytorch"} | provenance  # a run that names none had no others

    def unseeded_identity(self) -> dict[str, Any]:
        """Return what determines the weights, apart from seeds. Replicates share it."""
        identity: dict[str, Any] = self.provenance()["recipe"]
        if self.variant is None:
            return identity
        measuring = {k: self.config()[k] for k in ("ema_decay", "test_interval", "test_duplicates")}
        settings = identity["settings"] | {"weights": self.variant, **measuring}
        return identity | {"settings": settings}

    def config(self) -> dict[str, Any]:
        return self._read(CONFIG, lambda content: dict(yaml.load(content, _YAML_LOADER)))

    def data_dir(self) -> str | None:
        """Return the place of the run's data, if it is still in a recorded one."""
        # A relative path is lost in another directory, and an absolute one on another machine.
        places = (self.provenance()["data"]["directory"], self.config()["data_dir"])
        return next((place for place in places if place and Path(place).is_dir()), None)

    def source_run(self) -> Run | None:
        """Return the run that this one started from, if it is in the same store."""
        name = (self.provenance()["source"] or {}).get("run")
        source = name and Run(self.store_path / name)
        return source if source and source.finished else None

    def chain(self) -> Iterator[Run]:
        """Yield this run, its source, that one's source and so on, as far as the store has them."""
        run: Run | None = self
        seen = set()  # an edited record could be its own source
        while run and run.name not in seen:
            yield run
            seen.add(run.name)
            run = run.source_run()

    def description(self) -> dict[str, Any]:
        return self._read(DESCRIPTION, _json_object)

    def image_splits(self) -> dict[str, list[str]] | None:
        """Return the splits of each image by its hash, if the run has recorded a folder's."""
        return self._read(IMAGE_SPLITS, _json_object) if self._has(IMAGE_SPLITS) else None

    def snapshots(self) -> list[Snapshot]:
        if not self._has(METRICS):
            return []
        return self._read(METRICS, lambda content: list(map(_json_object, content.splitlines())))

    def result(self) -> dict[str, Any]:
        # The store may have moved since the run finished.
        return self._read(RESULT, _json_object) | {"run_dir": str(self.path.absolute())}

    def weights(self) -> Weights:
        result = self.result()
        recorded = (result[self.variant] if self.variant else result)["weights_sha256"]

        def checked(content: bytes) -> Weights:
            if sha256(content) != recorded:
                raise ValueError(f"its hash is not the one in {RESULT}")
            return deserialise(content)

        return self._read(f"{self.variant}.safetensors" if self.variant else MODEL, checked)

    def epoch_weights_path(self, epoch: int) -> Path:
        return self.path / (f"epoch-{epoch}.safetensors" if epoch else "initial.safetensors")

    def has_epoch_weights(self, epoch: int) -> bool:
        return self._has(self.epoch_weights_path(epoch).name)

    def epoch_weights(self, epoch: int) -> Weights:
        return self._read(self.epoch_weights_path(epoch).name, deserialise)

    def masks(self) -> Weights:
        """A mask is True where a weight is kept. A model that was never pruned has none."""
        return self._read(MASKS, deserialise)

    def stage_rates(self) -> dict[str, list[float]]:
        """Return the rate of every step that this run took, by stage."""
        tensors = self._read(RATES, deserialise)
        keys = sorted(key for key in tensors if key.startswith("stages/"))
        return {key.split("/", 2)[2]: tensors[key].tolist() for key in keys}

    def history(self) -> RateHistory | None:
        """Return the rates of the training from scratch, in this run or in one before it."""
        tensors = self._read(RATES, deserialise)
        if "training/rates" not in tensors:
            return None
        return RateHistory(
            tuple(tensors["training/rates"].tolist()),
            int(tensors["training/n_epochs"]),
            int(tensors["training/n_epochs_warmup"]),
        )

    def start(
        self, config: dict[str, Any], description: dict[str, Any], provenance: dict[str, Any]
    ) -> None:
        self._write(CONFIG, to_yaml(config).encode())
        self.write_description(description)
        self.write_provenance(provenance)

    def write_description(self, description: dict[str, Any]) -> None:
        self._write_json(DESCRIPTION, description)

    def write_provenance(self, provenance: dict[str, Any]) -> None:
        self._write_json(PROVENANCE, {"format_version": FORMAT_VERSION, **provenance})

    def write_image_splits(self, splits: Mapping[str, list[str]]) -> None:
        self._write(IMAGE_SPLITS, to_json(splits).encode())

    @distributed.only_on_main
    def write_epoch_weights(self, epoch: int, weights: Mapping[str, Tensor]) -> None:
        self._write(self.epoch_weights_path(epoch).name, serialise(weights))

    def write_variant(self, variant: str, weights: Mapping[str, Tensor]) -> str:
        """Write the best or the averaged weights, and return the file's hash."""
        content = serialise(weights)
        self._write(f"{variant}.safetensors", content)
        return sha256(content)

    @distributed.only_on_main
    def write_snapshots(self, snapshots: Sequence[Snapshot]) -> None:
        self._write(METRICS, "".join(f"{to_json(s)}\n" for s in snapshots).encode())

    @distributed.only_on_main
    def save_checkpoint(self, state: dict[str, Any]) -> None:
        import torch

        if not self.is_stored:
            return
        # Through memory, since torch.save reports a full disk as an obscure RuntimeError.
        torch.save(state, content := io.BytesIO())
        for older, newer in itertools.pairwise(reversed(self.checkpoints)):
            if newer.exists():
                newer.replace(older)
        with atomic_file(self.checkpoints[0]) as file:
            file.write(content.getbuffer())

    def load_checkpoint(self) -> dict[str, Any] | None:
        """A file that cannot be read at all is an error, since it may well be whole."""
        for path in (path for path in self.checkpoints if self._has(path.name)):
            if state := _checkpoint_if_whole(path.read_bytes()):
                return state
            logger.warning("%s is damaged, so the run goes on from an earlier point.", path)
            path.replace(path.with_suffix(DAMAGED))
        return None

    def note_export(self, report: Mapping[str, Any]) -> None:
        """Keep a file's size and latency for reports. A read-only store goes without."""
        if self.is_stored and not self.variant:
            with contextlib.suppress(OSError, RunError):
                (path := self._export_note(report["format"])).parent.mkdir(exist_ok=True)
                write_json(path, {key: report[key] for key in ("bytes", "source", "latency")})

    def noted_export(self, format_name: str) -> dict[str, Any] | None:
        """Return what the last export in this format measured."""
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads(self._export_note(format_name).read_bytes()))
        return None

    def _export_note(self, format_name: str) -> Path:
        """The note lies beside the runs, since a finished run's directory never changes."""
        return self.store_path / ".exports" / f"{self.name}.{format_name}.json"

    def spill(self) -> None:
        """Move large files out of the memory, if the run holds any there."""

    def after_failure(self) -> str:
        return f"The last good checkpoint stays in {self.path}. " if self.is_stored else ""

    @distributed.only_on_main
    def write_rates(
        self, stages: Mapping[str, Sequence[float]], history: RateHistory | None
    ) -> None:
        import torch

        tensors = {
            f"stages/{number:04}/{name}": torch.tensor(rates, dtype=torch.float64)
            for number, (name, rates) in enumerate(stages.items())
        }
        if history is not None:
            tensors["training/rates"] = torch.tensor(history.rates, dtype=torch.float64)
            tensors["training/n_epochs"] = torch.tensor(history.n_epochs)
            tensors["training/n_epochs_warmup"] = torch.tensor(history.n_epochs_warmup)
        self._write(RATES, serialise(tensors))

    @distributed.only_on_main
    def finish(
        self, weights: Mapping[str, Tensor], masks: Mapping[str, Tensor], summary: dict[str, Any]
    ) -> None:
        content = serialise(weights)
        self._write(MODEL, content)
        self._write(MASKS, serialise(masks))
        head = {"run_dir": str(self.path.absolute()), "config": self.config()}
        # Last, since its presence marks the run as finished.
        self._write_json(RESULT, head | {"weights_sha256": sha256(content)} | summary)
        if self.is_stored:
            damaged = [path.with_suffix(DAMAGED) for path in self.checkpoints]
            for path in (*self.checkpoints, *damaged, *self.path.glob(f".*{PARTIAL_SUFFIX}")):
                path.unlink(missing_ok=True)

    def _has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def _content(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    @distributed.only_on_main
    def _write(self, name: str, content: bytes) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_bytes(self.path / name, content)

    def _write_json(self, name: str, value: Any) -> None:
        self._write(name, f"{to_json(value, indent=2)}\n".encode())

    def _read(self, name: str, parse: Callable[[bytes], T]) -> T:
        if name != PROVENANCE:
            self.provenance()  # in another format, the file may mean something else
        path = self.path / name
        try:
            return parse(self._content(name))
        except (OSError, ValueError, TypeError, KeyError, yaml.YAMLError, SafetensorError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise InputError(
                f"Cannot read {path} ({reason}). Restore it, or train that run again with --force."
            ) from None


class MemoryRun(Run):
    """This run holds a stored run's files as bytes, but no checkpoints: nothing could resume it."""

    is_stored = False

    def __init__(self, name: str = "unnamed") -> None:
        super().__init__(Path(name))
        self.files: dict[str, bytes | Spilled] = {}

    def spill(self) -> None:
        self.files = {name: spilled(bytes(content)) for name, content in self.files.items()}

    def result(self) -> dict[str, Any]:
        return super().result() | {"run_dir": None}

    def source_run(self) -> None:
        return None

    def _has(self, name: str) -> bool:
        return name in self.files

    def _content(self, name: str) -> bytes:
        return bytes(self.files[name])

    @distributed.only_on_main
    def _write(self, name: str, content: bytes) -> None:
        self.files[name] = content


def _checkpoint_if_whole(content: bytes) -> dict[str, Any] | None:
    import torch

    with contextlib.suppress(Exception):  # damaged bytes can raise nearly anything
        # torch.load does not check the archive's checksums.
        if zipfile.ZipFile(io.BytesIO(content)).testzip() is None:
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    return None


def _json_object(content: bytes) -> dict[str, Any]:
    value = json.loads(content)
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    return value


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
