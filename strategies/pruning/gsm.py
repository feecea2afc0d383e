"""Global sparse momentum (Ding, Ding, Zhou, Guo, Han and Liu, NeurIPS 2019)."""

from typing import ClassVar

import torch

from strategies.pruning.decaying import DecayingSettings, DecayingTraining


class GSMSettings(DecayingSettings):
    e_foldings: ClassVar[float] = 3.5


class GSM(DecayingTraining[GSMSettings]):
    """Only the weights that the loss is most sensitive to get their gradient."""

    settings_class = GSMSettings

    def after_backward(self, step: int) -> None:
        weights = [weight.detach() for weight in self.masks.weights]
        sensitivities = torch._foreach_mul(weights, self.masks.gradients())
        torch._foreach_abs_(sensitivities)
        self.masks.select(self.settings.goal_sparsity, sensitivities)
        self.masks.zero_gradients()
