"""Tuning biases, thresholds or weights on the whole model, by distillation from the float one."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from models.quantized.layers import Quantizer
from models.quantized.model import QuantizedModel
from models.structure.layers import select_parameters
from strategies.base import Context, Stage
from strategies.quantization.calibration_set import CalibrationSet, main_output
from strategies.quantization.settings import PTQSettings
from strategies.tasks.base import Task
from strategies.training.objectives import (
    Classification,
    Forward,
    LiveTeacher,
    Objective,
    Outcome,
    RecordedTeacher,
    distillation,
    teacher_probabilities,
)
from utilities.data.batch import Batch
from utilities.data.training_batches import TrainingBatches
from utilities.errors import InputError
from utilities.schedules import Schedule
from utilities.settings.training import LossSettings
from utilities.tensors import Weights, cloned

STEPS_BETWEEN_CHECKS = 100
# The rate falls tenfold at each of these: steps, or with weights passes over the calibration set.
MILESTONES, MILESTONES_WITH_WEIGHTS = (800, 1200), (2, 10)
RATE_WITH_WEIGHTS, RATE_ON_SQUARED_ERROR = 1e-4, 1e-3
ONLY_DISTILLATION = LossSettings(distill=True, distill_weight=1)


@dataclass(frozen=True)
class RepeatedBatches:
    """One long epoch, of as many passes as it takes to make `steps_per_epoch` batches."""

    passes: TrainingBatches
    steps_per_epoch: int

    @property
    def images_per_epoch(self) -> int:
        n_passes, rest = divmod(self.steps_per_epoch, self.passes.steps_per_epoch)
        per_batch = self.passes.batch_size * self.passes.augmentation.duplicates
        return n_passes * self.passes.images_per_epoch + rest * per_batch

    def epoch_seed(self, epoch: int) -> int:
        return self.passes.epoch_seed(epoch)

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        first, skipped = divmod(start, self.passes.steps_per_epoch)
        passes = (self.passes.epoch(n, skipped * (n == first)) for n in itertools.count(first))
        return itertools.islice(itertools.chain.from_iterable(passes), self.steps_per_epoch - start)


class Tuning:
    def __init__(
        self,
        model: QuantizedModel,
        settings: PTQSettings,
        calibration: CalibrationSet,
        masks: Mapping[str, Tensor],
    ) -> None:
        self.model, self.settings, self.calibration = model, settings, calibration
        # What it minimises, whatever judges the stages. Neither needs a label.
        self.loss_kind = "mse" if settings.grids.calibration_loss == "mse" else "kl"
        self.parameters = tuned_parameters(model, settings)
        self.masks = masks if "weights" in settings.tuning.tune else {}
        self.anchors: Weights = {}  # the weights that constrained rounding stays near
        self.best: tuple[float, Weights] | None = None

    def begin(self) -> None:
        if self.settings.tuning.constrained_rounding:
            layers = self.model.quantized_layers().items()
            self.anchors = cloned({name: layer.weight for name, layer in layers})
        self._keep_if_best()

    def stage(self, name: str, context: Context) -> Stage:
        settings, calibration = self.settings, self.calibration
        size, stream = settings.tuning.tuning_batch_size, "tuning"
        passes = TrainingBatches(
            calibration.split,
            size,
            settings.seed,
            settings.augmentation,
            settings.data.chunk_size,
            stream,
        )
        return Stage(
            name,
            self.model,
            RepeatedBatches(passes, settings.tuning.tuning_steps),
            self._optimizer(),
            self._schedule(passes.steps_per_epoch),
            1,
            self._objective(context.task),
        )

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        self.model.project_grids()
        for name, anchor in self.anchors.items():
            layer = self.model.quantized_layers()[name]
            # A clamp, and no snap to the grid, which would erase every update below half a step.
            codes = layer.weight_quantizer.codes(anchor)
            layer.weight.clamp_(*(layer.weight_quantizer.decoded(codes + n) for n in (-1, 1)))
        for key, mask in self.masks.items():
            self.model.get_parameter(key).mul_(mask)
        if (step + 1) % STEPS_BETWEEN_CHECKS == 0:
            self._keep_if_best()

    def finish(self) -> None:
        """Go back to the state of the lowest divergence."""
        if self.settings.tuning.tuning_steps % STEPS_BETWEEN_CHECKS:
            self._keep_if_best()
        assert self.best is not None
        self.model.load_state_dict(self.best[1])
        self.anchors, self.best = {}, None

    def state_dict(self) -> dict[str, Any]:
        return {"anchors": self.anchors, "best": self.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        device = self.parameters[0].device
        self.anchors = {name: anchor.to(device) for name, anchor in state["anchors"].items()}
        self.best = state["best"]

    def _keep_if_best(self) -> None:
        divergence = self.calibration.loss(self.model, self.loss_kind)
        if self.best is None or divergence < self.best[0]:
            self.best = divergence, cloned(self.model.state_dict())

    def _optimizer(self) -> torch.optim.Optimizer:
        """The curvature of a squared error depends on the data's units, so no rate of SGD suits
        every model. Adam's steps do not, and each tensor's are a share of its size.
        """
        if self.loss_kind == "mse":
            sizes = (float(p.detach().square().mean().sqrt()) or 1.0 for p in self.parameters)
            pairs = zip(self.parameters, sizes, strict=True)
            return torch.optim.Adam([{"params": [p], "rate_multiplier": s} for p, s in pairs])
        group = {"params": self.parameters, "rate_multiplier": 1.0}
        return torch.optim.SGD(
            [group], momentum=0.9 if "weights" in self.settings.tuning.tune else 0
        )

    def _objective(self, task: Task) -> Objective:
        settings, calibration = self.settings, self.calibration
        if self.loss_kind == "mse" or task.description.has_own_data:
            return self._imitation
        teacher = (
            LiveTeacher(calibration.reference)
            if settings.augments()
            else RecordedTeacher(
                calibration.float_logits, task.data, settings.tuning.tuning_batch_size
            )
        )
        averages = settings.augmentation.average_outputs
        return Classification(self.model, ONLY_DISTILLATION, averages, teacher)

    def _imitation(self, module: Forward, batch: Batch) -> Outcome:
        """For outputs of any form, and samples without labels."""
        output = module(batch.images)
        if self.loss_kind == "mse":
            loss = self.calibration.squared_error(output, batch.images)
        else:
            wanted = self.calibration.float_logits[batch.indices]
            probabilities = teacher_probabilities(wanted, ONLY_DISTILLATION)
            loss = distillation(main_output(output), probabilities, ONLY_DISTILLATION)
        return Outcome(loss, loss.new_empty(len(batch), 0), loss.new_empty(len(batch)))

    def _schedule(self, steps_per_pass: int) -> Schedule:
        rate, milestones = RATE_ON_SQUARED_ERROR, list(MILESTONES)
        if self.loss_kind == "kl":
            rate = 0.1 / self.calibration.float_logits.shape[1]
        if "weights" in self.settings.tuning.tune:
            rate, milestones = (
                RATE_WITH_WEIGHTS,
                [n * steps_per_pass for n in MILESTONES_WITH_WEIGHTS],
            )
        first = self.settings.tuning.tuning_rate or rate
        return lambda step: first / 10 ** sum(step >= milestone for milestone in milestones)


def tuned_parameters(model: QuantizedModel, settings: PTQSettings) -> list[nn.Parameter]:
    """A frozen layer keeps its own input's thresholds too."""
    chosen = select_parameters(model, set(settings.tuning.tune) - {"thresholds"}, "tune")
    if "thresholds" in settings.tuning.tune:
        grids = (module for module in model.modules() if isinstance(module, Quantizer))
        chosen.update(part for grid in grids for part in grid.parameters())
    frozen = select_parameters(model, settings.optimization.frozen, "frozen")
    for layer in model.quantized_layers().values():
        if layer.site.owns_quantizer and frozen.issuperset(layer.parameters()):
            frozen.update(layer.site.quantizer.parameters())
    if not (parameters := [p for p in model.parameters() if p in chosen - frozen]):
        raise InputError("--tune and --frozen leave nothing of this model to tune.")
    return parameters
