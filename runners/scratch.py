"""Runs that start from an initialisation."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from models.description import build_model
from runners.base import Runner
from runners.earlier_runs import former_loss, has_former_loss
from runners.report.plan import announce
from runners.resolve.jobs import Job
from strategies.base import SourceFacts
from strategies.tasks.base import Task
from strategies.tasks.own import OwnTask
from utilities.terminal.progress import Progress

logger = logging.getLogger("prunelab")


def runner_for(job: Job, task: Task, force: bool = False) -> Runner:
    if force:
        return _runner(replace(job, former=None), task)
    return under_either_loss(lambda task: _runner(job, task), task)


def under_either_loss(runner_on: Callable[[Task], Runner], task: Task) -> Runner:
    """The default loss's value is part of a run's name, so an earlier run may have another name.

    An unfinished one is passed over, since it cannot go on under another loss.
    """
    runner = runner_on(task)
    if not isinstance(task, OwnTask) or task.loss or runner.run.started:
        return runner
    if not any(map(has_former_loss, runner.store.runs(runner.identity.prefix))):
        return runner
    earlier = runner_on(replace(task, former_loss=former_loss))
    if not has_former_loss(earlier.run):
        return runner
    logger.warning(
        "The code that made %s took the plain cross-entropy of the outputs for the model's own "
        "loss, in any training and in its figures. --force makes another run beside it.",
        earlier.run.name,
    )
    return earlier


def _runner(job: Job, task: Task) -> Runner:
    settings, live = job.settings, job.existing_source
    if live:
        model = live.model(task)
    else:
        model = build_model(task.description, settings.seed, task.device, settings.pretrained)
    runner = Runner(job, task, model, SourceFacts(), source=None)
    if job.former is None or runner.run.started:
        return runner
    earlier = _runner(replace(job, settings=job.former, former=None), task)
    if not earlier.run.started:
        return runner
    logger.warning(
        "This command made %s before a default of %s changed. With today's defaults, --force "
        "trains another run beside it.",
        earlier.run.name,
        settings.strategy,
    )
    return earlier


def complete(job: Job, task: Task, force: bool, wait: bool) -> dict[str, Any]:
    runner = runner_for(job, task, force)
    with announce(runner.job, task) as progress:
        return completed(runner, progress, force, wait)


def completed(runner: Runner, progress: Progress, force: bool, wait: bool) -> dict[str, Any]:
    """A new run records its images, so that those which start from it never score on them."""
    result = runner.complete(progress, force, wait)
    if (splits := runner.task.data.image_splits) and not result["reused"]:
        runner.run.write_image_splits(splits)
    return result
