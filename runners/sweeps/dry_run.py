"""A sweep's dry run: its list of runs, with their epochs and their hours, made without the data.

The hours come from a few training steps of each model on noise.
"""

import functools
import math
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from models.description import ModelDescription, build_model
from models.kernels.choice import Fused
from models.kernels.stand_ins import using_kernels
from runners.loop.update import autocast_dtype, choose_kernels
from runners.resolve.jobs import Job, stages_of, total_epochs
from runners.sweeps.aiming import MAX_TRIALS
from runners.sweeps.assignments import Assignment, source_key
from utilities.data.catalog import FOLDER, is_own, training_size
from utilities.devices import DEFAULT_THREADS, select_device
from utilities.errors import InputError
from utilities.files import hash_value, to_json
from utilities.names import counted
from utilities.seeding import forked
from utilities.settings.common import UpdateSettings
from utilities.terminal.tables import Table

TIMED_SECONDS = 0.1  # a shorter step is too noisy to time
DISTILLING = 4 / 3  # a teacher's pass, beside a step that costs three


def print_plan(assignments: Sequence[Assignment], as_json: bool) -> None:
    listed = {hash_value(job.config()) for assignment in assignments for job in assignment.jobs}
    sources: dict[str, dict[str, Any]] = {}
    runs = []
    for assignment in assignments:
        for job in assignment.jobs:
            label = assignment.label.rpartition("seed=")[0] + f"seed={job.settings.seed}"
            runs.append(_entry(job, f"{label} (aimed)" if assignment.aim else label))
            if job.source_job and (key := source_key(job)) not in listed:
                sources.setdefault(str(key), _entry(job.source_job, f"source of {label}"))
    entries = [*sources.values(), *runs]
    n_epochs = sum(entry["n_epochs"] for entry in entries)
    aimed = [assignment.jobs[0] for assignment in assignments if assignment.aim]
    n_search = (MAX_TRIALS - 1) * sum(total_epochs(job.settings) for job in aimed)
    search_hours = (MAX_TRIALS - 1) * sum(_training_seconds(job) or 0 for job in aimed) / 3600
    rows = [
        (entry["config"]["strategy"], entry["label"], str(entry["n_epochs"])) for entry in entries
    ]
    Table(("Strategy", "Run", "Epochs"), rows, n_text_columns=2).print(stderr=as_json)
    known = [entry["hours"] for entry in entries if entry["hours"] is not None]
    if as_json:
        epochs = {"n_epochs": n_epochs, "most_aiming_epochs": n_search}
        hours = {"hours": sum(known), "most_aiming_hours": search_hours}
        print(to_json({"runs": entries, **epochs, **(hours if known else dict.fromkeys(hours))}))
    else:
        search = f", and up to {n_search:,} more for aiming" if n_search else ""
        print(f"{counted(len(entries), 'run')}, {counted(n_epochs, 'epoch')}{search}.")
        print(_time_in_words(known, len(entries) - len(known), search_hours))


def _time_in_words(hours: Sequence[float], n_unknown: int, search_hours: float) -> str:
    if not hours:
        return "The time of these runs cannot be estimated without their data or device."
    total = f"On this machine, one run at a time, the training takes {_roughly(sum(hours))}."
    aiming = f" At worst, the aiming adds {_roughly(search_hours)}." if search_hours else ""
    rest = f" That leaves out {counted(n_unknown, 'run')}." if n_unknown else ""
    return total + aiming + rest


def _roughly(hours: float) -> str:
    if hours >= 1:
        rounded = float(f"{hours:.2g}")
        return "roughly 1 hour" if rounded == 1 else f"roughly {rounded:,g} hours"
    minutes = round(60 * hours)
    return f"roughly {counted(minutes, 'minute')}" if minutes else "less than a minute"


def _entry(job: Job, label: str) -> dict[str, Any]:
    seconds = _training_seconds(job)
    return {
        "label": label,
        "n_epochs": total_epochs(job.settings),
        "hours": seconds and seconds / 3600,
        "config": job.config(),
    }


def _training_seconds(job: Job) -> float | None:
    """Estimate a job's training, without evaluation, a method's own work or loading images.

    Return None if the data's size is unknown, the device is elsewhere, or it is no plain training.
    """
    settings, data = job.settings, job.settings.data
    stages = stages_of(settings)
    is_plain = not job.strategy.needs_images and all(stage.n_steps is None for stage in stages)
    if not is_plain or is_own(data.dataset) or data.dataset == FOLDER:
        return None
    try:
        device = select_device(settings.machine.device)
    except InputError:
        return None
    classes = tuple(map(str, range(data.info.n_classes)))
    model = settings.arch, data.info.input_shape, classes
    threads = settings.machine.threads or DEFAULT_THREADS
    n_images = min(training_size(data.info.sizes[0]), data.limit_train or torch.inf)
    n_epochs = sum(stage.n_epochs * job.strategy.epoch_share(settings, stage) for stage in stages)
    may_fuse = settings.machine.kernels == "auto"
    each = _seconds_per_image(*model, data.forward_size, device, threads, settings.update, may_fuse)
    return n_epochs * n_images * each * (DISTILLING if settings.loss.distill else 1)


@functools.cache
def _seconds_per_image(
    arch: str,
    shape: tuple[int, ...],
    classes: tuple[str, ...],
    batch_size: int,
    device: torch.device,
    threads: int,
    update: UpdateSettings,
    may_fuse: bool,
) -> float:
    def seconds_at(size: int) -> float:
        images = torch.randn(size, *shape, device=device)
        images = images.contiguous(memory_format=torch.channels_last)
        fused = Fused(model)  # as in a run, the first step shows whether fusing pays at this size

        def step() -> None:
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = functional.cross_entropy(fused(images), images.new_zeros(size).long())
            loss.backward()
            loss.item()  # waits for a GPU

        # The first step also chooses kernels and takes memory.
        return min(timeit.repeat(step, number=1, repeat=2))

    torch.set_num_threads(threads)
    dtype = autocast_dtype(update, device)
    description = ModelDescription(
        arch=arch, input_shape=shape, class_names=classes, mean=(), std=()
    )
    with forked(device):
        model = build_model(description, device=device).train()
        with using_kernels(choose_kernels(model, update, device, may_fuse)):
            return per_image(seconds_at, batch_size)


def per_image(seconds_at: Callable[[int], float], batch_size: int) -> float:
    """Time the smallest batch that takes long enough to measure, and spends that on its images.
    On a busy machine, even two images take long, because the threads wait for each other.
    """
    size, earlier = 2, math.inf
    while (seconds := seconds_at(size)) < max(TIMED_SECONDS, 2 * earlier) and size < batch_size:
        size, earlier = min(4 * size, batch_size), seconds
    return seconds / size
