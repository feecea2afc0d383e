"""Running a job: its source is found or trained, and then the runner for its start takes over."""

import logging
from dataclasses import replace
from typing import Any

from models.description import build_model
from runners.base import Runner
from runners.earlier_runs import under_any_former_name
from runners.pretrained import PretrainedRunner
from runners.report.plan import announce
from runners.resolve.jobs import Job, total_steps
from runners.resolve.own_data import naming_users_line
from runners.resolve.sources import Source
from runners.resolve.stored_sources import RunSource
from runners.resolve.tasks import prepare_job
from runners.scratch import ScratchRunner
from strategies.base import SourceFacts
from strategies.tasks.base import Task
from utilities import distributed
from utilities.errors import InputError
from utilities.store.run import Run
from utilities.tracking import fetch_run, is_under_sweep_agent

logger = logging.getLogger("prunelab")


def run_job(
    job: Job, force: bool = False, wait: bool = False, task: Task | None = None
) -> dict[str, Any]:
    """Train, resume or find the job's run, and return its result.

    With `wait`, another process that works on the run is waited for. A caller that has the task
    from `prepare_job` can pass it.
    """
    with naming_users_line(job.settings.data.dataset):
        task = task or prepare_job(job)
        if not task.data.train and job.own_data:
            raise InputError("The training data is empty.")
        if not task.data.train:
            raise InputError(
                f"{task.data.directory} has no training set, only images to evaluate on."
            )
        if job.settings.update.use_amp and task.device.type != "cuda":
            logger.info("--use_amp applies on CUDA only; this run uses float32 and is recorded so.")
            job = job.updated({"use_amp": False})
        source = job.trained_source
        if source_job := job.source_job:
            if is_under_sweep_agent():  # it has given its one W&B run to the job itself
                source_job = source_job.updated({"wandb_mode": "disabled"})
            training = runner_for(source_job, task)
            if (found := distributed.on_main(lambda: _finished_source(training, job))) is None:
                return _run_after_source(job, training, force, wait)
            source = RunSource(found)
        runner = runner_for(job, task, source, force)
        with announce(runner.job, task, source) as progress:
            return runner.complete(progress, force, wait)


def finished_result(job: Job) -> dict[str, Any] | None:
    """Return the job's result if the store has it. This needs no GPU and trains nothing."""
    if not job.store.runs():
        return None
    job = job.updated({"device": "cpu"})
    task, source = prepare_job(job), job.trained_source
    if job.source_job:
        if (found := runner_for(job.source_job, task).finished_equivalent()) is None:
            return None
        source = RunSource(found)
    run = runner_for(job, task, source).run
    return run.result() | {"reused": True} if run.finished else None


def runner_for(job: Job, task: Task, source: Source | None = None, force: bool = False) -> Runner:
    """Return the runner that starts from the trained `source`, or without one from scratch."""

    def build(job: Job, task: Task) -> Runner:
        return PretrainedRunner(job, task, source) if source else ScratchRunner(job, task)

    return build(job, task) if force else under_any_former_name(build, job, task)


def _finished_source(training: Runner, job: Job) -> Run | None:
    """Look for the job's source in the store, and then in the W&B project."""
    kept_epoch, tracking = job.strategy.source_epoch(job.settings) or 0, job.settings.tracking
    if tracking.wandb_mode == "online" and not training.finished_equivalent(kept_epoch):
        fetch_run(tracking, training.identity.prefix, training.identity.training_digest, job.store)
    return training.finished_equivalent(kept_epoch)


def _run_after_source(job: Job, training: Runner, force: bool, wait: bool) -> dict[str, Any]:
    # A runner on an untrained model shows what is wrong with the job before its source trains.
    task, history = training.task, training.strategy.history
    trial = replace(job, settings=job.strategy.for_history(job.settings, history))
    model = build_model(task.description, device=task.device)
    Runner(trial, task, model, SourceFacts(history=history))
    with announce(job, task) as progress:
        # Another process may be training this very source; then its work is used.
        training.complete(progress, wait=True)
        runner = runner_for(job, task, RunSource(training.run))
        progress.time_anew(total_steps(runner.settings, task))
        return runner.complete(progress, force, wait)
