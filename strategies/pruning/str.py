"""Soft threshold reparameterization (Kusupati et al., ICML 2020)."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from strategies.pruning.masks import included_weights
from strategies.pruning.options import NO_BEST_EPOCH, SparsifyingSettings
from strategies.pruning.reweighted import Reweighted, ReweightedTraining
from utilities.settings.fields import setting
from utilities.settings.presets import Preset


class STRSettings(SparsifyingSettings):
    unsupported: ClassVar[dict[str, str]] = {
        **SparsifyingSettings.unsupported,
        **NO_BEST_EPOCH,
        "optimizer lars": "LARS does not decay scalars, and decay is what raises the thresholds",
    }
    knob: ClassVar[str] = "weight_decay"

    # Low enough that the thresholds stay near 0 until the network has learnt to resist them.
    s_initial: float = setting(
        "The start of STR's threshold logits (default -20) or of CS's gate logits (0).", -20.0
    )

    @classmethod
    def defaults(cls, preset: Preset, n_epochs: int, values: Mapping[str, Any]) -> dict[str, Any]:
        # Decay alone then takes a threshold to 0.06. Much more can empty a BatchNorm network.
        return {"weight_decay": cls.scaled_to_training(2.0, values) or preset.weight_decay}


class SoftThresholded(Reweighted):
    def __init__(self, model: nn.Module, keys: Iterable[str], s_initial: float) -> None:
        super().__init__(model, keys)
        # Weight decay applies to these too. It pulls them towards 0, which raises the thresholds.
        self.logits = nn.ParameterList(weight.new_tensor(s_initial) for weight in self.weights)

    def effective_weights(self) -> list[Tensor]:
        pairs = zip(self.weights, self.logits, strict=True)
        return [w.detach().sign() * (w.abs() - logit.sigmoid()).relu() for w, logit in pairs]


class STR(ReweightedTraining[STRSettings]):
    settings_class = STRSettings

    def build_module(self) -> nn.Module:
        keys = included_weights(self.model, self.settings.exclude)
        return SoftThresholded(self.model, keys, self.settings.s_initial)
