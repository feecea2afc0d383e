"""Mirroring a run to W&B and TensorBoard. A mirror that fails or hangs costs a warning.

A finished run also becomes a W&B artifact, so that machines without a common disk share sources.
"""

import contextlib
import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

from utilities import distributed
from utilities.errors import InputError
from utilities.settings.common import TrackingSettings
from utilities.signals import within
from utilities.snapshots import Snapshot, flattened, lookup
from utilities.store import Run, Store

logger = logging.getLogger("prunelab")

ANSWER_SECONDS = 30
TRANSFER_SECONDS = 300  # for a run's files
RECORD_SUFFIXES = (".safetensors", ".json", ".jsonl", ".yaml")
SUMMARISED = (
    *("trained", "pruned", "final", "ema", "best"),
    *("quantization", "probe", "weights_sha256"),
)


class WandbMirror:
    def __init__(self, settings: TrackingSettings, run: Run) -> None:
        self._settings, self._run = settings, run

    def open(self, earlier: Sequence[Snapshot]) -> None:
        import wandb

        settings, run = self._settings, self._run
        # The step is the line in `metrics.jsonl`, so a resumed run logs none twice.
        self._step = len(earlier)
        self._client = wandb.init(
            project=settings.wandb_project,
            entity=settings.wandb_entity,
            id=run.provenance()["tracking_id"],
            name=run.name,
            mode=cast(Any, settings.wandb_mode),
            resume="allow" if settings.wandb_mode == "online" else None,
            config=run.config(),
            dir=run.path,
            settings=wandb.Settings(
                init_timeout=ANSWER_SECONDS,
                login_timeout=ANSWER_SECONDS,
                finish_timeout=TRANSFER_SECONDS,
                finish_timeout_raises=True,
                console="off",
            ),
        )

    def log(self, snapshot: Snapshot) -> None:
        self._client.log(snapshot, step=self._step, commit=True)
        self._step += 1

    def summarise(self, summary: Snapshot) -> None:
        self._client.summary.update(summary)
        if self._settings.wandb_mode == "online":
            # Under a sweep agent the source had no W&B run of its own to upload it.
            source = self._run.source_run() if is_under_sweep_agent() else None
            for run in filter(None, (source, self._run)):
                self._client.log_artifact(_as_artifact(run))

    def close(self, succeeded: bool) -> None:
        self._client.finish(exit_code=0 if succeeded else 1)


