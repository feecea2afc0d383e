"""The stages that work on the whole model: BatchNorm tuning, bias correction, distillation and
Powell's search of the grids.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from models.quantized.conversion import FoldedNorm
from models.quantized.layers import QuantizedLayer
from models.quantized.model import QuantizedModel
from models.structure.layers import select_parameters
from strategies.base import Stage
from strategies.quantization.calibration import CalibrationSet, main_output
from strategies.quantization.settings import PTQSettings
from strategies.tasks.base import Task
from strategies.training.objectives import (
    Classification,
    Forward,
    Objective,
    Outcome,
    distillation,
    teacher_probabilities,
)
from strategies.training.teachers import LiveTeacher, RecordedTeacher, Teacher
from utilities.data.batch import Batch
from utilities.data.splits import TrainingBatches
from utilities.errors import InputError
from utilities.schedules import Schedule
from utilities.settings.common import AugmentationSettings, LossSettings
from utilities.tensors import Weights, cloned

NORM_MOMENTUM, NORM_BATCH_SIZE = 0.1, 200
STEPS_BETWEEN_CHECKS = 100
# The rate falls tenfold at each of these: steps, or with weights passes over the calibration set.
MILESTONES, MILESTONES_WITH_WEIGHTS = (800, 1200), (2, 10)
RATE_WITH_WEIGHTS, RATE_ON_SQUARED_ERROR = 1e-4, 1e-3
ONLY_DISTILLATION = LossSettings(distill=True, distill_weight=1)
LEAST_FACTOR, MOST_FACTOR = 0.1, 2.0
# The tolerance of a line search, in units of the starting range. It takes about eight passes.
TOLERANCE = 0.05


class ReconstructedNorm(_BatchNorm):
    """A BatchNorm after a folded layer, which starts as the identity."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, layer: QuantizedLayer, folded: FoldedNorm) -> None:
        super().__init__(len(folded.beta), folded.eps, NORM_MOMENTUM, device=layer.bias.device)
        with torch.no_grad():
            self.running_mean.copy_(folded.beta)
            self.running_var.copy_(folded.gamma.square())
            self.weight.copy_((folded.gamma.square() + folded.eps).sqrt())
            self.bias.copy_(folded.beta)
        # A step that several channels share cannot take a factor for each.
        self.rescales = layer.weight_quantizer.range.shape == layer.bias.shape
        # A constant channel, such as a pruned filter, would get an ever larger factor.
        self.varies = torch.zeros_like(layer.bias, dtype=torch.bool)

    def _check_input_dim(self, input: Tensor) -> None:
        pass

    def forward(self, outputs: Tensor) -> Tensor:
        axes, shape = [0, *range(2, outputs.dim())], (-1, *[1] * (outputs.dim() - 2))
        self.varies |= outputs.amax(axes) > outputs.amin(axes)
        normalised = super().forward(outputs)
        if not self.rescales:
            mean = outputs.mean(axes) if self.training else self.running_mean
            normalised = outputs + (self.bias - mean).view(shape)
        return normalised.where(self.varies.view(shape), outputs)

    @torch.no_grad()
    def fold_into(self, layer: QuantizedLayer) -> None:
        """Fold the norm in. The steps grow with the weights, so that the codes stay as they are."""
        factors = self.weight / (self.running_var + self.eps).sqrt()
        factors = factors.where(self.varies & self.rescales, 1)
        layer.fold(factors, self.running_mean * self.varies, self.bias * self.varies)
        for part in layer.weight_quantizer.parameters() if self.rescales else ():
            part.mul_(factors)
        layer.project()


@torch.no_grad()
def measured_norms(calibration: CalibrationSet) -> dict[str, FoldedNorm]:
    """Measure the mean and deviation of the folded layers' outputs in the float model.

    β and γ are those only on the samples that it was trained on, with their augmentation.
    """
    reference = calibration.reference
    layers = reference.quantized_layers()
    names = {layers[name].site.output: name for name in reference.folded_norms}
    sums: dict[str, Tensor] = {}
    for inputs in calibration.batches():
        for node, outputs in reference.values_at(inputs, names):
            variance, mean = torch.var_mean(outputs, [0, *range(2, outputs.dim())], correction=0)
            moments = torch.stack([mean.double(), variance + mean.double().square()])
            sums[names[node]] = sums.get(names[node], 0) + moments * len(inputs) / len(calibration)
    return {
        name: replace(
            reference.folded_norms[name],
            gamma=(square - mean.square()).clamp(min=0).sqrt().float(),
            beta=mean.float(),
        )
        for name, (mean, square) in sums.items()
    }


