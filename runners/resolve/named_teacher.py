"""The teacher that `--teacher` names: a run, a weights file, or recorded logits."""

import logging
from dataclasses import dataclass
from typing import Any

from models.description import ModelDescription
from runners.resolve.locating import source_at
from runners.resolve.sources import refuse_backbone
from strategies.settings import RunSettings
from strategies.tasks.base import Task
from strategies.training.objectives import RecordedTeacher, Renormalised, Teacher, make_teacher
from utilities.errors import InputError
from utilities.files import hash_value
from utilities.tensors import weights_sha256

logger = logging.getLogger("prunelab")


@dataclass(frozen=True)
class NamedTeacher:
    teacher: Teacher
    fingerprint: str  # of the model, with its normalisation
    recipe: dict[str, Any]


def load_teacher(settings: RunSettings, task: Task) -> NamedTeacher | None:
    options, student, size = settings.loss, task.description, settings.data.forward_size
    if options.teacher is None:
        return None
    source = source_at(options.teacher, settings.machine.out_dir)
    if recording := source.recorded_logits(task):
        if options.teacher_outputs != "recorded":
            raise InputError(
                f"{options.teacher} holds logits, so it needs --teacher_outputs recorded."
            )
        recorded = RecordedTeacher(recording.table, task.images, size)
        return NamedTeacher(recorded, recording.model, {"weights_sha256": recording.model})
    description = source.described() or student.stock()
    _check_suits(source.name, description, student, settings.data.dataset)
    model = source.teacher(description, settings, task.device)
    fingerprint = hash_value(
        [weights_sha256(model.state_dict()), description.mean, description.std]
    )
    given, wanted = (student.mean, student.std), (description.mean, description.std)
    if given != wanted and student.mean and description.mean:
        model = Renormalised(model, given, wanted).to(task.device)
    teacher = make_teacher(model, options.teacher_outputs, task.data, size)
    recipe = source.recipe(fingerprint, None)
    return NamedTeacher(teacher, fingerprint, {k: v for k, v in recipe.items() if k != "history"})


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
