"""Printing a run's plan before it starts."""

import logging

from models.loading.hubs import card
from models.loading.user_code import portable_name
from runners.report.summary import data_name
from runners.resolve.jobs import Job, stages_of, total_steps
from runners.resolve.sources import Source
from strategies.registry import STRATEGIES
from strategies.settings import RunSettings
from strategies.tasks.base import Task
from utilities.data.catalog import FOLDER, is_own
from utilities.devices import device_name
from utilities.names import counted, listing
from utilities.settings.presets import PRESETS
from utilities.terminal.progress import Progress, make_progress

logger = logging.getLogger("prunelab")

MOST_STAGES_SHOWN = 8


def announce(job: Job, task: Task, source: Source | None = None) -> Progress:
    """Print what will happen, and return the progress display for all of it. Without a `source`,
    any that the job has is trained first.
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
