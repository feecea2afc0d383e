"""The groups of settings that strategies and commands share. Each feature is off by default."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from utilities.data.catalog import DATASETS, FOLDER, DatasetInfo, canonical_dataset, info_of, is_own
from utilities.names import canonical
from utilities.schedules import canonical_schedule
from utilities.settings.fields import (
    Factors,
    Names,
    Numbers,
    PathText,
    Role,
    Settings,
    Share,
    one_of,
    setting,
    split_pairs,
)

PRESET_NAMES = ("full", "medium", "quick")
INTERPOLATIONS = ("bilinear", "bicubic")
WANDB_MODES = ("disabled", "offline", "online")
OPTIMIZERS = ("sgd", "adam", "adamw", "rmsprop", "lars", "muon")
PRECISIONS = ("float32", "bfloat16", "float16")
SELECTORS = "weights, biases, norms, head, backbone, or patterns such as layer1 and *.conv2.weight"

# These say how to read a folder. The data's fingerprint covers what comes of them.
LAYOUT_SETTINGS = (
    *("class_folders", "split_folders", "class_map"),
    *("label_table", "file_column", "label_column"),
)


def _as_pairs(value: object) -> object:
    if isinstance(value, str):
        return split_pairs(value, "a=b,c=d")
    return list(value.items()) if isinstance(value, dict) else value


def _each_once(pairs: tuple[tuple[str, str], ...]) -> tuple[tuple[str, str], ...]:
    if len(dict(pairs)) < len(pairs) or not all(map(all, pairs)):
        raise ValueError("Give each name once, with something on both sides of its =.")
    return tuple(sorted(pairs))


def _as_splits(pairs: tuple[tuple[str, str], ...]) -> tuple[tuple[str, str], ...]:
    if len({folder for _, folder in pairs}) < len(pairs):
        raise ValueError("Give each split a folder of its own.")
    return tuple((canonical(split, ("train", "val", "test"), "split"), f) for split, f in pairs)


Pairs = Annotated[
    tuple[tuple[str, str], ...], BeforeValidator(_as_pairs), AfterValidator(_each_once)
]
ScheduleText = Annotated[str, BeforeValidator(canonical_schedule)]

_operational = partial(setting, role=Role.OPERATION)  # no part of a run's identity
_feature = partial(setting, neutral=True)  # a run's identity omits it at its default


class DataSettings(Settings):
    title: ClassVar[str] = "data"

    dataset: Annotated[str, BeforeValidator(canonical_dataset)] = setting(
        f"The data set: {', '.join(DATASETS)}, or FILE.py:FACTORY for your own batches and loss."
    )
    preset: Annotated[str, one_of(PRESET_NAMES, "preset")] = _operational(
        "Where defaults come from: full, the usual recipe; medium, for CIFAR an hour or two on a "
        "laptop; or quick, a few minutes there.",
        "full",
    )
    data_dir: PathText = _operational("The data set's own directory, or its parent.", "data")
    mean: Numbers = setting("Mean of each channel, subtracted from pixels in [0, 1].", ())
    std: Numbers = setting("Standard deviation of each channel; pixels are divided by it.", ())
    image_size: int | None = setting(
        "Resize the images to this height and width. Unset: what the data or the model has.",
        None,
        ge=8,
        le=4096,
    )
    channels: int | None = setting(
        "Convert the images to grey (1) or colour (3). Unset: as they are, or 3 for a hub's model.",
        None,
    )
    crop_share: float | None = setting(
        "For imagenet and folder: evaluate on this central share of an image's shorter side. "
        "Unset: 0.875, or what a hub's model asks for.",
        None,
        ge=0.1,
        le=1,
    )
    interpolation: Annotated[str, one_of(INTERPOLATIONS, "interpolation")] | None = setting(
        "For resizing: bilinear or bicubic. Unset: bilinear, or what a hub's model asks for.", None
    )
    flips: bool | None = setting(
        "Mirror half of the training images. Unset: for CIFAR, imagenet and folder.", None
    )
    pixel_range: Numbers | None = setting(
        "For a folder's images of more than 8 bits: the values of black and white, as in "
        "[0, 4095]. Unset: the model's, or a range that fits all the images.",
        None,
    )
    class_folders: bool = _operational(
        "Take every folder in --data_dir for a class, even if it looks like a split or a table "
        "lies beside it.",
        False,
    )
    split_folders: Annotated[Pairs, AfterValidator(_as_splits)] | None = _operational(
        "The folders that are splits, as in train=A,test=B. Unset: told by their names.", None
    )
    class_map: Pairs | None = _operational(
        "Rename a folder's classes, such as to a model's names: Katze=cat,Hund=dog.", None
    )
    label_table: PathText | None = _operational(
        "A CSV or TSV file of a folder's image names and labels. Unset: those in --data_dir, "
        "unless it has class folders.",
        None,
    )
    file_column: str | None = _operational(
        "The table's column of image names. Unset: the one whose cells name images.", None
    )
    label_column: str | None = _operational(
        "The table's column of labels, or its one-hot columns, as in a,b,c. Unset: told by the "
        "header.",
        None,
    )
    limit_train: int | None = setting(
        "Train on a fixed, class-balanced subset of this many images.", None, if_none=None, ge=1
    )
    limit_test: int | None = setting(
        "Test on a fixed, class-balanced subset of this many images, and validate on as many.",
        None,
        if_none=None,
        ge=1,
    )
    batch_size: int = setting("Samples per update, and per evaluation batch.", ge=1)
    chunk_size: int | None = setting(
        "Run at most this many samples at a time, and add up their gradients, to save memory.",
        None,
        if_none=None,
        ge=1,
    )
    test_duplicates: int = setting(
        "Evaluate with the logits averaged over this many fixed augmentations of each image.",
        1,
        role=Role.METRICS,
        neutral=True,
        ge=1,
        le=1024,
    )

    @property
    def forward_size(self) -> int:
        """The most samples in one forward pass."""
        return min(self.batch_size, self.chunk_size or self.batch_size)

    @property
    def info(self) -> DatasetInfo:
        """The data set as the model gets it."""
        info = info_of(self.dataset)
        channels, size, _ = info.input_shape
        size = self.image_size or size
        chosen: dict[str, Any] = self.model_dump(
            include={"crop_share", "interpolation", "flips"}, exclude_none=True
        )
        return replace(info, input_shape=(self.channels or channels, size, size), **chosen)

    @model_validator(mode="after")
    def _check_preprocessing(self) -> Self:
        if self.channels not in (None, 1, 3):
            raise ValueError("--channels is 1 for grey or 3 for colour.")
        if self.crop_share and not self.info.streamed:
            raise ValueError(
                f"{self.dataset} is evaluated on whole images. Leave --crop_share out."
            )
        return self

    @model_validator(mode="after")
    def _check_folder_settings(self) -> Self:
        given = [name for name in (*LAYOUT_SETTINGS, "pixel_range") if self.is_set(name)]
        if given and self.dataset != FOLDER:
            raise ValueError(f"--{given[0]} is for --dataset {FOLDER}. Leave it out.")
        others = [name for name in given if name not in ("class_map", "pixel_range")][1:]
        if self.class_folders and others:
            raise ValueError(f"--class_folders and --{others[0]} contradict each other. Keep one.")
        values = self.pixel_range
        if values is not None and (len(values) != 2 or values[0] >= values[1]):
            raise ValueError("--pixel_range is black, then a higher white, as in [0, 4095].")
        return self

    @model_validator(mode="after")
    def _check_duplicates_and_normalisation(self) -> Self:
        if self.test_duplicates > 1 and not self.info.is_augmented:
            raise ValueError(
                f"{self.dataset} has no augmentation, so --test_duplicates would average equal "
                "images. Leave it out."
            )
        if is_own(self.dataset):
            return self
        channels = self.info.input_shape[0]
        for name in ("mean", "std"):
            if len(getattr(self, name)) != channels:
                raise ValueError(
                    f"--{name} needs one value per channel, and {self.dataset} has {channels}."
                )
        if min(self.std) <= 0:
            raise ValueError("--std must be above 0 in every channel.")
        return self


class MachineSettings(Settings):
    title: ClassVar[str] = "machine"

    out_dir: PathText = _operational("The store: the directory that holds runs.", "runs")
    device: str = _operational("auto, cpu, cuda or cuda:N.", "auto")
    threads: int | None = _operational(
        "CPU threads; PyTorch chooses if unset. A resumed run keeps its recorded count, because "
        "the count changes rounding.",
        None,
        ge=1,
        le=1024,
    )
    kernels: Annotated[str, one_of(("auto", "pytorch"), "kernels")] = _operational(
        "What computes a float32 training step on a CPU: auto takes prunelab's own kernels where "
        "they are faster, and pytorch never does. A resumed run keeps its recorded ones, because "
        "they change rounding.",
        "auto",
    )
    deterministic: bool | None = _operational(
        "Use only algorithms that repeat bit for bit. Unset: on for a CPU, off for CUDA, where it "
        "costs speed.",
        None,
    )
    num_workers: int = _operational(
        "Processes that decode streamed images. The result does not depend on it.", 4, ge=0
    )


class TrackingSettings(Settings):
    title: ClassVar[str] = "checkpoints and tracking"

    checkpoint_minutes: float = _operational("The most minutes between two checkpoints.", 3.0, ge=0)
    save_every: int = _operational(
        "Epochs between checkpoints; 0 for none. A stage's last epoch always has one.", 1
    )
    log_every: int = _operational(
        "Also print the loss and the times every this many steps; 0 for never.", 0, ge=0
    )
    tensorboard: bool = _operational("Mirror the run to TensorBoard, in its own directory.", False)
    wandb_mode: Annotated[str, one_of(WANDB_MODES, "mode")] = _operational(
        "Mirror the run to Weights & Biases: disabled, offline or online.", "disabled"
    )
    wandb_project: str = _operational("The W&B project.", "prunelab")
    wandb_entity: str | None = _operational("The W&B team or user.", None)
    computer: str | None = _operational(
        "A name for this machine, recorded only; the host name if unset.", None
    )


class ScheduleSettings(Settings):
    """The training from scratch: a strategy's own, or that of the model it starts from."""

    title: ClassVar[str] = "schedule"

    n_epochs: int | None = setting("Epochs of training from scratch.", None, ge=1)
    learning_rate: ScheduleText | None = setting(
        "The schedule of that training: (Constant, RATE), (StepLR, RATE, EPOCHS, FACTOR), "
        "(MultiStepLR, RATE, [EPOCH|EPOCH], FACTOR), (ExponentialLR, RATE, FACTOR), "
        "(Linear, RATE[, END]) or (Cosine, RATE[, END]).",
        None,
    )
    n_epochs_warmup: int = setting(
        "Epochs of linear warm-up, counted inside n_epochs.", 0, if_none=0, ge=0
    )
    warmup_start: float = setting("The rate at which the warm-up starts.", 0.0, neutral=True, ge=0)

    @model_validator(mode="after")
    def _check_warmup(self) -> Self:
        if self.n_epochs is not None and self.n_epochs_warmup >= self.n_epochs:
            raise ValueError(
                f"--n_epochs_warmup {self.n_epochs_warmup} leaves nothing of --n_epochs "
                f"{self.n_epochs}. The longest warm-up is {self.n_epochs - 1}."
            )
        if self.warmup_start and not self.n_epochs_warmup:
            raise ValueError("--warmup_start needs an --n_epochs_warmup above 0.")
        return self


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
    distill_last_blocks: bool = _feature(
        "Match only the last block of each stage, which saves time.", False, needs="distill_blocks"
    )
    distill_features: float = _feature(
        "With data of your own: also match the vector of each sample that the head's layers read, "
        "with this weight on the mean relative squared error.",
        0.0,
        needs="distill",
        ge=0,
    )
    distill_splices: Share = _feature(
        "With strings as data: the share of the texts whose end is taken from another text. The "
        "labels then go unused.",
        0.0,
        needs="distill",
        ge=0,
        le=1,
    )

    @model_validator(mode="after")
    def _check_distillation(self) -> Self:
        if self.distill_blocks and (self.teacher or self.teacher_outputs != "live"):
            raise ValueError(
                "--distill_blocks compares the model with itself as it was before the pruning. "
                "Leave --teacher and --teacher_outputs out."
            )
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
