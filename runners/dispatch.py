"""Running a job: its plan is printed, its source is found or trained, and a runner takes over."""

import logging
from dataclasses import replace
from typing import Any

from models.description import build_model
from models.loading.hubs import card
from models.loading.user_code import portable_name
from runners.base import Runner
from runners.earlier_runs import under_any_former_name
from runners.pretrained import PretrainedRunner
from runners.report.summary import data_name
from runners.resolve.jobs import Job, stages_of, total_steps
from runners.resolve.own_data import naming_users_line
from runners.resolve.sources import Source
from runners.resolve.stored_sources import RunSource
from runners.resolve.tasks import prepare_job
from runners.scratch import ScratchRunner
from strategies.base import SourceFacts
from strategies.registry import STRATEGIES
from strategies.settings import RunSettings
from strategies.tasks.base import Task
from utilities import distributed
from utilities.data.catalog import FOLDER, is_own
from utilities.devices import device_name
from utilities.errors import InputError
from utilities.names import counted, listing
from utilities.settings.presets import PRESETS
from utilities.store import Run
from utilities.terminal.progress import Progress, make_progress
from utilities.tracking import fetch_run, is_under_sweep_agent

logger = logging.getLogger("prunelab")

MOST_STAGES_SHOWN = 8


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
        with _announce(runner.job, task, source) as progress:
            return runner.complete(progress, force, wait)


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
    with _announce(job, task) as progress:
        # Another process may be training this very source; then its work is used.
        training.complete(progress, wait=True)
        runner = runner_for(job, task, RunSource(training.run))
        progress.time_anew(total_steps(runner.settings, task))
        return runner.complete(progress, force, wait)


def _announce(job: Job, task: Task, source: Source | None = None) -> Progress:
    """Print what will happen, and return the progress display for all of it. If the job needs a
    source and none is given, the plan includes that source's training.
    """
    settings, data, dataset = job.settings, task.data, job.settings.data.dataset
    sizes = (
        f"{len(data.train):,} to train, {len(data.val):,} to validate, {len(data.test):,} to test"
    )
    lines = [
        ("data", f"{sizes}; batches of {settings.data.batch_size}"),
        ("device", f"{task.device} ({device_name(task.device)})"),
    ]
    if dataset == FOLDER:
        lines.insert(1, ("classes", f"{len(data.class_names)}: {listing(data.class_names)}"))
    if settings.pretrained and source is None:
        n_classes = len(data.class_names)
        is_new = card(settings.arch).n_classes != n_classes
        head = f", with a new head for {n_classes} classes" if is_new else ""
        lines.append(("weights", f"the hub's{head}"))
    n_steps = total_steps(settings, task)
    if source:
        lines.append(("source", source.place().get("file", source.name)))
    elif first := job.source_job:
        if any(stage.batch_size for stage in stages_of(settings)):
            n_steps = 0  # a probe's many small steps would swell the source's time left
        n_steps += total_steps(first.settings, task)
        lines.append(("source", f"a {first.settings.strategy} run, which is trained first"))
        lines += _stage_lines(first.settings)
    lines += _stage_lines(settings)
    subject = f"{portable_name(settings.arch)} on {data_name(dataset)}"
    title = f"{settings.strategy} of {subject}, seed {settings.seed}"
    width = max(len(name) for name, _ in lines) + 2
    logger.info("Plan: %s%s", title, "".join(f"\n  {name:{width}}{text}" for name, text in lines))
    return make_progress(n_steps, _long_run_advice(job))


def _long_run_advice(job: Job) -> str:
    if job.settings.data.preset == "quick" or is_own(job.settings.data.dataset):
        return ""
    advice = "For a first look in minutes, add --preset quick."
    if _should_offer_medium(job.settings):
        advice += " For a good model in an hour or two, add --preset medium."
    if job.store.is_stored:
        return f"{advice} Ctrl-C stops the run, and the same command resumes it."
    return f"{advice} Without an out_dir, a run that is stopped is lost."


def _should_offer_medium(settings: RunSettings) -> bool:
    """Offer the medium preset only where its promise of time holds. A model or a number of epochs
    that the user chose would override it, and pretraining has no such preset.
    """
    presets = PRESETS.get(settings.data.dataset, {})
    if settings.data.preset != "full" or "medium" not in presets:
        return False
    return (
        settings.arch in (presets["full"].arch, presets["medium"].arch)
        and settings.training.n_epochs in (None, presets["full"].n_epochs)
        and not STRATEGIES[settings.strategy].needs_images
    )


def _stage_lines(settings: RunSettings) -> list[tuple[str, str]]:
    lines = [
        (name, f"{counted(n_epochs, 'epoch')} {note}" if n_steps is None else note)
        for name, n_epochs, note, n_steps, _ in stages_of(settings)
    ]
    if len(lines) > MOST_STAGES_SHOWN:
        return [*lines[: MOST_STAGES_SHOWN - 2], ("...", ""), lines[-1]]
    return lines
