"""Measuring a model that exists: a run, a weights file, an ONNX file or a hub's."""

import logging
from pathlib import Path
from typing import Any

from models.export.metadata import is_onnx
from models.loading import hubs
from runners.resolve.own_data import naming_users_line
from runners.resolve.precedence import resolve_settings, stated_values
from runners.resolve.sources import Hub, Source
from runners.resolve.stored_sources import named_source
from runners.resolve.tasks import prepare
from strategies.settings import EvaluateSettings
from strategies.tasks.base import Task
from utilities.data.catalog import DATASETS, FOLDER
from utilities.errors import InputError
from utilities.names import counted, listing
from utilities.snapshots import nested, warn_if_validation_was_seen

logger = logging.getLogger("prunelab")


def evaluate(given: dict[str, Any], runtime: str | None = None) -> dict[str, Any]:
    """With a `runtime`, that computes the scores. The weights' metrics stay the model's own."""
    source = named_or_hub(given)
    settings = resolve_settings(
        EvaluateSettings, given | ({"device": "cpu"} if runtime else {}), source
    )
    with naming_users_line(settings.data.dataset):
        task = task_for(settings, source, is_folder_named=given.get("data_dir") is not None)
        model = source.runnable(task)
        digest, snapshot = source.weighed(model, settings, task)
        if runtime:
            from runners.resolve.deployed import deployed

            model = deployed(runtime, model, task, settings.data.forward_size)
        snapshot = task.evaluator(settings).scores(model, "val", "test") | snapshot
    config, final = settings.model_dump(mode="json"), nested(snapshot)
    if is_onnx(Path(source.name)):
        config["arch"] = None
    if source.may_have_seen_validation(task):
        warn_if_validation_was_seen(final)
    result = {"config": config, "weights_sha256": digest, "final": final}
    return result | ({"runtime": runtime} if runtime else {})


def named_or_hub(given: dict[str, Any]) -> Source:
    return named_source(given) or _hub(given)


def _hub(given: dict[str, Any]) -> Hub:
    values = stated_values(EvaluateSettings, given)
    if not values.get("pretrained"):
        raise InputError(
            "--checkpoint is required: a run's id or directory, a weights file or an ONNX file. "
            "For a hub's weights, give --arch and --pretrained."
        )
    return Hub(values.get("arch", ""))


def task_for(settings: EvaluateSettings, source: Source, is_folder_named: bool) -> Task:
    """A folder without splits is scored whole, unless a run brings it along with its own."""
    n_outputs, description = source.n_outputs(), source.described()
    imagenet = hubs.imagenet_classes() if n_outputs == DATASETS["imagenet"].n_classes else ()
    settings = settings.model_copy(
        update={"checkpoint": source.reference(settings.machine.out_dir)}
    )
    task = prepare(settings, description, imagenet, whole=is_folder_named or not source.made_by())
    data, is_folder = task.data, settings.data.dataset == FOLDER
    if n_outputs not in (None, len(data.class_names)):
        raise InputError(
            f"{settings.arch} has {n_outputs} outputs, and this data set has "
            f"{len(data.class_names)} classes. Train a head first: --strategy Dense --pretrained."
        )
    if is_folder and not imagenet and not description:
        logger.info(
            "%s has no class names, so its outputs are taken to be, in order: %s.",
            *(source.name, listing(data.class_names)),
        )
    trained_in = source.data_dir()
    if trained_in and data.directory and not data.train and data.directory.samefile(trained_in):
        logger.warning("This scores the run's training images too. Without --data_dir it does not.")
    elif is_folder and not data.val:
        logger.info(
            "All %s are scored, whether or not the model has seen them.",
            counted(len(data.test), "image"),
        )
    return task
