"""Handing a job to the runner for its way of starting."""

import logging
from dataclasses import replace
from typing import Any

from runners import pretrained, scratch
from runners.resolve.intake import intake_of
from runners.resolve.jobs import Job
from runners.resolve.own_data import naming_users_line
from runners.resolve.preparation import prepare
from runners.resolve.stored_sources import RunSource
from strategies.settings import PretrainedSettings
from strategies.tasks.base import Task
from utilities.data.set_aside import n_batches, set_aside
from utilities.errors import InputError
from utilities.files import hash_value

logger = logging.getLogger("prunelab")


def run_job(
    job: Job, force: bool = False, wait: bool = False, task: Task | None = None
) -> dict[str, Any]:
    """The job's result, trained, resumed or found. `wait` waits for another process on the run, and
    `task` is what `prepare_job` gave.
    """
    with naming_users_line(job.settings.data.dataset):
        return _complete(job, task or prepare_job(job), force, wait)


def _complete(job: Job, task: Task, force: bool, wait: bool) -> dict[str, Any]:
    if not task.data.train and job.own_data:
        raise InputError("The training data is empty.")
    if not task.data.train:
        raise InputError(f"{task.data.directory} has no training set, only images to evaluate on.")
    if job.settings.update.use_amp and task.device.type != "cuda":
        logger.info("--use_amp applies on CUDA only; this run uses float32 and is recorded so.")
        job = job.updated({"use_amp": False})
    is_trained = job.source is not None and isinstance(job.settings, PretrainedSettings)
    return (pretrained.complete if is_trained else scratch.complete)(job, task, force, wait)


def finished_result(job: Job) -> dict[str, Any] | None:
    """The job's result if the store has it, found without a GPU and without training anything."""
    if not job.store.runs():
        return None
    job = job.updated({"device": "cpu"})
    task, source = prepare_job(job), job.existing_source
    if job.source_job:
        if (found := scratch.runner_for(job.source_job, task).finished_equivalent()) is None:
            return None
        source = RunSource(found)
    run = (
        pretrained.runner_for(job, task, source) if source else scratch.runner_for(job, task)
    ).run
    return run.result() | {"reused": True} if run.finished else None


def prepare_job(job: Job) -> Task:
    source = job.existing_source
    description = intake_of(job.strategy).description(source) if source else None
    task = prepare(job.settings, description, own=job.own_data, is_stored=job.store.is_stored)
    if not (isinstance(job.settings, PretrainedSettings) and job.settings.set_aside):
        return task
    if source is None:  # which would be trained on the smaller data, under its usual name
        raise InputError("--set_aside needs a trained model. Give --checkpoint.")
    aside, train = set_aside(task.data.train, job.settings.set_aside)
    identity = task.data.identity and hash_value([task.data.identity, job.settings.set_aside])
    # Whatever the run chooses, such as its rate, it must not choose on the validation data.
    test = task.data.test or task.data.val
    data = replace(task.data, train=train, val=aside, test=test, identity=identity)
    return replace(task, data=data, steps_per_epoch=n_batches(train, job.settings.data.batch_size))
