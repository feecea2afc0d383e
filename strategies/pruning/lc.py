"""Learning-compression (Carreira-Perpiñán and Idelbayev, CVPR 2018), as a rule for each step."""

from collections.abc import Iterable
from typing import ClassVar

from torch import nn

from strategies.pruning.decaying import DecayingSettings, DecayingTraining
from utilities.training.optimizers import gradient


class LCSettings(DecayingSettings):
    e_foldings: ClassVar[float] = 10.0


class LC(DecayingTraining[LCSettings]):
    """Only the weights that pruning would remove now are decayed."""

    settings_class = LCSettings

    def undecayed(self) -> Iterable[nn.Parameter]:
        return self.masks.weights

    def after_backward(self, step: int) -> None:
        self.masks.select(self.settings.goal_sparsity)
        for weight, mask in self.masks.pairs():
            gradient(weight).addcmul_(weight.detach(), 1 - mask, value=self.settings.weight_decay)
