"""The groups of settings that several strategies and commands share."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from utilities.data.catalog import DATASETS, FOLDER, DatasetInfo, canonical_dataset, info_of, is_own
from utilities.names import canonical
from utilities.schedules import canonical_schedule
from utilities.settings.fields import (
    Numbers,
    PathText,
    Role,
    Settings,
    one_of,
    setting,
    split_pairs,
)

PRESET_NAMES = ("full", "medium", "quick")
INTERPOLATIONS = ("bilinear", "bicubic")
WANDB_MODES = ("disabled", "offline", "online")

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
    def _check_test_duplicates(self) -> Self:
        if self.test_duplicates > 1 and not self.info.is_augmented:
            raise ValueError(
                f"{self.dataset} has no augmentation, so --test_duplicates would average equal "
                "images. Leave it out."
            )
        return self

    @model_validator(mode="after")
    def _check_normalisation(self) -> Self:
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
    kernels: Literal["auto", "pytorch"] = _operational(
        "What computes a float32 training step on a CPU: auto takes prunelab's own kernels where "
        "they are faster. A resumed run keeps its recorded ones, because they change rounding.",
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
