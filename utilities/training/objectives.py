"""What a stage minimises."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from utilities.data.batch import Batch
from utilities.data.own_split import OwnBatch
from utilities.settings.recipe import LossSettings
from utilities.training.teachers import LiveTeacher, RecordedTeacher, Teacher


class Outcome(NamedTuple):
    loss: Tensor  # mean over the batch
    logits: Tensor  # without a column if the task has no classes
    targets: Tensor  # one label for each row of logits

    def counted(self, batch: Batch | OwnBatch) -> "Outcome":
        """Without the samples if they only stood in, so that metrics count each one once."""
        return self if batch.share else Outcome(self.loss, self.logits[:0], self.targets[:0])


Forward = Callable[[Tensor], Any]  # a stage's module, as the loop wraps it
Objective = Callable[[Forward, Any], Outcome]  # of a batch from the same task


def classification(module: Forward, batch: Batch) -> Outcome:
    """Plain cross-entropy, as evaluation measures it; the logits of duplicates are averaged."""
    logits = batch.averaged(module(batch.images))
    return Outcome(functional.cross_entropy(logits, batch.targets), logits, batch.targets)


def teacher_probabilities(logits: Tensor, settings: LossSettings) -> Tensor:
    if settings.distill_mode == "hard":
        return logits.new_zeros(logits.shape).scatter_(1, logits.argmax(1, keepdim=True), 1.0)
    return (logits / settings.distill_temperature).softmax(1)


def distillation(logits: Tensor, probabilities: Tensor, settings: LossSettings) -> Tensor:
    if settings.distill_mode == "hard":
        return functional.cross_entropy(logits, probabilities)
    temperature = settings.distill_temperature
    own = (logits.float() / temperature).log_softmax(1)
    # Summed over the classes, and averaged over the samples only.
    return temperature**2 * functional.kl_div(own, probabilities, reduction="batchmean")


def relative_error(output: Tensor, wanted: Tensor) -> Tensor:
    """The mean squared error, as a share of the mean square of what is wanted."""
    wanted = wanted.float()
    power = torch.linalg.vector_norm(wanted).square() / wanted.numel()
    return functional.mse_loss(output.float(), wanted) / power.clamp(min=1e-12)


class Classification:
    """Cross-entropy with label smoothing, mixed samples, duplicates and distillation."""

    def __init__(
        self,
        model: nn.Module,
        settings: LossSettings,
        average_outputs: bool = False,
        teacher: Teacher | None = None,
    ) -> None:
        """`model` is the plain model, in which mixup's sites are looked up."""
        self.model, self.settings, self.teacher = model, settings, teacher
        self.average_outputs = average_outputs
        if isinstance(teacher, RecordedTeacher):
            # Inside a step, the kernels would depend on which step a resumed run begins with.
            self._recorded = teacher.table

    def __call__(self, module: Forward, batch: Batch) -> Outcome:
        with self._mixing_inside(batch):
            # A model may change its input in place, and the teacher reads it too.
            logits = module(batch.images if self.teacher is None else batch.images.clone())
        logits = batch.averaged(logits) if self.average_outputs else logits
        targets = self._per_row(batch, batch.targets)
        loss = self._cross_entropy(logits, targets)
        if mix := batch.mix:
            loss = mix.blend(loss, self._cross_entropy(logits, self._per_row(batch, mix.targets)))
        if self.teacher is not None:
            share, taught = self.settings.distill_weight, self._teacher_targets(batch, self.teacher)
            loss = (1 - share) * loss + share * distillation(logits, taught, self.settings)
        return Outcome(loss, logits, targets)

    def _cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(
            logits, targets, label_smoothing=self.settings.label_smoothing
        )

    def _teacher_targets(self, batch: Batch, teacher: Teacher) -> Tensor:
        """A live teacher sees mixed images. Any other mixing is applied to the probabilities."""
        mix = batch.mix
        if not isinstance(teacher, LiveTeacher):
            targets = self._probabilities(self._recorded[batch.indices])
            if mix:
                targets = mix.blend(targets, self._probabilities(self._recorded[mix.indices]))
            return self._per_row(batch, targets)
        logits = teacher.logits(batch.images)
        targets = self._probabilities(batch.averaged(logits) if self.average_outputs else logits)
        return mix.apply(targets) if mix and mix.site else targets

    def _probabilities(self, logits: Tensor) -> Tensor:
        return teacher_probabilities(logits, self.settings)

    def _per_row(self, batch: Batch, per_sample: Tensor) -> Tensor:
        if self.average_outputs or batch.n_copies == 1:
            return per_sample
        return per_sample.repeat_interleave(batch.n_copies, dim=0)

    @contextmanager
    def _mixing_inside(self, batch: Batch) -> Iterator[None]:
        if not (mix := batch.mix) or not mix.site:
            yield
            return
        site = self.model.get_submodule(mix.site)
        with site.register_forward_hook(lambda _module, _inputs, output: mix.apply(output)):
            yield
