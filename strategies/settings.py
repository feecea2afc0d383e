"""The settings that every strategy has, and those of the two ways to start.

They declare values and check them. What a strategy makes of them is in `base.py`.
"""

import re
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, model_validator

from models.loading.hubs import is_from_hub
from models.loading.user_code import identifying_name
from models.registry import ARCHITECTURES, OTHER_FORMS, canonical_arch
from strategies.registry import PLUGIN_CODE
from utilities.data.catalog import is_own
from utilities.names import printable
from utilities.schedules import RateHistory, Schedule, training_schedule
from utilities.settings.common import (
    AugmentationSettings,
    DataSettings,
    LossSettings,
    MachineSettings,
    MonitorSettings,
    OptimizerSettings,
    RecalibrationSettings,
    ScheduleSettings,
    TrackingSettings,
    UpdateSettings,
)
from utilities.settings.fields import Names, PathText, Role, Settings, Share, WholeNumbers, setting

DISTILLATION = tuple(name for name in LossSettings.model_fields if name != "label_smoothing")
# Where a run trains a model and then retrains it, these concern the retraining alone.
RETRAINING_ONLY = ("trainable", "frozen", *RecalibrationSettings.model_fields, *DISTILLATION)
SOURCE_OPTIMIZER = tuple(
    key for key in OptimizerSettings.model_fields if key not in RETRAINING_ONLY
)
# With these, an epoch's `train.loss` is not the plain cross-entropy on the usual images.
LOSS_CHANGING = (
    *("label_smoothing", "distill", "average_outputs"),
    *("mixup", "cutmix", "rand_augment", "erasing"),
)


class ModelSettings(Settings):
    """These settings are enough to measure a model."""

    data: DataSettings
    machine: MachineSettings
    arch: Annotated[str, BeforeValidator(canonical_arch)] = setting(
        f"The architecture, fitted to the data's channels and classes: {', '.join(ARCHITECTURES)}, "
        f"{OTHER_FORMS}."
    )
    pretrained: bool = setting(
        "Start from the weights that timm or torchvision publishes, with their preprocessing, and "
        "with a new head if the number of classes differs.",
        False,
        neutral=True,
    )
    keep_head: bool = setting(
        "With --pretrained, on a folder of some of ImageNet's classes that are named by their "
        "WordNet ids: keep the head with all 1,000.",
        False,
        neutral=True,
        needs="pretrained",
    )
    goal_sparsity: Share | None = setting(
        "The fraction of convolution and linear weights to remove. Where a strategy does not aim "
        "at one, it only feeds the distance_to_pruned metrics.",
        None,
        role=Role.METRICS,
        ge=0,
        lt=1,
    )
    plugin: Names | None = setting(
        "A FILE.py that adds criteria, strategies or data sets. Repeat the flag, or give a list.",
        None,
        role=Role.OPERATION,
    )

    @model_validator(mode="after")
    def _check_pretrained(self) -> Self:
        if self.pretrained and not is_from_hub(self.arch):
            raise ValueError(
                f"--pretrained takes weights from timm or torchvision, and {self.arch} is in "
                "neither. For weights in a file, use --checkpoint."
            )
        return self

    def identifying(self, *roles: Role) -> dict[str, Any]:
        values = super().identifying(*roles)
        files = values.keys() & {"arch", "dataset"}
        used = {key: code for (key, name), code in PLUGIN_CODE.items() if values.get(key) == name}
        values |= {f"{key}_code": code for key, code in used.items()}
        return values | {name: identifying_name(values[name]) for name in files}


class CheckpointSettings(Settings):
    checkpoint: PathText | None = setting(
        "The model to start from: a run's id or directory, or a weights file.",
        None,
        role=Role.OPERATION,
    )
    use_ema: bool = setting(
        "Take the moving average that the checkpoint holds beside its trained weights.",
        False,
        role=Role.OPERATION,
        needs="checkpoint",
    )


class EvaluateSettings(ModelSettings):
    source: CheckpointSettings


