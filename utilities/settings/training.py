"""The training settings that every strategy composes. Each feature is off by default."""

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


class OptimizerSettings(Settings):
    title: ClassVar[str] = "optimizer"

    optimizer: Annotated[str, one_of(OPTIMIZERS, "optimizer")] = setting(
        f"{', '.join(OPTIMIZERS)}. It also sets the preset's rate.", "sgd", neutral=True
    )
    momentum: float = setting("The momentum; for Adam, the first beta.", if_none=0.0, ge=0, lt=1)
    beta2: float = setting("Adam's second beta.", 0.999, neutral=True, ge=0, lt=1)
    weight_decay: float = setting("An L2 term; for adamw, decoupled decay.", if_none=0.0, ge=0)
    nesterov: Annotated[str, one_of(("auto", "True", "False"), "value")] = setting(
        "Nesterov momentum for sgd: True, False, or auto (on if there is weight decay).",
        "auto",
        neutral=True,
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
    layer_decay: float = setting(
        "Each block's rate is this times the next one's.", 1.0, neutral=True, gt=0, le=1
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

    precision: Annotated[str, one_of(PRECISIONS, "precision")] = setting(
        f"Autocast for training: {', '.join(PRECISIONS)}. Weights and evaluation stay float32.",
        "float32",
        neutral=True,
    )
    use_amp: bool = setting("Precision float16 on CUDA, and float32 on a CPU.", False, neutral=True)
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
    clip_norm: float = setting(
        "Clip the gradient's global L2 norm to this; 0 does not clip.", 0.0, neutral=True, ge=0
    )

    @model_validator(mode="after")
    def _check_precision(self) -> Self:
        if self.use_amp and self.is_set("precision"):
            raise ValueError("--use_amp and --precision both choose the precision. Give one.")
        return self


class AugmentationSettings(Settings):
    title: ClassVar[str] = "augmentation"

    rand_augment: float = setting(
        "RandAugment's magnitude, up to 10; 9 is usual.", 0.0, neutral=True, ge=0, le=10
    )
    erasing: Share = setting(
        "The probability that noise covers a rectangle of an image.", 0.0, neutral=True, ge=0, le=1
    )
    mixup: float = setting("Mixup's Beta parameter; 0.8 is usual.", 0.0, neutral=True, ge=0)
    mixup_sites: Names = setting(
        "Where mixup mixes, drawn for each batch: input, or the outputs of named modules.",
        ("input",),
        neutral=True,
        needs="mixup",
    )
    cutmix: float = setting(
        "CutMix's Beta parameter; 1 is usual. With mixup, each takes half of the batches.",
        0.0,
        neutral=True,
        ge=0,
    )
    duplicates: int = setting(
        "Train on this many augmentations of each sample of a batch.",
        1,
        neutral=True,
        ge=1,
        le=1024,
    )
    average_outputs: bool = setting(
        "Average the duplicates' logits before the loss.", False, neutral=True, needs="duplicates"
    )
    adapt_grad_norm: int = setting(
        "Every this many steps, scale the loss so that the gradient is as long as one duplicate's.",
        0,
        neutral=True,
        needs="duplicates",
        ge=0,
    )


class LossSettings(Settings):
    title: ClassVar[str] = "loss"

    label_smoothing: Share = setting(
        "The share of each target that is spread over all classes.", 0.0, neutral=True, ge=0, lt=1
    )
    distill: bool = setting(
        "Learn from a teacher: --teacher, or else the model that retraining starts from.",
        False,
        neutral=True,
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
    teacher_outputs: Annotated[str, one_of(("live", "recorded"), "choice")] = setting(
        "Run the teacher on each batch (live), or once over the training set (recorded).",
        "live",
        neutral=True,
        needs="distill",
    )
    distill_mode: Annotated[str, one_of(("soft", "hard"), "mode")] = setting(
        "Match the teacher's probabilities (soft) or its top class (hard).",
        "soft",
        neutral=True,
        needs="distill",
    )
    distill_weight: Share = setting(
        "The teacher's share of the loss.", 0.5, neutral=True, needs="distill", ge=0, le=1
    )
    distill_temperature: float = setting(
        "Divides both models' logits in soft distillation.",
        1.0,
        neutral=True,
        needs="distill",
        gt=0,
    )
    distill_blocks: float = setting(
        "Also match the output of each block to the teacher's, with this weight on the mean "
        "relative squared error.",
        0.0,
        neutral=True,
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

    recalibrate_batches: int = setting(
        "Estimate BatchNorm's statistics again on this many training batches: after each pruning "
        "step under IMP and BIMP, before folding under PTQ, and at the end otherwise.",
        0,
        neutral=True,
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

    scoring: bool = setting(
        "Score the run's models on the data. False saves those passes and leaves the test set "
        "untouched, for a search that scores its candidates itself.",
        True,
        role=Role.METRICS,
        neutral=True,
    )
    test_interval: int = setting(
        "Epochs between validation passes. A stage's last epoch always has one.",
        1,
        role=Role.METRICS,
        neutral=True,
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
    keep_best: bool = setting(
        "Save the epoch of best validation accuracy, among those at the final sparsity, as "
        "best.safetensors.",
        False,
        role=Role.METRICS,
        neutral=True,
    )

    @model_validator(mode="after")
    def _check_scoring(self) -> Self:
        if self.keep_best and not self.scoring:
            raise ValueError("--keep_best chooses by a score. Leave --scoring False out.")
        return self
