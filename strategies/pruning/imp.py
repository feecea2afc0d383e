"""Iterative magnitude pruning (Han, Pool, Tran and Dally, NeurIPS 2015)."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import model_validator
from torch import Tensor

from strategies.base import Context, Stage, Strategy
from strategies.pruning.phase_settings import PhaseSettings
from strategies.pruning.phases import Phases
from strategies.settings import SOURCE_OPTIMIZER, PlannedStage, PretrainedSettings
from utilities.errors import InputError
from utilities.metrics.snapshots import Snapshot, flattened, nested
from utilities.settings.fields import setting
from utilities.settings.presets import Preset
from utilities.training.history import RateHistory
from utilities.training.retraining import SCHEDULES_WITHOUT_HISTORY, TUNED_SCHEDULES


class IMPSettings(PhaseSettings, PretrainedSettings):
    inherited: ClassVar[tuple[str, ...]] = (*PretrainedSettings.inherited, *SOURCE_OPTIMIZER)
    inherited_if_none: ClassVar[tuple[str, ...]] = ("momentum", "n_epochs_warmup")

    n_epochs_per_phase: int | None = setting(
        "Retraining epochs in each phase, for each copy of a soup.", None, ge=0
    )
    n_epochs_to_split: int | None = setting(
        "Retraining epochs in total; the last phase takes what does not divide. Without either "
        "budget: a tenth of n_epochs, and at least one epoch a phase.",
        None,
        ge=0,
    )

    rewind_epoch: int | None = setting(
        "As a control, reset the remaining weights after each pruning step to their values after "
        "this epoch of the source's training; 0 is the initialisation.",
        None,
        ge=0,
    )

    @classmethod
    def source_needs(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        epoch = cls.typed(values, "rewind_epoch", None)
        return {"keep_epochs": [epoch]} if epoch else {}

    @classmethod
    def check_source(cls, values: Mapping[str, Any], source_config: Mapping[str, Any]) -> None:
        old, new = source_config.get("optimizer", "sgd"), cls.typed(values, "optimizer", "sgd")
        schedule = cls.typed(values, "retrain_schedule", "ALLR")
        if old != new and schedule not in TUNED_SCHEDULES:
            raise InputError(
                f"--retrain_schedule {schedule} would give {new} the rates that suited the "
                f"source's {old}. Keep the optimizer, or choose from: {', '.join(TUNED_SCHEDULES)}."
            )

    def source_epoch(self) -> int | None:
        return self.rewind_epoch

    @classmethod
    def defaults(cls, preset: Preset, n_epochs: int, values: Mapping[str, Any]) -> dict[str, Any]:
        defaults = cls.pattern_defaults(values)
        # For a file without --n_epochs, the default has to wait for the history beside it.
        if values.get("n_epochs_per_phase") is not None or values.get("n_epochs") is None:
            return defaults
        return defaults | {
            "n_epochs_to_split": max(cls.typed(values, "n_phases", 1), n_epochs // 10)
        }

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        if self.n_epochs_per_phase is not None and self.n_epochs_to_split is not None:
            raise ValueError(
                "--n_epochs_per_phase and --n_epochs_to_split are two ways to give the retraining "
                "budget. Give one, and leave the other out or pass None."
            )
        if self.n_epochs is not None:
            self.check_rewinding(self.n_epochs)
        if self.rewind_epoch is not None and self.pattern == "channel":
            raise ValueError(
                "--rewind_epoch resets weights under a mask; --pattern channel has none."
            )
        self.check_soup_epochs()
        return self

    def phase_epochs(self) -> list[int]:
        if self.n_epochs_per_phase is not None:
            return [self.n_epochs_per_phase] * self.n_phases
        return self.split_epochs(
            self.n_phases if self.n_epochs_to_split is None else self.n_epochs_to_split
        )

    def plan(self) -> list[PlannedStage]:
        return self.phase_plan()

    def for_history(self, history: RateHistory | None) -> Self:
        settings = self
        if self.n_epochs_per_phase is None and self.n_epochs_to_split is None:
            budget = max(self.n_phases, history.n_epochs // 10 if history else 0)
            settings = self.model_copy(update={"n_epochs_to_split": budget})
        settings._check_history(history)
        return settings

    def _check_history(self, history: RateHistory | None) -> None:
        if history is not None:
            self.check_rewinding(history.n_epochs)
        elif self.retrain_schedule not in SCHEDULES_WITHOUT_HISTORY and any(self.phase_epochs()):
            origin = self.checkpoint or self.arch
            raise InputError(
                f"--retrain_schedule {self.retrain_schedule} derives from the rates that the model "
                f"was trained with, and {origin} comes without them. Describe its "
                'training, as in --n_epochs 200 --learning_rate "(MultiStepLR, 0.1, [100|150], '
                f'0.1)", or choose from: {", ".join(SCHEDULES_WITHOUT_HISTORY)}.'
            )


class IMP(Strategy[IMPSettings]):
    settings_class = IMPSettings
    saved = ("phases",)

    def __init__(self, settings: IMPSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.phases = Phases(settings, context, self.history)

    def begin_stage(self, index: int) -> Snapshot:
        if index == 0:
            known, evaluator = self.context.source.summary, self.context.evaluator
            trained = known or evaluator.snapshot(self.model, "train", "val", "test")
            self.summary["trained"] = nested(trained)
        return self.phases.begin(index, flattened(self.summary["trained"]))

    def stage(self, index: int) -> Stage:
        return self.phases.stage(index)

    def after_backward(self, step: int) -> None:
        self.phases.masks.zero_gradients()

    def end_stage(self, index: int, snapshot: Snapshot) -> None:
        self.summary |= self.phases.end(index, snapshot)

    def final_masks(self) -> dict[str, Tensor]:
        return self.phases.masks.state_dict()
