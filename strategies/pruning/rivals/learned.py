"""The rivals that learn their thresholds or gates: STR, CS and DST."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.structure.cost import n_to_prune
from models.structure.layers import LayerWeight
from strategies.base import Values
from strategies.pruning.masks import included_weights
from strategies.pruning.reweighted import Reweighted, ReweightedTraining
from strategies.pruning.rivals.settings import CSSettings, PenaltySettings, STRSettings
from strategies.pruning.selection import all_but_smallest, cubic_sparsity
from utilities.settings.presets import Preset

S = TypeVar("S", bound=PenaltySettings)

STEPS_PER_SHIFT = 16  # of STR's steering
RAMP = 0.75  # the share of the steps over which a steered sparsity rises
# CS shuts a gate below exp(-30) of its start. Smaller ones change no float32 sum, but they make
# subnormal weights, which slow a layer down several times on Intel processors.
SHUT_BELOW = -30.0
LEAST_KEPT_PERCENT = 1  # of a layer's weights, under DST


class SoftThresholded(Reweighted):
    def __init__(self, model: nn.Module, keys: Iterable[str], s_initial: float) -> None:
        super().__init__(model, keys)
        # Weight decay applies to these too. It pulls them towards 0, which raises the thresholds.
        self.logits = nn.ParameterList(weight.new_tensor(s_initial) for weight in self.weights)

    def effective_weights(self) -> list[Tensor]:
        pairs = zip(self.weights, self.logits, strict=True)
        return [w.detach().sign() * (w.abs() - logit.sigmoid()).relu() for w, logit in pairs]

    @torch.no_grad()
    def shift_to(self, sparsity: float) -> None:
        """Add one number to all logits, so that this share of the weights is below a threshold."""
        pairs = zip(self.weights, self.logits, strict=True)
        # A weight becomes 0 once its layer's logit has grown by this margin.
        margins = torch.cat([(w.abs().logit(1e-12) - logit).flatten() for w, logit in pairs])
        if count := n_to_prune(sparsity, len(margins)):
            shift = margins.masked_fill(all_but_smallest(margins, count), -torch.inf).max()
            for logit in self.logits:
                logit.add_(shift)


class STR(ReweightedTraining[STRSettings]):
    """Soft threshold reparameterization (Kusupati et al., ICML 2020) learns a threshold for each
    layer, and shrinks the layer's weights towards 0 by it.
    """

    settings_class = STRSettings
    knob = "weight_decay"
    module: SoftThresholded

    @classmethod
    def adapted(cls, preset: Preset, values: Values) -> Preset:
        # No one decay gives a useful sparsity across networks: what suits one empties another.
        if values.keys() & {"weight_decay", "s_initial"}:
            return preset
        steering = {"steer_to": values.get("goal_sparsity", 0.9)}
        return replace(preset, options={**preset.options, **steering})

    @classmethod
    def defaults(cls, preset: Preset, n_epochs: int, values: Values) -> dict[str, Any]:
        if values.get("steer_to") is not None:
            return {}
        # Decay alone then takes a threshold to 0.06. Much more can empty a BatchNorm network.
        return {"weight_decay": cls.scaled_to_training(2.0, values) or preset.weight_decay}

    def notices(self) -> list[str]:
        if self.settings.steer_to is None:
            return []
        return [
            f"The thresholds are steered to {self.settings.steer_to:.0%} sparsity, which STR's "
            "paper does not do. --steer_to None leaves the sparsity to --weight_decay."
        ]

    def build_module(self) -> nn.Module:
        keys = included_weights(self.model, self.settings.layers.exclude)
        return SoftThresholded(self.model, keys, self.settings.s_initial)

    def after_step(self, step: int) -> None:
        """Steering is not in the paper. The loss still decides how the layers share the zeros."""
        n_left = self.n_epochs * self.batches.steps_per_epoch - 1 - step
        if self.settings.steer_to is not None and n_left % STEPS_PER_SHIFT == 0:
            progress = min(1.0, (step + 1) / (step + 1 + n_left) / RAMP)
            self.module.shift_to(cubic_sparsity(self.settings.steer_to, progress))


class PenalisedTraining(ReweightedTraining[S]):
    """A penalty in the loss makes the model sparse, and its factor decides how much."""

    knob = "penalty"
    default_strength: ClassVar[float]

    @classmethod
    def defaults(cls, preset: Preset, n_epochs: int, values: Values) -> dict[str, Any]:
        return {"penalty": cls.scaled_to_training(cls.default_strength, values)}


class Gated(Reweighted):
    beta: Tensor

    def __init__(self, model: nn.Module, keys: Iterable[str], s_initial: float) -> None:
        super().__init__(model, keys)
        self.logits = nn.ParameterList(torch.full_like(w, s_initial) for w in self.weights)
        self.scale = 1 + math.exp(-s_initial)  # so that training starts from the plain model
        self.shut_below = SHUT_BELOW - math.log(self.scale)
        self.register_buffer("beta", self.weights[0].new_ones(()))

    def gates(self) -> list[Tensor]:
        return [
            functional.threshold(self.beta * logits, self.shut_below, -math.inf).sigmoid()
            for logits in self.logits
        ]

    def effective_weights(self) -> list[Tensor]:
        return [self.scale * w * gate for w, gate in zip(self.weights, self.gates(), strict=True)]

    def finished_weights(self) -> list[Tensor]:
        return [w * (z > 0) for w, z in zip(self.effective_weights(), self.logits, strict=True)]


class CS(PenalisedTraining[CSSettings]):
    """Continuous sparsification (Savarese, Silva and Maire, NeurIPS 2020) learns a gate for each
    weight, and makes the gates ever steeper until each is open or shut.
    """

    settings_class = CSSettings
    default_strength = 0.001
    module: Gated
    n_dense_passes = 3

    def build_module(self) -> nn.Module:
        keys = included_weights(self.model, self.settings.layers.exclude)
        return Gated(self.model, keys, self.settings.s_initial)

    def undecayed(self) -> Iterable[nn.Parameter]:
        return self.module.logits

    def penalty(self) -> Tensor:
        total = torch.stack([gate.sum() for gate in self.module.gates()]).sum()
        return (self.settings.penalty or 0.0) * total

    def after_step(self, step: int) -> None:
        progress = (step + 1) / (self.n_epochs * self.batches.steps_per_epoch)
        self.module.beta.fill_(self.settings.beta_final**progress)


class _Step(torch.autograd.Function):
    """This is 1 where a margin is positive. Its slope is the paper's long-tailed stand-in."""

    @staticmethod
    def forward(context: Any, margin: Tensor) -> Tensor:
        context.save_for_backward(margin)
        return margin.sign().relu_()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        distance = context.saved_tensors[0].abs()
        within_one = torch.le(distance, 1, out=torch.empty_like(distance))
        return distance.mul_(-4).add_(2).clamp_(min=0.4).mul_(within_one).mul_(gradient)