@contextmanager
def reconstructed_norms(
    model: QuantizedModel, targets: Mapping[str, FoldedNorm]
) -> Iterator[dict[str, ReconstructedNorm]]:
    """Within the block, each folded layer has its BatchNorm again, in evaluation mode."""
    layers, norms = model.quantized_layers(), {}
    with ExitStack() as hooks:
        for name, folded in targets.items():
            norm = norms[name] = ReconstructedNorm(layers[name], folded).eval()
            hooks.enter_context(
                layers[name].register_forward_hook(lambda _m, _i, out, norm=norm: norm(out))
            )
        yield norms


def tune_norms(
    model: QuantizedModel, batches: Iterable[Tensor], targets: Mapping[str, FoldedNorm]
) -> dict[str, ReconstructedNorm]:
    """Estimate the folded BatchNorms' statistics again in the quantized model, and fold them in."""
    with reconstructed_norms(model, targets) as norms, torch.no_grad():
        for norm in norms.values():
            norm.train()
        for inputs in batches:
            model(inputs)
    for name, norm in norms.items():
        norm.eval().fold_into(model.quantized_layers()[name])
    return norms


@torch.no_grad()
def mean_errors(
    model: QuantizedModel, calibration: CalibrationSet, names: Collection[str]
) -> dict[str, Tensor]:
    """Average each output channel's error over samples and positions, before the activation."""
    layers, counts = model.quantized_layers(), dict.fromkeys(names, 0)
    sums: dict[str, Tensor] = {}
    outputs = (calibration.layer_outputs(names, m) for m in (model, calibration.reference))
    for (name, own), (_, wanted) in zip(*outputs, strict=True):
        errors = (own - wanted).movedim(layers[name].channel_axis, -1)
        rows = errors.reshape(-1, errors.shape[-1])
        sums[name] = sums.get(name, 0) + rows.sum(0, dtype=torch.float64)
        counts[name] += len(rows)
    return {name: (sums[name] / counts[name]).float() for name in names}


@torch.no_grad()
def correct_biases(
    model: QuantizedModel, calibration: CalibrationSet, names: Collection[str], share: float = 1.0
) -> None:
    """Take this share of each channel's mean error out of these layers' biases."""
    layers = model.quantized_layers()
    for name, error in mean_errors(model, calibration, names).items():
        layer = layers[name]
        if layer.has_integer_bias:  # the error is that of the rounded bias
            layer.bias.copy_((layer.bias / layer.bias_step()).round() * layer.bias_step())
        layer.bias.sub_(error, alpha=share)
        layer.project()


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
    """The stage that trains biases, thresholds or weights by distillation from the float model."""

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
        self.parameters = _tuned_parameters(model, settings)
        self.tunes_weights = "weights" in settings.tuning.tune
        self.masks = masks if self.tunes_weights else {}
        self.anchors: Weights = {}  # the weights that constrained rounding stays near
        self.best: tuple[float, Weights] | None = None

    def begin(self) -> None:
        if self.settings.tuning.constrained_rounding:
            layers = self.model.quantized_layers().items()
            self.anchors = cloned({name: layer.weight for name, layer in layers})
        self._keep_if_best()

    def stage(self, name: str, task: Task) -> Stage:
        settings, split = self.settings, self.calibration.split
        size, chunk = settings.tuning.tuning_batch_size, settings.data.chunk_size
        passes = TrainingBatches(split, size, settings.seed, settings.augmentation, chunk, "tuning")
        batches = RepeatedBatches(passes, settings.tuning.tuning_steps)
        optimizer, schedule = self._optimizer(), self._schedule(passes.steps_per_epoch)
        return Stage(name, self.model, batches, optimizer, schedule, 1, self._objective(task))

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
        return torch.optim.SGD([group], momentum=0.9 if self.tunes_weights else 0)

    def _objective(self, task: Task) -> Objective:
        """Images may be augmented and mixed, and `Classification` knows how to distil those."""
        if self.loss_kind == "mse" or not task.has_pixels:
            return self._imitation
        teacher: Teacher
        if any(map(self.settings.is_set, AugmentationSettings.model_fields)):
            teacher = LiveTeacher(self.calibration.reference)
        else:
            logits, size = self.calibration.float_logits, self.calibration.batch_size
            teacher = RecordedTeacher(logits, task.data, size)
        averages = self.settings.augmentation.average_outputs
        return Classification(self.model, ONLY_DISTILLATION, averages, teacher)

    def _imitation(self, module: Forward, batch: Batch) -> Outcome:
        """This objective takes outputs of any form, and samples without labels."""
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
        if self.tunes_weights:
            rate = RATE_WITH_WEIGHTS
            milestones = [n * steps_per_pass for n in MILESTONES_WITH_WEIGHTS]
        first = self.settings.tuning.tuning_rate or rate
        return lambda step: first / 10 ** sum(step >= milestone for milestone in milestones)


