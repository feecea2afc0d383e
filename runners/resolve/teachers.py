"""The teacher that `--teacher` names: a run, a weights file, or the logits that a run recorded."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from models.description import ModelDescription
from models.loading.user_code import is_from_file
from models.loading.weights import load_model
from models.registry import canonical_arch
from runners.resolve import trust
from runners.resolve.sources import refuse_backbone
from runners.resolve.stored_sources import RunSource, StoredSource, source_at
from strategies.settings import RunSettings
from strategies.tasks.base import Task
from strategies.training.teachers import (
    LiveTeacher,
    RecordedTeacher,
    Renormalised,
    Teacher,
    make_teacher,
)
from utilities import distributed
from utilities.errors import InputError
from utilities.files import hash_value, write_bytes
from utilities.store import TEACHER_LOGITS, Run
from utilities.tensors import serialise, weights_sha256

logger = logging.getLogger("prunelab")

LOGITS_KEY = "teacher_logits"  # of a table with a row for each image of the official training set


@dataclass(frozen=True)
class NamedTeacher:
    teacher: Teacher
    fingerprint: str  # of the model, with its normalisation
    unseeded_identity: dict[str, Any]

    def keep_logits(self, run: Run, task: Task) -> None:
        """Store recorded logits, so that a later run can learn from them without the teacher."""
        if run.is_stored and distributed.is_main() and isinstance(self.teacher, RecordedTeacher):
            tensors = {LOGITS_KEY: self.teacher.table}
            origin = {"model": self.fingerprint, "data": task.data.identity}
            content = serialise(tensors, origin | {"sha256": weights_sha256(tensors)})
            write_bytes(run.path / TEACHER_LOGITS, content)


def live_teacher(model: nn.Module, device: torch.device) -> NamedTeacher:
    """Make a teacher of a module that was passed to a function."""
    teacher = LiveTeacher(model)
    teacher.model.to(device)
    digest = weights_sha256(teacher.model.state_dict())
    return NamedTeacher(teacher, digest, {"weights_sha256": digest})


def load_teacher(settings: RunSettings, task: Task) -> NamedTeacher | None:
    options, student, size = settings.loss, task.description, settings.data.forward_size
    if options.teacher is None:
        return None
    source = source_at(options.teacher, settings.machine.out_dir)
    if source.path.is_file() and (recorded := _read_logits(source.path, task.data.identity)):
        if options.teacher_outputs != "recorded":
            raise InputError(
                f"{options.teacher} holds logits, so it needs --teacher_outputs recorded."
            )
        table, fingerprint = recorded
        teacher: Teacher = RecordedTeacher(table, task.images, size)
        return NamedTeacher(teacher, fingerprint, {"weights_sha256": fingerprint})
    description = source.described() or student.stock()
    _check_suits(source.name, description, student, settings.data.dataset)
    model = _load(source, description, settings, task)
    given, wanted = (student.mean, student.std), (description.mean, description.std)
    fingerprint = hash_value([weights_sha256(model.state_dict()), *wanted])
    if given != wanted and student.mean and description.mean:
        model = Renormalised(model, given, wanted).to(task.device)
    teacher = make_teacher(model, options.teacher_outputs, task.data, size)
    identity = source.unseeded_identity(fingerprint, None)
    return NamedTeacher(teacher, fingerprint, {k: v for k, v in identity.items() if k != "history"})


def _load(
    source: StoredSource, description: ModelDescription, settings: RunSettings, task: Task
) -> nn.Module:
    if isinstance(source, RunSource):
        if settings.loss.teacher_arch:
            raise InputError(f"{source.name} knows its architecture. Leave --teacher_arch out.")
        trust.refuse_unnamed_file(description.arch, source.run)
        return source.load(description, task.device)
    # A weights file never chooses code to run.
    own = settings.arch if is_from_file(description.arch) else description.arch
    trust.remember(arch := canonical_arch(settings.loss.teacher_arch or own))
    description = description.model_copy(update={"arch": arch})
    return load_model(description, source.weights(), str(source.path), task.device, "teacher_arch")


def _read_logits(path: Path, data: str) -> tuple[Tensor, str] | None:
    """Return the logits and their model's fingerprint, or None if the file holds something else."""
    try:
        with safe_open(path, "pt") as file:
            if file.keys() != [LOGITS_KEY]:
                return None
            table, metadata = file.get_tensor(LOGITS_KEY), file.metadata() or {}
    except (SafetensorError, OSError):
        return None
    if metadata.get("sha256") != weights_sha256({LOGITS_KEY: table}):
        raise InputError(f"{path} is damaged. Name the teacher itself, to record its logits again.")
    if metadata["data"] != data:
        raise InputError(
            f"{path} was recorded on other images: the data set, a subset or the normalisation "
            "differs. Name the teacher itself, to record its logits again."
        )
    return table, metadata["model"]


def _check_suits(
    name: str, teacher: ModelDescription, student: ModelDescription, dataset: str
) -> None:
    refuse_backbone(name, teacher, "--teacher")
    if (teacher.input_shape, teacher.class_names) != (student.input_shape, student.class_names):
        raise InputError(
            f"The teacher {name} was trained on other images or classes than {dataset}'s. Name "
            "one that was trained on them."
        )
    if (taught := teacher.pixel_range) and student.pixel_range not in (None, taught):
        raise InputError(
            f"The teacher {name} scales its images otherwise. Pass its scale: "
            f'--pixel_range "{list(taught)}".'
        )
    if student.pixel_range and not taught:
        logger.warning(
            "The teacher %s records no --pixel_range, and gets the images at %s.",
            name,
            list(student.pixel_range),
        )
