"""From settings to the task: its device, its data and the description of its model."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from models.description import CHANGES, ModelDescription
from models.export.files import read_metadata
from models.loading import hubs
from models.registry import ARCHITECTURES, LIVE
from runners.earlier_runs import refuse_redrawn_splits
from runners.resolve import plugins, trust
from runners.resolve.jobs import Job
from runners.resolve.own_data import OwnData, open_data
from runners.resolve.precedence import scan_if_folder
from runners.resolve.stored_sources import locate
from strategies.settings import ModelSettings, PretrainedSettings, RunSettings
from strategies.tasks.base import Task
from strategies.tasks.images import ImageTask
from strategies.tasks.own import OwnTask
from utilities import distributed
from utilities.data.catalog import FOLDER, OWN, info_of, is_own
from utilities.data.image_files import ImageSplits
from utilities.data.loading import Data, load_data
from utilities.data.splits import set_aside
from utilities.devices import select_device, set_determinism, set_threads
from utilities.errors import InputError
from utilities.files import expanded_path, hash_value
from utilities.store import Run, Store

LARGEST_USUAL_SIZE = 256  # of an image; up to here an estimate of the memory is not worth its time
BYTES_PER_VALUE = 4


def prepare_job(job: Job) -> Task:
    """Make the job's task, with any training samples that `--set_aside` turns into validation."""
    description = job.source.described() if job.source else None
    if description and job.strategy.takes_any_backbone:  # which gives it a head
        description = description.model_copy(update={"is_backbone": False})
    task = prepare(job.settings, description, own=job.own_data, is_stored=job.store.is_stored)
    if not (isinstance(job.settings, PretrainedSettings) and job.settings.set_aside):
        return task
    if job.source is None:  # which would be trained on the smaller data, under its usual name
        raise InputError("--set_aside needs a trained model. Give --checkpoint.")
    aside, train = set_aside(task.data.train, job.settings.set_aside)
    identity = task.data.identity and hash_value([task.data.identity, job.settings.set_aside])
    # Whatever the run chooses, such as its rate, it must not choose on the validation data.
    test = task.data.test or task.data.val
    data = replace(task.data, train=train, val=aside, test=test, identity=identity)
    n_steps = train.steps_per_epoch(job.settings.data.batch_size)
    return replace(task, data=data, steps_per_epoch=n_steps)


def prepare(
    settings: ModelSettings,
    source: ModelDescription | None = None,
    model_classes: Sequence[str] = (),
    whole: bool = False,
    own: OwnData | None = None,
    is_stored: bool = True,
) -> Task:
    """Make the task, and set PyTorch's threads and flags, which a call from Python restores later.

    `source` describes a model that exists, and `own` is data that was passed in. For
    `model_classes` and `whole`, see `load_data`.
    """
    machine, chosen = settings.machine, settings.data
    if is_stored:
        trust.remember(settings.arch, chosen.dataset)
        trust.remember_plugins(plugins.used_by(settings.model_dump()))
    device = select_device(machine.device)
    set_determinism(machine.deterministic, device)
    set_threads(machine.threads)
    if is_own(chosen.dataset):
        own = own or open_data(chosen.dataset, chosen.data_dir, chosen.batch_size)
        return _own_task(own, settings, source, device, is_stored)
    return _image_task(settings, source, device, model_classes, whole)


def _description(
    settings: ModelSettings, source: ModelDescription | None, **of_data: Any
) -> ModelDescription:
    changes = {key: getattr(source, key) for key in CHANGES} if source else {}
    return ModelDescription(arch=settings.arch, **of_data, **changes)


def _own_task(
    own: OwnData,
    settings: ModelSettings,
    source: ModelDescription | None,
    device: torch.device,
    is_stored: bool,
) -> OwnTask:
    dataset, directory = settings.data.dataset, expanded_path(settings.data.data_dir)
    train, val, test = splits = own.splits(settings.data.batch_size, device)
    n_classes = own.num_classes or 0
    if not (n_classes or source or settings.arch.startswith(LIVE)):  # a new model needs to know
        n_classes = max(split.census.n_classes for split in splits)
    classes = source.class_names if source else tuple(map(str, range(n_classes)))
    content = train.first_batch.content
    inputs = content[0] if isinstance(content, list | tuple) else content
    shape = inputs.shape[1:] if isinstance(inputs, Tensor) and inputs.is_floating_point() else ()
    description = _description(
        settings,
        source,
        input_shape=tuple(shape),
        class_names=classes,
        mean=(),
        std=(),
        has_own_data=True,
    )
    digest = ""
    if is_stored:  # then the data names the run, which takes one pass over it
        digest = hash_value([*(split.census.digest for split in splits), own.code_hashes(dataset)])
    # The place is recorded, so that a later command finds it from another working directory.
    place = directory if dataset != OWN and directory.is_dir() else None
    # The identity is empty, so that a run measures its source anew, under the present loss.
    data = Data(train, val, test, info_of(OWN), classes, digest, place, "")
    return OwnTask(device, data, description, train.n_batches, own.loss, own.metric)


