"""The rivals in which weight decay shrinks the unwanted weights: GSM and LC."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from models.structure.layers import select_parameters
from strategies.base import Values
from strategies.dense import Dense
from strategies.pruning.masks import aimed_masks
from strategies.pruning.rivals.settings import DecayingSettings, LCSettings
from strategies.training.optimizers import gradient
from utilities.settings.presets import Preset

S = TypeVar("S", bound=DecayingSettings)


class DecayingTraining(Dense[S]):
    """The model trains without masks, and its smallest weights are pruned at the end."""

    # By default, decay alone shrinks a weight by at least exp(-e_foldings) during the training.
    # A short training at the preset's decay would leave the last pruning far too much to remove.
    e_foldings: ClassVar[float]

    @classmethod
    def defaults(cls, preset: Preset, n_epochs: int, values: Values) -> dict[str, Any]:
        needed = cls.scaled_to_training(cls.e_foldings, values) or 0.0
        return {"weight_decay": max(preset.weight_decay, needed)}

    def build_module(self) -> nn.Module:
        self.masks = aimed_masks(self.model, self.settings)  # set in every step, so not saved
        return self.model

    def finish(self) -> None:
        self.masks.select(self.settings.goal_sparsity)
        self.masks.zero_weights()
        super().finish()

    def final_masks(self) -> dict[str, Tensor]:
        return self.masks.state_dict()


class GSM(DecayingTraining[DecayingSettings]):
    """Global sparse momentum (Ding, Ding, Zhou, Guo, Han and Liu, NeurIPS 2019) gives a gradient
    only to the weights that the loss is most sensitive to.
    """

    settings_class = DecayingSettings
    e_foldings = 3.5

    def after_backward(self, step: int) -> None:
        weights = [weight.detach() for weight in self.masks.weights]
        sensitivities = torch._foreach_mul(weights, list(map(gradient, self.masks.weights)))
        torch._foreach_abs_(sensitivities)
        self.masks.select(self.settings.goal_sparsity, sensitivities)
        self.masks.zero_gradients()


class LC(DecayingTraining[LCSettings]):
    """Learning-compression (Carreira-Perpiñán and Idelbayev, CVPR 2018), as a rule for each step,
    decays only the weights that pruning would remove now.
    """

    settings_class = LCSettings
    e_foldings = 10.0

    def undecayed(self) -> Iterable[nn.Parameter]:
        """The optimizer leaves the prunable weights to `before_update`."""
        return self.masks.weights

    @cached_property
    def _exempt(self) -> set[nn.Parameter]:
        return select_parameters(self.model, self.settings.optimization.no_decay, "no_decay")

    def before_update(self, step: int) -> None:
        self.masks.select(self.settings.goal_sparsity)
        decay = self.settings.optimization.weight_decay
        for weight, mask in self.masks.pairs():
            if weight not in self._exempt:
                gradient(weight).addcmul_(weight.detach(), 1 - mask, value=decay)
