"""The loss of a user's own batch: the user's function, the model's own loss, or cross-entropy."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from strategies.tasks.base import Loss
from strategies.tasks.batch_roles import (
    IGNORED_LABEL,
    OWN_LOSS,
    BatchRoles,
    loss_in,
    named_entry,
    usual_call,
)
from strategies.training.objectives import (
    Forward,
    Outcome,
    distillation,
    relative_error,
    teacher_probabilities,
)
from strategies.training.teachers import LiveTeacher, features_of
from utilities.calls import Arguments, Positions, feed
from utilities.data.batch import OwnBatch
from utilities.errors import InputError
from utilities.modes import evaluating
from utilities.nesting import mapped, tensors_in
from utilities.settings.common import LossSettings


class NoLoss(InputError):
    """The batches have no classes as targets, and the model computes no loss."""


class _Captured(BaseException):
    """Ends the user's loss once it has called the model, whatever that function catches."""


@dataclass(frozen=True)
class OwnLoss:
    """The `Objective` on the user's own batches, with any distillation from a `teacher`."""

    function: Loss | None = None
    settings: LossSettings = field(default_factory=LossSettings)
    teacher: LiveTeacher | None = None
    has_accuracy: bool = True  # if the outputs and the labels have the shapes for one
    roles: BatchRoles = field(default_factory=BatchRoles, compare=False)

    def __call__(self, module: Forward, batch: OwnBatch) -> Outcome:
        return feed(module, lambda model: self._outcome(model, batch))

    def call(self, model: nn.Module, batch: OwnBatch) -> Arguments:
        """Return what this loss calls the model with, including any labels."""
        if self.function is None:
            return usual_call(model, _copied(batch.content))
        return _captured_arguments(self.function, model, batch.content)

    def _outcome(self, model: nn.Module, batch: OwnBatch) -> Outcome:
        with features_of(model, bool(self.settings.distill_features)) as features:
            loss, output = self._loss_and_output(model, batch)
        logits = logits_of(output)
        if (taught := self._distillation(output, features, batch)) is not None:
            share = self.settings.distill_weight
            loss = taught if loss is None else (1 - share) * loss + share * taught
        if loss is None:
            raise NoLoss(
                "These batches have no targets, and the model's output has no .loss, so there is "
                "nothing to train on. Pass (inputs, targets) or a loss of your own. IMP also "
                "learns without labels under recipe='fast' or distill=True."
            )
        labels = batch.labels if self.has_accuracy else None
        if labels is not None and logits is not None and _has_classes(logits, len(labels)):
            counts = labels >= 0  # PyTorch's losses ignore a label of -100
            return Outcome(loss, logits[counts], labels[counts])
        return Outcome(loss, loss.new_empty(len(batch), 0), loss.new_empty(len(batch)))

    def _loss_and_output(self, model: nn.Module, batch: OwnBatch) -> tuple[Tensor | None, Any]:
        if self.function is None:
            output = (call := self.call(model, batch))(model)
            loss, logits = loss_in(output, call), logits_of(output)
            smoothing = self.settings.label_smoothing
            if smoothing and loss is not None and _is_cross_entropy(loss, logits, batch.targets):
                loss = None
            if loss is None and batch.targets is not None:
                loss = cross_entropy(logits, batch.targets, smoothing)
            elif smoothing:
                raise InputError("--label_smoothing cannot change the model's own loss. Drop it.")
            return loss, output
        outputs: list[Any] = []
        with model.register_forward_hook(lambda *call: outputs.append(call[2])):
            loss = self.function(model, _copied(batch.content))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise InputError(f"The loss must return a tensor of one value, and returned a {found}.")
        return loss.reshape(()), outputs[0] if len(outputs) == 1 else None

    def _distillation(
        self, output: Any, features: dict[str, Tensor], batch: OwnBatch
    ) -> Tensor | None:
        """Return None without a teacher, or if only the blocks can be compared."""
        if (teacher := self.teacher) is None:
            return None
        call, weight = self.call(teacher.model, batch), self.settings.distill_features
        answer = None
        if self.settings.teacher_outputs == "recorded":
            answer = teacher.recorded(self.roles.inputs(teacher.model, call, batch.targets))
        # A live teacher gets the labels too, since a decoder may read them.
        wanted, taught = answer or teacher.answer(call, bool(weight))
        positions = self.roles.positions(teacher.model, call, batch.targets)
        loss = self._divergence(output, wanted, positions, batch)
        errors = [
            relative_error(own, taught[name])
            for name, own in features.items()
            if name in taught and own.shape == taught[name].shape and len(own) == len(batch)
        ]
        return loss + weight * torch.stack(errors).mean() if errors and loss is not None else loss

    def _divergence(
        self, output: Any, wanted: Any, positions: Positions, batch: OwnBatch
    ) -> Tensor | None:
        """Return the divergence of class scores, or else the mean relative squared error of all
        outputs.
        """
        logits, taught = logits_of(output), logits_of(wanted)
        if logits is None or taught is None or logits.shape != taught.shape:
            if self.settings.distill_blocks and not self.settings.distill_last_blocks:
                return None
            raise InputError("--distill needs a model that gives a tensor, in training as in use.")
        if (axis := self._class_axis(wanted, taught, batch)) is None:
            pairs = zip(positions.in_outputs(output), positions.in_outputs(wanted), strict=False)
            errors = [relative_error(a, b) for a, b in pairs if a.shape == b.shape and a.numel()]
            return torch.stack(errors).mean() if errors else logits.sum() * 0
        own, target = (
            positions.in_output(t.movedim(axis, -1)).flatten(0, -2)
            for t in (logits, taught.float())
        )
        if not len(own):  # their mean would be 0 / 0
            return own.sum()
        return distillation(own, teacher_probabilities(target, self.settings), self.settings)

    def _class_axis(self, output: Any, logits: Tensor, batch: OwnBatch) -> int | None:
        """Return None unless the output's name, the targets or the settings show that it holds
        class scores.
        """
        targets, is_tensor = batch.targets, isinstance(batch.targets, Tensor)
        if logits.dim() < 2 or (
            is_tensor and targets.shape == logits.shape and not _are_probabilities(targets, logits)
        ):
            return None  # several labels a sample, or values to regress on
        is_named = named_entry(output, "logits") is not None
        if not is_named and self.has_accuracy and is_tensor and not targets.is_floating_point():
            axis = 1 if targets.shape[1:] == logits.shape[2:] else -1
        elif is_named or self.settings.distill_mode == "hard":
            axis = 1 if logits.dim() > 3 else -1
        else:
            return None
        return axis if logits.shape[axis] > 1 else None


