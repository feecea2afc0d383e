"""The training settings that every strategy composes. Each feature is off by default."""

from functools import partial
from typing import Annotated, ClassVar, Self

from pydantic import model_validator

from utilities.settings.fields import (
    Factors,
    Names,
    PathText,
    Role,
    Settings,
    Share,
    one_of,
    setting,
)

OPTIMIZERS = ("sgd", "adam", "adamw", "rmsprop", "lars", "muon")
PRECISIONS = ("float32", "bfloat16", "float16")
SELECTORS = "weights, biases, norms, head, backbone, or patterns such as layer1 and *.conv2.weight"

_feature = partial(setting, neutral=True)  # a run's identity omits it at its default


class OptimizerSettings(Settings):
    title: ClassVar[str] = "optimizer"

    optimizer: Annotated[str, one_of(OPTIMIZERS, "optimizer")] = _feature(
        f"{', '.join(OPTIMIZERS)}. It also sets the preset's rate.", "sgd"
    )
    momentum: float = setting("The momentum; for Adam, the first beta.", if_none=0.0, ge=0, lt=1)
    beta2: float = _feature("Adam's second beta.", 0.999, ge=0, lt=1)
    weight_decay: float = setting("An L2 term; for adamw, decoupled decay.", if_none=0.0, ge=0)
    nesterov: Annotated[str, one_of(("auto", "True", "False"), "value")] = _feature(
        "Nesterov momentum for sgd: True, False, or auto (on if there is weight decay).", "auto"
    )
    no_decay: Names | None = setting(
        f"Parameters without weight decay, as in [biases, norms]: {SELECTORS}.", None, if_none=None
    )
    rate_multipliers: Factors | None = setting(
        "Factors on the rate, as in backbone=0.1,head=2, with the names of no_decay. Those of "
        "overlapping sets multiply.",
        None,
        if_none=None,
    )
    layer_decay: float = _feature(
        "Each block's rate is this times the next one's.", 1.0, gt=0, le=1
    )
    trainable: Names | None = setting("Train only these, with the names of no_decay.", None)
    frozen: Names | None = setting("Leave these out of the training.", None)

    @model_validator(mode="after")
    def _check_optimizer(self) -> Self:
        if self.nesterov == "True" and (self.momentum == 0 or self.optimizer != "sgd"):
            raise ValueError("--nesterov True needs --optimizer sgd and a --momentum above 0.")
        if self.is_set("beta2") and not self.optimizer.startswith("adam"):
            raise ValueError(f"--optimizer {self.optimizer} has no --beta2. Leave it out.")
        return self


class UpdateSettings(Settings):
    title: ClassVar[str] = "update"

    precision: Annotated[str, one_of(PRECISIONS, "precision")] = _feature(
        f"Autocast for training: {', '.join(PRECISIONS)}. Weights and evaluation stay float32.",
        "float32",
    )
    use_amp: bool = _feature("Precision float16 on CUDA, and float32 on a CPU.", False)
    loss_scale: float | None = setting(
        "A fixed factor on the loss, taken out of the gradients. Unset, float16 adapts one.",
        None,
        gt=0,
        le=2.0**64,
    )
    compile: bool = setting(
        "Train through torch.compile, with CUDA graphs where it can. It changes rounding.",
        False,
        role=Role.OPERATION,
    )
    clip_norm: float = _feature(
        "Clip the gradient's global L2 norm to this; 0 does not clip.", 0.0, ge=0
    )

    @model_validator(mode="after")
    def _check_precision(self) -> Self:
        if self.use_amp and self.is_set("precision"):
            raise ValueError("--use_amp and --precision both choose the precision. Give one.")
        return self


class AugmentationSettings(Settings):
    title: ClassVar[str] = "augmentation"

    rand_augment: float = _feature(
        "RandAugment's magnitude, up to 10; 9 is usual.", 0.0, ge=0, le=10
    )
    erasing: Share = _feature(
        "The probability that noise covers a rectangle of an image.", 0.0, ge=0, le=1
    )
    mixup: float = _feature("Mixup's Beta parameter; 0.8 is usual.", 0.0, ge=0)
    mixup_sites: Names = _feature(
        "Where mixup mixes, drawn for each batch: input, or the outputs of named modules.",
        ("input",),
        needs="mixup",
    )
    cutmix: float = _feature(
        "CutMix's Beta parameter; 1 is usual. With mixup, each takes half of the batches.",
        0.0,
        ge=0,
    )
    duplicates: int = _feature(
        "Train on this many augmentations of each sample of a batch.", 1, ge=1, le=1024
    )
    average_outputs: bool = _feature(
        "Average the duplicates' logits before the loss.", False, needs="duplicates"
    )
    adapt_grad_norm: int = _feature(
        "Every this many steps, scale the loss so that the gradient is as long as one duplicate's.",
        0,
        needs="duplicates",
        ge=0,
    )