class TensorBoardMirror:
    """Training meters go against the samples seen, and the rest against epochs or parts."""

    def __init__(self, run: Run) -> None:
        self._directory = run.path / "tensorboard"
        self._n_epochs = self._n_samples = 0

    def open(self, earlier: Sequence[Snapshot]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Written anew, or what was logged after the last checkpoint would show twice.
        for path in self._directory.glob("events.out.tfevents.*"):
            path.unlink()
        self._writer = SummaryWriter(self._directory)
        for snapshot in earlier:
            self.log(snapshot)

    def log(self, snapshot: Snapshot) -> None:
        is_epoch = snapshot["epoch"] > 0
        self._n_epochs += "part" in snapshot
        if is_epoch:
            self._n_epochs += 1
            self._n_samples += lookup(snapshot, "train.n_samples")
        for key, value in snapshot.items():
            is_meter = is_epoch and "train" in key.split(".")
            self._write(key, value, self._n_samples if is_meter else self._n_epochs)
        self._writer.flush()

    def summarise(self, summary: Snapshot) -> None:
        for key, value in summary.items():
            self._write(f"summary.{key}", value, self._n_epochs)

    def close(self, succeeded: bool) -> None:
        self._writer.close()

    def _write(self, key: str, value: object, step: int) -> None:
        if isinstance(value, int | float):
            self._writer.add_scalar(key.replace(".", "/"), value, step)


Mirror = WandbMirror | TensorBoardMirror


class Tracker:
    """Passes a run's metrics to the mirrors that the user turned on, for as long as they work."""

    def __init__(self, settings: TrackingSettings, run: Run) -> None:
        self._run = run
        self._mirrors: dict[str, Mirror] = {}
        if not distributed.is_main():
            return
        if settings.wandb_mode != "disabled":
            self._mirrors["Weights & Biases"] = WandbMirror(settings, run)
        if settings.tensorboard:
            self._mirrors["TensorBoard"] = TensorBoardMirror(run)

    def open(self, earlier: Sequence[Snapshot]) -> None:
        """Start with the `earlier` snapshots, which a resumed run had logged at its checkpoint."""
        self._each(lambda mirror: mirror.open(earlier))

    def log(self, snapshot: Snapshot) -> None:
        self._each(lambda mirror: mirror.log(snapshot))

    def summarise(self) -> None:
        """Mirror the finished run's result."""
        result = self._run.result() if self._mirrors else {}
        summary = flattened({key: result[key] for key in SUMMARISED if key in result})
        self._each(lambda mirror: mirror.summarise(summary), TRANSFER_SECONDS)

    def close(self, succeeded: bool) -> None:
        self._each(lambda mirror: mirror.close(succeeded), TRANSFER_SECONDS)

    def _each(self, action: Callable[[Mirror], None], transfer_seconds: float = 0.0) -> None:
        # Longer than the client's own limits, whose errors say more.
        seconds = 2 * ANSWER_SECONDS + transfer_seconds
        for name, mirror in list(self._mirrors.items()):
            try:
                within(seconds, partial(action, mirror))
            except Exception as error:
                logger.warning("%s failed, so the run goes on without it: %s", name, error)
                del self._mirrors[name]
                with contextlib.suppress(Exception):
                    within(ANSWER_SECONDS, partial(mirror.close, succeeded=False))


def mirror_finished(settings: TrackingSettings, run: Run) -> None:
    """Mirror a run that the store already had, since a sweep agent expects a report of each."""
    if is_under_sweep_agent():
        tracker = Tracker(settings.without(["tensorboard"]), run)
        tracker.open([])
        for snapshot in run.snapshots():
            tracker.log(snapshot)
        tracker.summarise()
        tracker.close(succeeded=True)


def is_under_sweep_agent() -> bool:
    return "WANDB_SWEEP_ID" in os.environ


def _artifact_name(training_digest: str) -> str:
    return f"prunelab-{training_digest}"


def _as_artifact(run: Run) -> Any:
    """Pack the model, its rate history and the rest of the record."""
    import wandb

    name = _artifact_name(run.provenance()["training_digest"])
    artifact = wandb.Artifact(name, type="model", metadata={"run": run.name})
    for path in sorted(run.path.iterdir()):
        if path.suffix in RECORD_SUFFIXES:
            artifact.add_file(str(path))
    return artifact


def fetch_run(settings: TrackingSettings, prefix: str, training_digest: str, store: Store) -> None:
    """Put the project's run with these weights into the store, under a name with that prefix."""
    entity, project = settings.wandb_entity, settings.wandb_project
    if is_under_sweep_agent():  # whose own project the runs go to, whatever the settings say
        entity, project = os.environ.get("WANDB_ENTITY"), os.environ.get("WANDB_PROJECT", project)
    project = "/".join(filter(None, (entity, project)))
    name = f"{project}/{_artifact_name(training_digest)}:latest"
    try:
        artifact = within(2 * ANSWER_SECONDS, lambda: _look_up(name))
        # The name comes from outside, and must not lead out of the store.
        target = store.run(prefix + Path(artifact.metadata["run"]).name.rpartition("-")[2])
        store.path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".download-", dir=store.path) as staging:
            place = within(TRANSFER_SECONDS, lambda: artifact.download(root=f"{staging}/run"))
            arrived = Run(Path(place))
            arrived.weights()  # checks their hash
            if arrived.provenance()["training_digest"] != training_digest:
                raise InputError("it holds another run")
            with store.locked(target, wait=True):
                if target.finished:
                    return
                if target.path.exists():
                    store.set_aside(target)
                arrived.path.replace(target.path)
        logger.info("The source %s came from %s.", target.name, name)
    except Exception as error:  # a tracker never costs a run: the source can be trained
        logger.info("No source from Weights & Biases (%s: %s).", name, error)


def _look_up(name: str) -> Any:
    import wandb

    if not wandb.login(timeout=ANSWER_SECONDS):  # Api's own prompt would wait for ever
        raise InputError("not logged in")
    return wandb.Api(timeout=ANSWER_SECONDS).artifact(name, type="model")