def logits_of(output: Any) -> Tensor | None:
    """Return the main output: what it calls `logits`, or else its first tensor of samples."""
    found = named_entry(output, "logits")
    return next((t for t in tensors_in(output) if t.dim()), None) if found is None else found


def _has_classes(logits: Tensor, n_samples: int) -> bool:
    return logits.dim() == 2 and len(logits) == n_samples and logits.shape[1] > 1


def _copied(content: Any) -> Any:
    """A model may change its inputs in place, and a loss may take the labels out of its dict. The
    user's data, the teacher and the next epoch still need them as they were.
    """
    return mapped(torch.clone, content)


def _captured_arguments(loss: Loss, model: nn.Module, content: Any) -> Arguments:
    # The first stays if the loss calls only parts of the model.
    found = [Arguments((_copied(content),), through=loss)]

    def capture(_model: nn.Module, positional: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        found.append(Arguments(positional, keywords))
        raise _Captured

    hook = model.register_forward_pre_hook(capture, with_kwargs=True, prepend=True)
    with hook, evaluating(model), contextlib.suppress(_Captured):
        loss(model, _copied(content))
    return found[-1]


def _is_cross_entropy(loss: Tensor, logits: Tensor | None, targets: Any) -> bool:
    """The mean of no labels is not a number, and tells nothing."""
    with contextlib.suppress(NoLoss):
        plain = cross_entropy(logits, targets).float()
        return bool(loss.isnan() or torch.isclose(loss.float(), plain, rtol=1e-4))
    return False


def cross_entropy(logits: Tensor | None, targets: Any, smoothing: float = 0.0) -> Tensor:
    """The classes may be on the second axis, as PyTorch has them, or on the last."""
    if logits is not None and isinstance(targets, Tensor) and logits.dim() > 1:
        if targets.shape == logits.shape[:-1] and targets.shape[1:] != logits.shape[2:]:
            logits = logits.movedim(-1, 1)
        are_labels = not targets.is_floating_point() and targets.shape[1:] == logits.shape[2:]
        if logits.shape[1] > 1 and (are_labels or _are_probabilities(targets, logits)):
            targets = targets.long() if are_labels else targets
            if are_labels and (targets == IGNORED_LABEL).all():  # their mean would be 0 / 0
                return logits.sum() * 0
            return functional.cross_entropy(logits, targets, label_smoothing=smoothing)
    outputs, wanted = (
        f"{t.dtype} {list(t.shape)}" if isinstance(t, Tensor) else f"a {type(t).__name__}"
        for t in (logits, targets)
    )
    raise NoLoss(
        f"The default loss is cross-entropy, and these are no logits and classes: the output is "
        f"{outputs}, and the targets are {wanted}. {_remedy(logits, targets)}"
    )


def _remedy(logits: Tensor | None, targets: Any) -> str:
    if logits is not None and isinstance(targets, Tensor) and len(targets) == targets.numel():
        if logits.numel() == len(logits) and set(targets.unique().tolist()) <= {0, 1}:
            return "For two classes on one output: " + OWN_LOSS.format(
                "binary_cross_entropy_with_logits"
            )
        if _has_classes(logits, len(targets)) and (targets == targets.long()).all():
            return "If they are classes, pass them as targets.flatten().long()."
    return OWN_LOSS.format("mse_loss")


def _are_probabilities(targets: Tensor, logits: Tensor) -> bool:
    """Cross-entropy would take a regression's targets too, and silently learn nonsense."""
    is_alike = targets.is_floating_point() and targets.shape == logits.shape
    return is_alike and bool((targets >= 0).all() and ((targets.sum(1) - 1).abs() < 1e-2).all())