def _zero_thresholds(entry: LayerWeight) -> Tensor:
    """Make a threshold for each output unit, shaped to broadcast over its weights. A convolution
    has one for each filter, which in a transposed one belongs to an input.
    """
    weight = entry.form.stored
    axis = entry.output_axis if weight.dim() == 2 else 0
    return weight.new_zeros([size if n == axis else 1 for n, size in enumerate(weight.shape)])


class Thresholded(Reweighted):
    def __init__(self, model: nn.Module, keys: Iterable[str]) -> None:
        super().__init__(model, keys)
        self.thresholds = nn.ParameterList(map(_zero_thresholds, self.entries))

    def masks(self) -> list[Tensor]:
        return [
            _Step.apply(w.abs() - t) for w, t in zip(self.weights, self.thresholds, strict=True)
        ]

    def effective_weights(self) -> list[Tensor]:
        return [weight * mask for weight, mask in zip(self.weights, self.masks(), strict=True)]


class DST(PenalisedTraining[PenaltySettings]):
    """Dynamic sparse training (Liu, Xu, Shi, Cheung and So, ICLR 2020) learns a threshold for each
    output unit, and masks the weights below it.
    """

    settings_class = PenaltySettings
    default_strength = 0.4
    module: Thresholded
    n_dense_passes = 1

    def build_module(self) -> nn.Module:
        return Thresholded(self.model, included_weights(self.model, self.settings.layers.exclude))

    def undecayed(self) -> Iterable[nn.Parameter]:
        return self.module.thresholds

    def penalty(self) -> Tensor:
        total = torch.stack([(-t).exp().sum() for t in self.module.thresholds]).sum()
        return (self.settings.penalty or 0.0) * total

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        """A layer that is nearly empty starts again from thresholds of 0."""
        for mask, thresholds in zip(self.module.masks(), self.module.thresholds, strict=True):
            is_starved = mask.sum() <= mask.numel() * LEAST_KEPT_PERCENT // 100
            thresholds.masked_fill_(is_starved, 0)
