"""The facts about each data set."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from utilities.errors import InputError
from utilities.files import expanded_path
from utilities.names import canonical

FOLDER = "folder"
OWN = "own"  # the user's own batches, from Python or from a factory


@dataclass(frozen=True)
class DatasetInfo:
    name: str
    input_shape: tuple[int, int, int]  # channels, height, width
    n_classes: int
    sizes: tuple[int, int]  # of the official training and test sets
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    class_names: tuple[str, ...] = ()  # in label order; empty if the files say
    folder_names: tuple[str, ...] = ()  # besides its own name
    padding: int = 0  # of the random crop
    flips: bool = False
    rotation_degrees: float = 0.0
    streamed: bool = False
    interpolation: str = "bilinear"
    # Of a streamed image: the side that evaluation crops, and the least area that training does.
    crop_share: float = 1.0
    least_crop_area: float = 1.0
    pixel_range: tuple[float, float] | None = None  # black and white, with more than 8 bits

    @property
    def is_augmented(self) -> bool:
        return bool(self.padding or self.flips or self.rotation_degrees or self.streamed)


_DIGIT_NAMES = tuple("0123456789")
_FASHION_NAMES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_CIFAR10_NAMES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)
_IMAGENET = DatasetInfo(
    "imagenet",
    (3, 224, 224),
    1000,
    (1_281_167, 50_000),
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
    flips=True,
    streamed=True,
    crop_share=0.875,
    least_crop_area=0.08,
)

DATASETS = {
    info.name: info
    for info in (
        DatasetInfo("digits", (1, 8, 8), 10, (1_437, 360), class_names=_DIGIT_NAMES),
        DatasetInfo("mnist", (1, 28, 28), 10, (60_000, 10_000), class_names=_DIGIT_NAMES),
        DatasetInfo("fashion_mnist", (1, 28, 28), 10, (60_000, 10_000), class_names=_FASHION_NAMES),
        DatasetInfo(
            "cifar10",
            (3, 32, 32),
            10,
            (50_000, 10_000),
            mean=(0.4914, 0.4822, 0.4465),
            std=(0.2023, 0.1994, 0.2010),
            class_names=_CIFAR10_NAMES,
            padding=4,
            flips=True,
        ),
        DatasetInfo(
            "cifar100",
            (3, 32, 32),
            100,
            (50_000, 10_000),
            mean=(0.5071, 0.4867, 0.4408),
            std=(0.2675, 0.2565, 0.2761),
            padding=4,
            flips=True,
            rotation_degrees=15.0,
        ),
        replace(_IMAGENET, folder_names=("imagenet-1k", "ILSVRC2012")),
        # The files tell its classes and sizes.
        replace(_IMAGENET, name=FOLDER, n_classes=0, sizes=(0, 0), least_crop_area=0.5),
    )
}


# Functions that give own data as a `FILE.py:FACTORY` does, by the names that plugins gave them.
DATASET_FACTORIES: dict[str, Callable[..., object]] = {}


def training_size(n_official: int) -> int:
    """Return what is left of an official training set once a tenth is held out for validation."""
    return n_official * 9 // 10


def is_own(dataset: str) -> bool:
    return dataset not in DATASETS


def info_of(dataset: str) -> DatasetInfo:
    """Return a data set's facts, which are blank for the user's own data."""
    return DATASETS.get(dataset) or DatasetInfo(OWN, (1, 0, 0), 0, (0, 0))


def canonical_dataset(name: object) -> str:
    text = str(name).strip()
    file, _, factory = text.rpartition(":")
    if text.lower().endswith(".py"):
        raise InputError(f"Name the function that returns the data, as in {text}:load.")
    if file.lower().endswith(".py"):
        return f"{expanded_path(file).resolve()}:{factory.strip()}"
    return OWN if text == OWN else canonical(text, [*DATASETS, *DATASET_FACTORIES], "data set")
