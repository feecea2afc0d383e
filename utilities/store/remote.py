"""Finished runs as W&B artifacts, so that machines without a common disk can share sources."""

import logging
import os
import tempfile
from pathlib import Path
from typing import Any

from utilities.errors import InputError
from utilities.settings.common import TrackingSettings
from utilities.signals import within
from utilities.store.run import Run
from utilities.store.store import Store

logger = logging.getLogger("prunelab")

ANSWER_SECONDS = 30
TRANSFER_SECONDS = 300  # for a run's files
RECORD_SUFFIXES = (".safetensors", ".json", ".jsonl", ".yaml")


def is_under_sweep_agent() -> bool:
    return "WANDB_SWEEP_ID" in os.environ


def artifact_name(training_digest: str) -> str:
    return f"prunelab-{training_digest}"


def as_artifact(run: Run) -> Any:
    """Pack the model, its rate history and the rest of the record."""
    import wandb

    name = artifact_name(run.provenance()["training_digest"])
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
    name = f"{project}/{artifact_name(training_digest)}:latest"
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
