"""Global sparse momentum (Ding, Ding, Zhou, Guo, Han and Liu, NeurIPS 2019)."""

from typing import ClassVar

from strategies.pruning.decaying import DecayingSettings, DecayingTraining
from utilities.training.optimizers import gradient


class GSMSettings(DecayingSettings):
    e_foldings: ClassVar[float] = 3.5


class GSM(DecayingTraining[GSMSettings]):
    """Only the weights that the loss is most sensitive to get their gradient."""

    settings_class = GSMSettings

    def after_backward(self, step: int) -> None:
        sensitivities = [(w.detach() * gradient(w)).abs_() for w in self.masks.weights]
        self.masks.select(self.settings.goal_sparsity, sensitivities)
        self.masks.zero_gradients()
