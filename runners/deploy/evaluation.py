"""Scoring a run, a weights file, an ONNX file or a hub's model, in PyTorch or another runtime."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from models.export.registry import PRUNELAB, is_onnx
from models.loading import hubs
from models.runtime.program import CALIBRATION_BATCH_SIZE, N_CALIBRATION_SAMPLES
from runners.resolve.own_data import naming_users_line
from runners.resolve.precedence import resolve_settings, stated_values
from runners.resolve.sources import Hub, Source
from runners.resolve.stored_sources import OnnxSource, RunSource, named_source
from runners.resolve.tasks import prepare
from strategies.settings import EvaluateSettings
from strategies.tasks.base import Task
from utilities.calls import Arguments
from utilities.data.catalog import DATASETS, FOLDER, is_own
from utilities.errors import InputError
from utilities.names import counted, listing
from utilities.snapshots import nested, warn_if_validation_was_seen
from utilities.store import Run

logger = logging.getLogger("prunelab")


def evaluate(given: dict[str, Any], runtime: str | None = None) -> dict[str, Any]:
    """Return what `evaluate --json` prints. A `runtime` computes only the scores."""
    source = named_or_hub(given)
    settings = resolve_settings(
        EvaluateSettings, given | ({"device": "cpu"} if runtime else {}), source
    )
    with naming_users_line(settings.data.dataset):
        task = task_for(settings, source, is_folder_named=given.get("data_dir") is not None)
        model = source.runnable(task)
        digest, snapshot = source.weighed(model, settings, task)
        if runtime:
            model = _in_runtime(runtime, model, task, settings.data.forward_size)
        snapshot = task.evaluator(settings).scores(model, "val", "test") | snapshot
    config, final = settings.model_dump(mode="json"), nested(snapshot)
    if is_onnx(Path(source.name)):
        config["arch"] = None
    if source.may_have_seen_validation(task):
        warn_if_validation_was_seen(final)
    result = {"config": config, "weights_sha256": digest, "final": final}
    return result | ({"runtime": runtime} if runtime else {})


def named_or_hub(given: dict[str, Any]) -> Source:
    if source := named_source(given):
        return source
    values = stated_values(EvaluateSettings, given)
    if not values.get("pretrained"):
        raise InputError(
            "--checkpoint is required: a run's id or directory, a weights file or an ONNX file. "
            "For a hub's weights, give --arch and --pretrained."
        )
    return Hub(values.get("arch", ""))


def task_for(settings: EvaluateSettings, source: Source, is_folder_named: bool) -> Task:
    """Read the data. A folder without splits is scored whole, unless it is the run's own."""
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


def task_of_run(run: Run, arch: str | None) -> tuple[EvaluateSettings, Task]:
    """Read a run's data for the CPU, but download none."""
    given = {"device": "cpu", "threads": torch.get_num_threads(), "arch": arch}
    dataset, source = run.config()["dataset"], RunSource(run)
    if not (run.data_dir() or dataset == "digits" or is_own(dataset)):
        raise InputError("The run's data is no longer where it was.")
    settings = resolve_settings(EvaluateSettings, given, source)
    return settings, task_for(settings, source, is_folder_named=False)


def file_accuracy(run: Run, file: Path, arch: str | None) -> dict[str, float] | None:
    """Return the test accuracy of a run and of its file, unless it has none or its data is gone.

    Only ONNX has to be scored: any other file was written only if it gives the run's very logits.
    """
    recorded = run.result()[run.variant or "final"].get("test", {}).get("accuracy")
    if recorded is None:
        return None
    if not is_onnx(file):
        return {"run": recorded, "file": recorded}
    try:
        settings, task = task_of_run(run, arch)
        if not task.data.test:
            return None  # The run has tested on the validation data, which `--set_aside` freed.
        logger.info("Scoring the file on the test data. --no_accuracy skips that.")
        scores = task.evaluator(settings).scores(OnnxSource(file).runnable(task), "test")
    except InputError as error:
        logger.info("The file was not scored, which `evaluate` can do. %s", error)
        return None
    return {"run": recorded, "file": scores["test.accuracy"]}


def _in_runtime(runtime: str, model: nn.Module, task: Task, batch_size: int) -> nn.Module:
    """Tune the model for the test data's batches, and calibrate any quantizer on training data."""
    from models.export.onnx_model import OnnxModel  # these are slow to import
    from models.export.runtimes import Deployment

    inputs, size = task.inputs(model), len(next(task.data.test.evaluation_batches(batch_size)))
    if runtime != PRUNELAB and not isinstance(model, OnnxModel):
        inputs = inputs.with_free_axes(model)  # a batch of texts has a length of its own
    return Deployment(model, inputs, _calibration(model, task)).running_in(runtime, size)


def _calibration(model: nn.Module, task: Task) -> Iterator[Arguments]:
    samples = (task.data.train or task.data.test).balanced_subset(N_CALIBRATION_SAMPLES)
    batches = list(samples.evaluation_batches(CALIBRATION_BATCH_SIZE))
    amount = counted(sum(map(len, batches)), "sample")
    if task.data.train:
        logger.info("ONNX Runtime's quantizer calibrates on %s of the training data.", amount)
    else:
        logger.warning("There is no training data, so %s of the test data calibrate.", amount)
    yield from (task.arguments(model, batch) for batch in batches)