class LossSettings(Settings):
    title: ClassVar[str] = "loss"

    label_smoothing: Share = _feature(
        "The share of each target that is spread over all classes.", 0.0, ge=0, lt=1
    )
    distill: bool = _feature(
        "Learn from a teacher: --teacher, or else the model that retraining starts from.", False
    )
    teacher: PathText | None = setting(
        "A run, a weights file, or an earlier run's teacher_logits.safetensors.",
        None,
        role=Role.OPERATION,
        needs="distill",
    )
    teacher_arch: str | None = setting(
        "The architecture of a teacher's weights file; arch if unset.",
        None,
        role=Role.OPERATION,
        needs="teacher",
    )
    teacher_outputs: Annotated[str, one_of(("live", "recorded"), "choice")] = _feature(
        "Run the teacher on each batch (live), or once over the training set (recorded).",
        "live",
        needs="distill",
    )
    distill_mode: Annotated[str, one_of(("soft", "hard"), "mode")] = _feature(
        "Match the teacher's probabilities (soft) or its top class (hard).", "soft", needs="distill"
    )
    distill_weight: Share = _feature(
        "The teacher's share of the loss.", 0.5, needs="distill", ge=0, le=1
    )
    distill_temperature: float = _feature(
        "Divides both models' logits in soft distillation.", 1.0, needs="distill", gt=0
    )
    distill_blocks: float = _feature(
        "Also match the output of each block to the teacher's, with this weight on the mean "
        "relative squared error.",
        0.0,
        needs="distill",
        ge=0,
    )

    @model_validator(mode="after")
    def _check_blocks(self) -> Self:
        if self.distill_blocks and (self.teacher or self.teacher_outputs != "live"):
            raise ValueError(
                "--distill_blocks compares the model with itself as it was before the pruning. "
                "Leave --teacher and --teacher_outputs out."
            )
        return self

    @model_validator(mode="after")
    def _check_temperature(self) -> Self:
        if self.distill_mode == "hard" and self.is_set("distill_temperature"):
            raise ValueError("--distill_mode hard has no --distill_temperature. Leave it out.")
        return self


class RecalibrationSettings(Settings):
    title: ClassVar[str] = "BatchNorm recalibration"

    recalibrate_batches: int = _feature(
        "Estimate BatchNorm's statistics again on this many training batches: after each pruning "
        "step under IMP and BIMP, before folding under PTQ, and at the end otherwise.",
        0,
        ge=0,
    )
    recalibrate_momentum: float | None = setting(
        "Move the statistics by this share per batch. Unset, they are reset and averaged.",
        None,
        needs="recalibrate_batches",
        gt=0,
        le=1,
    )


class MonitorSettings(Settings):
    title: ClassVar[str] = "evaluation"

    scoring: bool = _feature(
        "Score the run's models on the data. False saves those passes and leaves the test set "
        "untouched, for a search that scores its candidates itself.",
        True,
        role=Role.METRICS,
    )
    test_interval: int = _feature(
        "Epochs between validation passes. A stage's last epoch always has one.",
        1,
        role=Role.METRICS,
        ge=1,
    )
    ema_decay: float | None = setting(
        "Keep a moving average of the weights with this decay per step, evaluate it, and save it "
        "as ema.safetensors.",
        None,
        role=Role.METRICS,
        ge=0,
        lt=1,
    )
    keep_best: bool = _feature(
        "Save the epoch of best validation accuracy, among those at the final sparsity, as "
        "best.safetensors.",
        False,
        role=Role.METRICS,
    )

    @model_validator(mode="after")
    def _check_scoring(self) -> Self:
        if self.keep_best and not self.scoring:
            raise ValueError("--keep_best chooses by a score. Leave --scoring False out.")
        return self
