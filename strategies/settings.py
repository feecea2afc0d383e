"""The settings that every strategy has, and those of the two ways to start."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BeforeValidator

from models.registry import ARCHITECTURES, canonical_arch
from utilities.settings.fields import Role, Settings, setting
from utilities.settings.groups import (
    DataSettings,
    MachineSettings,
    OptimizerSettings,
    ScheduleSettings,
    TrackingSettings,
)
from utilities.settings.presets import Preset
from utilities.training.history import RateHistory
from utilities.training.schedules import Schedule, training_schedule


class PlannedStage(NamedTuple):
    name: str
    n_epochs: int
    note: str


class ModelSettings(DataSettings, MachineSettings):
    """Enough to measure a model."""

    # The settings that a source run hands on.
    inherited: ClassVar[tuple[str, ...]] = (
        *("dataset", "data_dir", "mean", "std", "limit_train", "limit_test", "batch_size"),
        *("arch", "seed"),
    )
    # Here None means "as in the source", although it means 0 in a training from scratch.
    inherited_if_none: ClassVar[tuple[str, ...]] = ()

    arch: Annotated[str, BeforeValidator(canonical_arch)] = setting(
        f"The architecture, fitted to the data's channels and classes: {', '.join(ARCHITECTURES)}."
    )
    goal_sparsity: float | None = setting(
        "The fraction of convolution and linear weights to remove. Where a strategy does not aim "
        "at one, it only feeds the distance_to_pruned metrics.",
        None,
        role=Role.METRICS,
        ge=0,
        lt=1,
    )

    @classmethod
    def defaults(cls, preset: Preset, n_epochs: int, given: Mapping[str, Any]) -> dict[str, Any]:
        """Defaults that depend on the preset or on other settings."""
        return {}


class CheckpointSettings(Settings):
    checkpoint: str | None = setting(
        "The model to start from: a run's id or directory, or a weights file.",
        None,
        role=Role.OPERATION,
    )


class RunSettings(TrackingSettings, OptimizerSettings, ScheduleSettings, ModelSettings):
    strategy: str = setting("The method.", "Dense")
    seed: int = setting(
        "Equal seeds give equal initial weights and data order under every strategy.", 0, ge=0
    )

    def plan(self) -> list[PlannedStage]:
        """The stages that this run trains."""
        raise NotImplementedError

    def schedule(self, steps_per_epoch: int, n_epochs: int | None = None) -> Schedule:
        """The rates of the training from scratch."""
        n_epochs = n_epochs or self.n_epochs
        assert self.learning_rate is not None and n_epochs is not None
        return training_schedule(
            self.learning_rate, n_epochs, steps_per_epoch, self.n_epochs_warmup, self.warmup_start
        )

    def history(self, steps_per_epoch: int, n_epochs: int | None = None) -> RateHistory:
        n_epochs = n_epochs or self.n_epochs
        assert n_epochs is not None
        schedule = self.schedule(steps_per_epoch, n_epochs)
        return RateHistory.of(schedule, n_epochs, steps_per_epoch, self.n_epochs_warmup)


class ScratchSettings(RunSettings):
    """For a strategy that starts from an initialisation."""

    def plan(self) -> list[PlannedStage]:
        assert self.n_epochs is not None
        return [PlannedStage("training", self.n_epochs, f"at {self.learning_rate}")]


class PretrainedSettings(CheckpointSettings, RunSettings):
    """For a strategy that starts from a trained model, which `n_epochs` and so on describe."""

    use_pretrained: str | None = setting(
        "Without --checkpoint: the strategy of the run to start from, found in the store or "
        "trained first; Dense if unset.",
        None,
        role=Role.OPERATION,
    )

    def check_history(self, history: RateHistory | None) -> None:
        """Raise InputError if the strategy cannot work with the source's rate history."""


def goal_sparsity_setting() -> Any:
    """`goal_sparsity` for a strategy that aims at it."""
    meaning = ModelSettings.model_fields["goal_sparsity"].description
    return setting(str(meaning), 0.9, ge=0, lt=1)
