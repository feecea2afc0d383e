"""From settings to the task: its device, its data and the description of its model."""

import math
from collections.abc import Sequence

import torch

from models.description import CHANGES, ModelDescription
from models.loading import hubs
from runners.resolve import trust
from runners.resolve.known_images import KnownImages
from runners.resolve.memory import refuse_oversized
from runners.resolve.own_data import OwnData, open_data, own_task
from runners.resolve.plugin_requests import used_by
from strategies.settings import ModelSettings
from strategies.tasks.base import Task
from strategies.tasks.images import ImageTask
from utilities import distributed
from utilities.data.catalog import is_own
from utilities.data.loading import load_data
from utilities.devices import DEFAULT_THREADS, select_device, set_determinism
from utilities.errors import InputError


def prepare(
    settings: ModelSettings,
    source: ModelDescription | None = None,
    model_classes: Sequence[str] = (),
    whole: bool = False,
    own: OwnData | None = None,
    is_stored: bool = True,
) -> Task:
    """Also sets PyTorch's threads and flags, which a call from Python restores afterwards.

    `source` describes a model that exists, and `own` is data that was passed in. For
    `model_classes` and `whole`, see `load_data`.
    """
    machine, chosen = settings.machine, settings.data
    for name in (settings.arch, chosen.dataset) if is_stored else ():
        trust.remember(name)
    for plugin in used_by(settings.model_dump()) if is_stored else ():
        trust.remember_plugin(plugin)
    device = select_device(machine.device)
    set_determinism(machine.deterministic, device)
    torch.set_num_threads(machine.threads or DEFAULT_THREADS)
    if is_own(chosen.dataset):
        own = own or open_data(chosen.dataset, chosen.data_dir, chosen.batch_size)
        return own_task(own, settings, source, device, is_stored)
    if settings.keep_head:
        model_classes = hubs.imagenet_classes()
    classes = source.class_names if source else model_classes
    pixel_range = source.pixel_range if source else None
    known = KnownImages.of(settings)
    data = distributed.main_first(
        lambda: load_data(
            chosen, device, machine.num_workers, classes, whole, pixel_range, known.splits
        )
    )
    known.refuse_redrawn_splits(settings, data)
    if settings.keep_head and (data.class_names, hubs.card(settings.arch).n_classes) != (
        classes,
        len(classes),
    ):
        raise InputError(
            f"The head of {settings.arch} does not fit these classes. It can be kept only for "
            "folders that are named by ImageNet's WordNet ids. For others, train a new one first: "
            "--strategy Dense --pretrained."
        )
    description = ModelDescription(
        arch=settings.arch,
        input_shape=data.info.input_shape,
        class_names=data.class_names,
        mean=settings.data.mean,
        std=settings.data.std,
        crop_share=data.info.crop_share,
        interpolation=data.info.interpolation,
        pixel_range=data.info.pixel_range,
        **{key: getattr(source, key) for key in (CHANGES if source else ())},
    )
    refuse_oversized(description, settings, len(data.test), device)
    return ImageTask(device, data, description, math.ceil(len(data.train) / chosen.batch_size))
