"""Runs that start from a trained model: one that was named, is found, or is trained first."""

from dataclasses import replace
from functools import partial
from typing import Any

from models.description import build_model
from runners import scratch
from runners.base import Runner
from runners.report.plan import announce
from runners.resolve.intake import intake_of
from runners.resolve.jobs import Job
from runners.resolve.lengths import total_steps
from runners.resolve.sources import Source
from runners.resolve.stored_sources import RunSource
from strategies.base import SourceFacts
from strategies.tasks.base import Task
from utilities import distributed
from utilities.store.remote import fetch_run, is_under_sweep_agent
from utilities.store.run import Run


def complete(job: Job, task: Task, force: bool, wait: bool) -> dict[str, Any]:
    source = job.existing_source
    if source_job := job.source_job:
        if is_under_sweep_agent():  # it has given its one W&B run to the job itself
            source_job = source_job.updated({"wandb_mode": "disabled"})
        training = scratch.runner_for(source_job, task)
        if (found := distributed.on_main(partial(_find, training, job))) is None:
            return _after_training(job, training, force, wait)
        source = RunSource(found)
    assert source is not None
    runner = runner_for(job, task, source, force)
    with announce(runner.job, task, source) as progress:
        return scratch.completed(runner, progress, force, wait)


def runner_for(job: Job, task: Task, source: Source, force: bool = False) -> Runner:
    runner_on = partial(_runner, job, source)
    return runner_on(task) if force else scratch.under_either_loss(runner_on, task)


def _runner(job: Job, source: Source, task: Task) -> Runner:
    model, has_own_head = intake_of(job.strategy).load(source, task)
    epoch = job.strategy.source_epoch(job.settings)
    early = None if epoch is None else source.early_weights(epoch, task)
    facts = source.facts(model, job.settings, task)
    facts = replace(facts, early_weights=early, has_own_head=has_own_head)
    job = replace(job, settings=job.strategy.for_history(job.settings, facts.history))
    return Runner(job, task, model, facts, source)


def _find(source: Runner, job: Job) -> Run | None:
    """The finished source: in the store, or else in the W&B project."""
    kept_epoch, tracking = job.strategy.source_epoch(job.settings) or 0, job.settings.tracking
    if tracking.wandb_mode == "online" and not source.finished_equivalent(kept_epoch):
        fetch_run(tracking, source.identity, source.store)
    return source.finished_equivalent(kept_epoch)


def _after_training(job: Job, source: Runner, force: bool, wait: bool) -> dict[str, Any]:
    # Whatever is wrong with the job shows now, not after its source has trained.
    task, history = source.task, source.strategy.history
    trial = replace(job, settings=job.strategy.for_history(job.settings, history))
    model = build_model(task.description, device=task.device)
    Runner(trial, task, model, SourceFacts(history=history), source=None)
    with announce(job, task) as progress:
        # Another process may be training this very source; then its work is used.
        scratch.completed(source, progress, force=False, wait=True)
        runner = runner_for(job, task, RunSource(source.run))
        progress.time_anew(total_steps(runner.settings, task))
        return scratch.completed(runner, progress, force, wait)
