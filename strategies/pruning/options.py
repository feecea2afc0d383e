"""What the methods that sparsify during training have in common, as settings."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import model_validator

from strategies.settings import ScratchSettings
from utilities.settings.fields import setting
from utilities.settings.presets import Preset

NO_BEST_EPOCH = {"keep_best": "only its last epoch gives a model at the final sparsity"}


class SparsifyingSettings(ScratchSettings):
    unsupported: ClassVar[dict[str, str]] = dict.fromkeys(
        ("trainable", "frozen"), "it finds the weights to keep by training all of them"
    )


class PenaltySettings(SparsifyingSettings):
    unsupported: ClassVar[dict[str, str]] = SparsifyingSettings.unsupported | NO_BEST_EPOCH
    knob: ClassVar[str] = "penalty"
    default_strength: ClassVar[float]

    penalty: float | None = setting(
        "The factor of the sparsity penalty. Under sgd, the default follows the schedule.",
        None,
        ge=0,
    )

    @classmethod
    def defaults(cls, preset: Preset, n_epochs: int, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"penalty": cls.scaled_to_training(cls.default_strength, values)}

    @model_validator(mode="after")
    def _check_penalty(self) -> Self:
        if self.penalty is None:
            raise ValueError(f"{self.strategy} has a default --penalty only under sgd. Give one.")
        return self
