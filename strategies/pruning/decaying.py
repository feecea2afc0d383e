"""What GSM and LC share: weight decay shrinks the unwanted weights, and the end prunes them."""

from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from torch import Tensor, nn

from strategies.dense import Dense
from strategies.pruning.masks import Masks
from strategies.settings import ScratchSettings, goal_sparsity_setting, two_digits
from utilities.settings.presets import Preset


class DecayingSettings(ScratchSettings):
    # By default, decay alone shrinks a weight by at least exp(-e_foldings) during the training.
    # A short training at the preset's decay would leave the last pruning far too much to remove.
    e_foldings: ClassVar[float]

    goal_sparsity: float = goal_sparsity_setting()

    @classmethod
    def defaults(cls, preset: Preset, n_epochs: int, values: Mapping[str, Any]) -> dict[str, Any]:
        needed = two_digits(cls.e_foldings / cls.rate_mass(values))
        return {"weight_decay": max(preset.weight_decay, needed)}


S = TypeVar("S", bound=DecayingSettings)


class DecayingTraining(Dense[S]):
    def build_module(self) -> nn.Module:
        self.masks = Masks(self.model)  # chosen afresh in every step, so not saved
        return self.model

    def finish(self) -> None:
        self.masks.select(self.settings.goal_sparsity)
        self.masks.zero_weights()

    def final_masks(self) -> dict[str, Tensor]:
        return self.masks.state_dict()
