"""What a stage minimises."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.structure.layers import weight_axes
from strategies.training.teachers import LiveTeacher, RecordedTeacher, Teacher
from utilities.calls import Arguments
from utilities.data.batch import Batch, OwnBatch
from utilities.modes import unfused_transformers
from utilities.nesting import tensors_in
from utilities.settings.common import LossSettings

LISTS = (nn.Sequential, nn.ModuleList)
# A relative error this large shows that the teacher's block gives nearly nothing.
ERROR_OF_A_SILENT_BLOCK = 10


class Outcome(NamedTuple):
    loss: Tensor  # mean over the batch
    logits: Tensor  # without a column if the task has no classes
    targets: Tensor  # one label for each row of logits

    def counted(self, batch: Batch | OwnBatch) -> "Outcome":
        """Drop the samples if they are another process's, so that metrics count each one once."""
        return self if batch.share else Outcome(self.loss, self.logits[:0], self.targets[:0])


Forward = Callable[[Tensor], Any]  # a stage's module, as the loop wraps it
Objective = Callable[[Forward, Any], Outcome]  # of a batch from the same task


def classification(module: Forward, batch: Batch) -> Outcome:
    """Compute the plain cross-entropy that evaluation measures. Duplicates are averaged."""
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
    """Return the mean squared error, as a share of the mean square of what is wanted."""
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
        mix = batch.mix
        with ExitStack() as hooks:
            if mix and mix.site:
                site = self.model.get_submodule(mix.site)
                hooks.enter_context(site.register_forward_hook(lambda *call: mix.apply(call[2])))
            # A model may change its input in place, and the teacher reads it too.
            logits = module(batch.images if self.teacher is None else batch.images.clone())
        logits = batch.averaged(logits) if self.average_outputs else logits
        targets = self._per_row(batch, batch.targets)
        loss = self._cross_entropy(logits, targets)
        if mix:
            loss = mix.blend(loss, self._cross_entropy(logits, self._per_row(batch, mix.targets)))
        if self.teacher is not None:
            share, taught = self.settings.distill_weight, self._teacher_targets(batch, self.teacher)
            loss = (1 - share) * loss + share * distillation(logits, taught, self.settings)
        return Outcome(loss, logits, targets)

    def _cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        smoothing = self.settings.label_smoothing
        return functional.cross_entropy(logits, targets, label_smoothing=smoothing)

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


def with_blocks(
    objective: Objective,
    model: nn.Module,
    teacher: Teacher | None,
    settings: LossSettings,
    arguments: Callable[[nn.Module, Any], Arguments],
) -> Objective:
    """Add the weighted mean relative squared error between the model's blocks and the
    teacher's. The objective must run both models. A block that has lost channels is left out, and
    so is the padding of the `arguments` that a model gets of a batch.
    """
    if not ((weight := settings.distill_blocks) and isinstance(teacher, LiveTeacher)):
        return objective
    names, taught_by = block_names(model), teacher.model
    if settings.distill_last_blocks:
        names = list({name.rpartition(".")[0]: name for name in names}.values())

    def outcome_of(module: Forward, batch: Any) -> Outcome:
        with (
            unfused_transformers(),
            _outputs_of(model, names) as own,
            _outputs_of(taught_by, names) as taught,
        ):
            outcome = objective(module, batch)
        counted = arguments(taught_by, batch).positions.in_layer
        errors = [
            relative_error(counted(name, output), counted(name, wanted))
            for name in names
            for output, wanted in zip(own[name], taught[name], strict=False)
            if output.shape == wanted.shape
        ]
        if settings.distill_last_blocks:  # One of the few would else outweigh all the other terms.
            errors = [error for error in errors if error <= ERROR_OF_A_SILENT_BLOCK]
        if not errors:
            return outcome
        return outcome._replace(loss=outcome.loss + weight * torch.stack(errors).mean())

    return outcome_of


def block_names(model: nn.Module) -> list[str]:
    """Name the outermost members of lists that hold layers, such as `layer1.0` or
    `transformer.h.3`. A model without any has its layers for blocks.
    """
    layers = [name for name, layer in model.named_modules() if weight_axes(layer)]
    return list(_blocks_in(model, "")) or layers


def _blocks_in(module: nn.Module, prefix: str) -> Iterator[str]:
    for name, child in module.named_children():
        holds_layers = not weight_axes(child) and any(map(weight_axes, child.modules()))
        if isinstance(module, LISTS) and holds_layers and type(child) not in LISTS:
            yield prefix + name
        else:
            yield from _blocks_in(child, f"{prefix}{name}.")


@contextmanager
def _outputs_of(model: nn.Module, names: list[str]) -> Iterator[dict[str, list[Tensor]]]:
    """Collect each block's first float output at each call. A later operation in place changes
    the student's and the teacher's alike, so they need not be copied.
    """
    outputs: dict[str, list[Tensor]] = defaultdict(list)

    def keep(name: str, _block: nn.Module, _inputs: Any, output: Any) -> None:
        outputs[name] += [t for t in tensors_in(output) if t.is_floating_point()][:1]

    with ExitStack() as hooks:
        for name in names:
            block = model.get_submodule(name)
            hooks.enter_context(block.register_forward_hook(partial(keep, name)))
        yield outputs