def _tuned_parameters(model: QuantizedModel, settings: PTQSettings) -> list[nn.Parameter]:
    """Select what is trained. A frozen layer keeps its own input's thresholds too."""
    chosen = select_parameters(model, set(settings.tuning.tune) - {"thresholds"}, "tune")
    if "thresholds" in settings.tuning.tune:
        chosen.update(p for grid in model.all_quantizers().values() for p in grid.parameters())
    frozen = select_parameters(model, settings.optimization.frozen, "frozen")
    for layer in model.quantized_layers().values():
        if layer.site.owns_quantizer and frozen.issuperset(layer.parameters()):
            frozen.update(layer.site.quantizer.parameters())
    if not (parameters := [p for p in model.parameters() if p in chosen - frozen]):
        raise InputError("--tune and --frozen leave nothing of this model to tune.")
    return parameters


class GridVector:
    """Every range and offset as one vector, in execution order."""

    def __init__(self, model: QuantizedModel, with_weights: bool = False) -> None:
        self.model = model
        wanted = model.all_quantizers() if with_weights else model.tensor_quantizers()
        self.grids = [grid for grid in wanted.values() if grid.is_on]
        self.parts = [part for grid in self.grids for part in grid.parameters()]

    def get(self) -> np.ndarray:
        return torch.cat([part.detach().flatten() for part in self.parts]).double().cpu().numpy()

    @torch.no_grad()
    def set(self, vector: np.ndarray) -> None:
        sizes = [part.numel() for part in self.parts]
        if np.shape(vector) != (sum(sizes),) or not np.isfinite(vector).all():
            raise ValueError(f"The grids take {sum(sizes)} finite values.")
        for part, values in zip(self.parts, torch.tensor(vector).split(sizes), strict=True):
            part.copy_(values.view(part.shape))
        self.model.project_grids()

    def units(self) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each entry, its quantizer's range and whether the entry is that range."""
        spans, is_range = [], []
        for grid in self.grids:
            for part in grid.parameters():
                spans += grid.range.detach().flatten().tolist()
                is_range += [part is grid.range] * part.numel()
        return np.array(spans), np.array(is_range)


def powell_search(
    vector: GridVector, objective: Callable[[], float], most_evaluations: int
) -> list[float]:
    """Search all grids at once, and leave the best in the model. Return each evaluation's loss."""
    from scipy import optimize

    if not vector.grids:
        return []
    start, (spans, is_range) = vector.get(), vector.units()
    values, best = [objective()], start

    def evaluate(point: np.ndarray) -> float:
        nonlocal best
        vector.set(point * spans)
        value = objective()
        best = point * spans if value < min(values) else best
        values.append(value)
        return value

    bounds = optimize.Bounds(
        np.where(is_range, LEAST_FACTOR, -1), np.where(is_range, MOST_FACTOR, 0)
    )
    options = {"maxfev": most_evaluations, "xtol": TOLERANCE}
    try:
        optimize.minimize(evaluate, start / spans, method="Powell", bounds=bounds, options=options)
    finally:
        vector.set(best)
    return values[1:]
