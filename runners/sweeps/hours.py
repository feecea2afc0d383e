"""How long a grid's training takes here, from a few steps of each model on noise."""

import functools
import math
import time
from collections.abc import Callable

import torch
from torch.nn import functional

from models.description import ModelDescription, build_model
from models.kernels.choice import Fused, kernels_for
from runners.loop.update import autocast_dtype, can_fuse
from runners.resolve.jobs import Job
from runners.resolve.lengths import stages_of
from utilities.data.catalog import FOLDER, is_own, training_size
from utilities.devices import DEFAULT_THREADS, select_device
from utilities.errors import InputError
from utilities.seeding import forked
from utilities.training.cpu_kernels import PYTORCH, using_kernels

TIMED_SECONDS = 0.1  # a shorter step is too noisy to time
DISTILLING = 4 / 3  # a teacher's pass, beside a step that costs three


def seconds_of(job: Job) -> float | None:
    """None if the data's size is unknown, the device is elsewhere, or the job is no plain training.
    Evaluation, a method's own work and loading images are not counted.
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
    dtype = autocast_dtype(settings.update, device)
    is_fused = settings.machine.kernels == "auto" and can_fuse(settings.update, device)
    each = _seconds_per_image(*model, data.forward_size, device, threads, dtype, is_fused)
    return n_epochs * n_images * each * (DISTILLING if settings.loss.distill else 1)


@functools.cache
def _seconds_per_image(
    arch: str,
    shape: tuple[int, ...],
    classes: tuple[str, ...],
    batch_size: int,
    device: torch.device,
    threads: int,
    dtype: torch.dtype,
    is_fused: bool,
) -> float:
    torch.set_num_threads(threads)
    description = ModelDescription(
        arch=arch, input_shape=shape, class_names=classes, mean=(), std=()
    )
    with forked(device):
        model = build_model(description, device=device).train()

        def step(size: int) -> float:
            images = torch.randn(size, *shape, device=device)
            images = images.contiguous(memory_format=torch.channels_last)
            started = time.perf_counter()
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = functional.cross_entropy(Fused(model)(images), images.new_zeros(size).long())
            loss.backward()
            loss.item()  # waits for a GPU
            return time.perf_counter() - started

        # The first step at each size chooses kernels and takes memory.
        with using_kernels(kernels_for(model) if is_fused else PYTORCH):
            return per_image(lambda size: min(step(size), step(size)), batch_size)


def per_image(seconds_at: Callable[[int], float], batch_size: int) -> float:
    """From the smallest batch whose time is long enough to measure, and is spent on its images.
    On a busy machine, even two images take long, because the threads wait for each other.
    """
    size, earlier = 2, math.inf
    while (seconds := seconds_at(size)) < max(TIMED_SECONDS, 2 * earlier) and size < batch_size:
        size, earlier = min(4 * size, batch_size), seconds
    return seconds / size
