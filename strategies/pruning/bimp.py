"""Budgeted IMP (Zimmer, Spiegel and Pokutta, ICLR 2023): train, prune and retrain in one budget."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import model_validator
from torch import Tensor

from strategies.base import Context, Stage
from strategies.dense import Dense
from strategies.pruning.phase_settings import PhaseSettings
from strategies.pruning.phases import Phases
from strategies.settings import LOSS_CHANGING, RETRAINING_ONLY, PlannedStage, ScratchSettings
from utilities.metrics.snapshots import Snapshot, flattened
from utilities.settings.fields import setting
from utilities.settings.presets import Preset


class BIMPSettings(PhaseSettings, ScratchSettings):
    n_epochs_dense: int | None = setting(
        "The part of n_epochs that trains the dense model; the phases share the rest. "
        "Unset: two fifths.",
        None,
        ge=1,
    )

    @classmethod
    def defaults(cls, preset: Preset, n_epochs: int, values: Mapping[str, Any]) -> dict[str, Any]:
        n_dense, soup = max(1, 2 * n_epochs // 5), cls.typed(values, "soup", 1)
        n_dense = cls.typed(values, "n_epochs_dense", n_dense + (n_epochs - n_dense) % soup)
        return cls.pattern_defaults(values) | {
            "n_epochs_dense": n_dense,
            "n_phases": min(3, max(1, (n_epochs - n_dense) // soup)),
            "learning_rate": f"(Linear, {preset.rate})",
            "n_epochs_warmup": preset.schedule(n_dense)["n_epochs_warmup"],
        }

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        n_dense, n_total = self.n_epochs_dense or 0, self.n_epochs or 0
        if n_dense >= n_total:
            raise ValueError(
                f"--n_epochs_dense {n_dense} leaves nothing of the budget, --n_epochs {n_total}, "
                "for retraining. Lower the first or raise the second."
            )
        if max((self.n_epochs_warmup + 1, *(self.keep_epochs or ()))) > n_dense:
            raise ValueError(
                f"--n_epochs_warmup and --keep_epochs must lie within the {n_dense} dense epochs."
            )
        if (n_total - n_dense) % self.soup:
            raise ValueError(
                f"The {self.soup} copies of the --soup cannot share {n_total - n_dense} retraining "
                "epochs equally. Change --n_epochs or --n_epochs_dense."
            )
        self.check_soup_epochs()
        self.check_rewinding(n_dense)
        return self

    def first_stage(self) -> Self:
        return self.without(RETRAINING_ONLY)

    def phase_epochs(self) -> list[int]:
        return self.split_epochs(((self.n_epochs or 0) - (self.n_epochs_dense or 0)) // self.soup)

    def plan(self) -> list[PlannedStage]:
        dense = super().plan()[0]._replace(n_epochs=self.n_epochs_dense or 0)
        return [dense, *self.phase_plan()]


class BIMP(Dense[BIMPSettings]):
    """Stage 0 is Dense's, and IMP's stages follow."""

    settings_class = BIMPSettings
    saved = ("phases",)

    def __init__(self, settings: BIMPSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.phases = Phases(settings, context, self.history)

    def begin_stage(self, index: int) -> Snapshot:
        if index == 0:
            return super().begin_stage(index)
        return self.phases.begin(index - 1, flattened(self.summary["trained"]))

    def stage(self, index: int) -> Stage:
        return self.phases.stage(index - 1) if index else super().stage(index)

    def after_backward(self, step: int) -> None:
        if self.phases.records:
            self.phases.masks.zero_gradients()

    def end_stage(self, index: int, snapshot: Snapshot) -> None:
        if index == 0:
            if any(map(self.settings.first_stage().is_set, LOSS_CHANGING)) or self.context.teacher:
                # The loss after pruning is the plain one, so it needs a plain one to compare with.
                snapshot = snapshot | self.context.evaluator.scores(self.model, "train")
            super().end_stage(index, snapshot)
        else:
            self.summary |= self.phases.end(index - 1, snapshot)

    def final_masks(self) -> dict[str, Tensor]:
        return self.phases.masks.state_dict()
