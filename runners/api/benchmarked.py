"""Which model `benchmark` times, and beside which. Data is read only if nothing else tells the
inputs' shapes.
"""

import logging
from typing import Any

import torch
from torch import nn

from models.description import ModelDescription, build_model
from models.export.onnx_file import OnnxModel
from models.loading.user_code import is_from_file
from models.registry import LIVE
from models.structure.cost import share_of_zeros
from runners.api.evaluation import named_or_hub, task_for
from runners.api.lineage import ancestor, chain_of, first_dense, is_dense
from runners.api.loading import described_as
from runners.api.readback import Subject
from runners.resolve.own_data import naming_users_line
from runners.resolve.precedence import resolve_settings, stated_values
from runners.resolve.sources import Source, refuse_backbone
from runners.resolve.stored_sources import OnnxSource, RunSource, StoredSource
from runners.resolve.trust import refuse_unnamed_file
from strategies.settings import EvaluateSettings
from strategies.tasks.base import Task
from utilities.data.catalog import FOLDER, is_own
from utilities.errors import InputError
from utilities.seeding import CPU

logger = logging.getLogger("prunelab")

# With any of these, the settings are resolved as for `evaluate`, and may contradict a record.
STATING_THE_INPUTS = ("dataset", "data_dir", "image_size", "channels", "pretrained")


def model_and_source(given: dict[str, Any]) -> tuple[Subject, Subject | None]:
    """The source is the first dense model of a run's chain, or else the dense architecture. There
    is none if the model is dense itself, or if nothing builds its architecture.
    """
    origin, stated = named_or_hub(given), stated_values(EvaluateSettings, given)
    stored, arch = origin.described(), stated.get("arch")
    if stored:
        refuse_backbone(origin.name, stored, "benchmark")
    if stored and not any(stated.get(key) for key in STATING_THE_INPUTS):
        subject = _subject(origin, _with_named_code(origin, stored, arch))
    else:
        subject = _from_settings(origin, given, stored)
    if not subject.can_run:
        raise InputError(
            f"{origin.name} has no record of its inputs, which hold more than tensors and numbers. "
            "Pass --dataset FILE.py:FACTORY."
        )
    description = subject.description
    if isinstance(origin, OnnxSource) and not arch:
        if not stored or stored.arch.startswith(LIVE) or is_from_file(stored.arch):
            logger.info("To time the dense architecture beside this file, name it with --arch.")
            return subject, None
    elif is_dense(description, _sparsity(subject.model)):
        return subject, None
    run = first_dense(chain_of(origin.run)) if isinstance(origin, RunSource) else None
    return subject, ancestor(run, description, subject.inputs)


def _with_named_code(
    origin: Source, stored: ModelDescription, arch: str | None
) -> ModelDescription:
    if arch is not None:
        return described_as(stored, arch, origin.name)
    if isinstance(origin, RunSource):
        refuse_unnamed_file(stored.arch, origin.run)
    elif is_from_file(stored.arch) and not isinstance(origin, OnnxSource):
        raise InputError(
            f"{origin.name} was built by {stored.arch}. Name that file's place with --arch."
        )
    return stored


def _from_settings(
    origin: Source, given: dict[str, Any], stored: ModelDescription | None
) -> Subject:
    machine = {"device": "cpu", "threads": torch.get_num_threads()}
    settings = resolve_settings(EvaluateSettings, given | machine, origin)
    data = settings.data
    if is_own(data.dataset) or data.dataset == FOLDER:
        with naming_users_line(data.dataset):
            task = task_for(settings, origin, is_folder_named=given.get("data_dir") is not None)
            return _subject(origin, task.description, task)
    if stored is None:
        classes = tuple(map(str, range(data.info.n_classes)))
        shape = data.info.input_shape
        return _subject(
            origin,
            ModelDescription(
                arch=settings.arch, input_shape=shape, class_names=classes, mean=(), std=()
            ),
        )
    if stored.input_shape != data.info.input_shape:
        raise InputError(
            f"{origin.name} records its inputs, and they have another shape. Leave --dataset, "
            "--image_size and --channels out."
        )
    arch = settings.arch if given.get("arch") else None
    return _subject(origin, _with_named_code(origin, stored, arch))


def _subject(origin: Source, description: ModelDescription, task: Task | None = None) -> Subject:
    model: nn.Module
    if task and isinstance(origin, StoredSource):
        origin.check_data(task)
    if isinstance(origin, OnnxSource):
        model = OnnxModel.read(origin.path)
        if not description.has_own_data:
            model.check_fit(description.input_shape, len(description.class_names))
    elif isinstance(origin, StoredSource):
        model = origin.load(description, CPU)
    else:
        model = build_model(description, pretrained=True)
    recorded = description.inputs.noise() if description.inputs else None
    inputs = task.model_inputs(model) if task else recorded
    return Subject(origin.name, description, model.eval(), inputs)


def _sparsity(model: nn.Module) -> float:
    if isinstance(model, OnnxModel):
        return float(model.weight_counts().get("modular_sparsity", 0))
    return share_of_zeros(model)