class RunSettings(ModelSettings):
    # Options that make no sense for a strategy, as `name` or `name value`, each with the reason.
    unsupported: ClassVar[dict[str, str]] = {}
    # Whether the strategy has a trained model of its own to learn from.
    can_teach_itself: ClassVar[bool] = False

    training: ScheduleSettings
    optimization: OptimizerSettings
    update: UpdateSettings
    augmentation: AugmentationSettings
    loss: LossSettings
    recalibration: RecalibrationSettings
    monitoring: MonitorSettings
    tracking: TrackingSettings
    strategy: str = setting("The method.", "Dense")
    seed: int = setting(
        "Equal seeds give equal initial weights and data order under every strategy.", 0, ge=0
    )

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        for option, reason in self.unsupported.items():
            name, _, value = option.partition(" ")
            if getattr(self, name) == value if value else self.is_set(name):
                raise ValueError(f"{self.strategy} cannot take --{option}: {reason}.")
        if self.loss.distill and self.loss.teacher is None and not self.can_teach_itself:
            raise ValueError(
                f"{self.strategy} starts from scratch, so --distill needs a --teacher."
            )
        for name in ("mixup_sites", "distill_blocks", "distill_features"):
            if self.update.compile and self.is_set(name):
                raise ValueError(
                    f"A compiled model ignores the hooks of --{name}. Give one of them."
                )
        if self.is_set("mixup_sites") and self.loss.distill_blocks:
            raise ValueError(
                "The teacher's blocks do not see what --mixup_sites mixes. Drop --distill_blocks."
            )
        if self.loss.distill_features and not is_own(self.data.dataset):
            raise ValueError("--distill_features needs data of your own. Try --distill_blocks.")
        if self.loss.distill_splices and not is_own(self.data.dataset):
            raise ValueError("--distill_splices needs strings as data.")
        is_augmented = (
            self.data.info.is_augmented
            or self.loss.distill_splices
            or self.augmentation.rand_augment
            or self.augmentation.erasing
        )
        if self.loss.teacher_outputs == "recorded" and is_augmented:
            raise ValueError(
                "--teacher_outputs recorded holds the logits of plain samples, but these are "
                "augmented at random. Use a live teacher."
            )
        return self

    @model_validator(mode="after")
    def _check_paths(self) -> Self:
        """Python keeps the bytes of a name that is not UTF-8 as surrogates, which YAML forbids."""
        for name, value in self.model_dump().items():
            if isinstance(value, str) and re.search("[\udc80-\udcff]", value):
                raise ValueError(
                    f"--{name} {printable(value)} is not UTF-8, so the run could not record it. "
                    "Rename it."
                )
        return self

    def schedule(self, steps_per_epoch: int, n_epochs: int | None = None) -> Schedule:
        """Return the rates of the training from scratch."""
        n_epochs = n_epochs or self.training.n_epochs
        assert self.training.learning_rate is not None and n_epochs is not None
        return training_schedule(
            self.training.learning_rate,
            n_epochs,
            steps_per_epoch,
            self.training.n_epochs_warmup,
            self.training.warmup_start,
        )

    def history(self, steps_per_epoch: int, n_epochs: int | None = None) -> RateHistory:
        n_epochs = n_epochs or self.training.n_epochs
        assert n_epochs is not None
        schedule = self.schedule(steps_per_epoch, n_epochs)
        return RateHistory.of(schedule, n_epochs, steps_per_epoch, self.training.n_epochs_warmup)


class ScratchSettings(RunSettings):
    """These settings are for a strategy that starts from an initialisation."""

    keep_epochs: WholeNumbers | None = setting(
        "Also save the weights after these epochs, as in [2, 5], for rewinding to them.",
        None,
        role=Role.METRICS,
    )

    @model_validator(mode="after")
    def _check_kept_epochs(self) -> Self:
        n_epochs = self.training.n_epochs or 0
        if not all(0 < epoch <= n_epochs for epoch in self.keep_epochs or ()):
            raise ValueError(
                f"The training has {n_epochs} epochs, so --keep_epochs and --rewind_epoch cannot "
                "name a later one; epoch 0 is always kept."
            )
        return self


class PretrainedSettings(RunSettings):
    """The strategy starts from a trained model, whose training `n_epochs` and so on describe."""

    can_teach_itself: ClassVar[bool] = True

    source: CheckpointSettings
    use_pretrained: str | None = setting(
        "Without --checkpoint: the strategy of the run to start from, found in the store or "
        "trained first; Dense if unset.",
        None,
        role=Role.OPERATION,
    )
    set_aside: int | None = setting(
        "Validate on this many training samples, and leave them out of the training, as compress "
        "does. The validation data then serves as the test data if there is none.",
        None,
        ge=1,
    )


def target_flops_setting(default: float | None) -> Any:
    meaning = (
        "The share of the dense multiply-adds to keep. Unset: 0.5 for OFB and --pattern channel. "
        "Under another pattern it takes the place of goal_sparsity, and counts nonzero weights."
    )
    return setting(meaning, default, gt=0, le=1)


def goal_sparsity_setting() -> Any:
    """Declare `goal_sparsity` for a strategy that prunes to it."""
    meaning = ModelSettings.model_fields["goal_sparsity"].description
    return setting(str(meaning), 0.9, ge=0, lt=1)