def _image_task(
    settings: ModelSettings,
    source: ModelDescription | None,
    device: torch.device,
    model_classes: Sequence[str],
    whole: bool,
) -> ImageTask:
    chosen, n_workers = settings.data, settings.machine.num_workers
    if settings.keep_head:
        model_classes = hubs.imagenet_classes()
    classes = source.class_names if source else model_classes
    pixel_range = source.pixel_range if source else None
    known, unrecorded = _known_images(settings)
    data = distributed.main_first(
        lambda: load_data(chosen, device, n_workers, classes, whole, pixel_range, known)
    )
    folder = scan_if_folder(settings.model_dump()) if unrecorded and data.train else None
    if folder and folder.made:
        refuse_redrawn_splits(unrecorded, data)
    if settings.keep_head and (
        data.class_names != classes or hubs.card(settings.arch).n_classes != len(classes)
    ):
        raise InputError(
            f"The head of {settings.arch} does not fit these classes. It can be kept only for "
            "folders that are named by ImageNet's WordNet ids. For others, train a new one first: "
            "--strategy Dense --pretrained."
        )
    description = _description(
        settings,
        source,
        input_shape=data.info.input_shape,
        class_names=data.class_names,
        mean=chosen.mean,
        std=chosen.std,
        crop_share=data.info.crop_share,
        interpolation=data.info.interpolation,
        pixel_range=data.info.pixel_range,
    )
    _refuse_oversized(description, settings, len(data.test), device)
    return ImageTask(device, data, description, math.ceil(len(data.train) / chosen.batch_size))


def _known_images(settings: ModelSettings) -> tuple[ImageSplits | None, list[Run]]:
    """Find a folder's images that the source has met, so that none it trained on is scored.

    The source's chain of runs is followed back to the nearest record, which includes those before
    it. The runs on the way, which have none, are returned too.
    """
    out_dir, unrecorded = settings.machine.out_dir, list[Run]()
    if settings.data.dataset != FOLDER or not (name := getattr(settings, "checkpoint", None)):
        return None, []
    run: Run | None
    if isinstance(found := locate(name, out_dir), Run):
        run = found
    else:  # an exported file names its run
        metadata = read_metadata(found)
        run = Store(out_dir).run(metadata.run) if metadata else None
    for link in run.chain() if run and run.finished else ():
        if splits := link.image_splits():
            return splits, unrecorded
        unrecorded.append(link)
    return None, unrecorded


def _refuse_oversized(
    description: ModelDescription, settings: ModelSettings, n_images: int, device: torch.device
) -> None:
    """Refuse an image size at which not even the weights and one batch fit, before the system
    kills the process without a word.
    """
    shape: Any = description.input_shape
    size = shape[1]
    if size <= LARGEST_USUAL_SIZE or (available := memory_bytes(device)) is None:
        return
    n_weights = 0
    if factory := ARCHITECTURES.get(description.arch):  # their linear layers grow with the image
        with torch.device("meta"):
            model = factory(shape, len(description.class_names))
        n_weights = sum(parameter.numel() for parameter in model.parameters())
    # A run holds the weights twice more while it saves them, or as gradients and momentum.
    n_copies = 3 if isinstance(settings, RunSettings) else 1
    n_inputs = min(settings.data.forward_size, n_images) * math.prod(description.input_shape)
    if (needed := BYTES_PER_VALUE * (n_copies * n_weights + n_inputs)) > available:
        raise InputError(
            f"At --image_size {size}, {description.arch} and one batch need over "
            f"{needed / 1e9:,.0f} GB, and {device} has {available / 1e9:,.0f} GB. Lower "
            "--image_size or --chunk_size."
        )


def memory_bytes(device: torch.device) -> int | None:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if not hasattr(os, "sysconf"):
        return None
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
