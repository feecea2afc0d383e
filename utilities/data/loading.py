"""From settings to the training, validation and test splits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, cast

import torch
from typing_extensions import TypeVar

from utilities.data.catalog import DATASETS, FOLDER, DatasetInfo, training_size
from utilities.data.class_names import paired
from utilities.data.folder_content import FolderContent, ImageSplits
from utilities.data.formats.layout import LayoutChoices
from utilities.data.pixel_range import PixelRange
from utilities.data.raw import EncodedImages, RawSplit
from utilities.data.reading import read_dataset
from utilities.data.splits import Normaliser, ResidentSplit, Samples, Split
from utilities.data.streaming import StreamedSplit
from utilities.errors import InputError
from utilities.files import expanded_path, hash_value
from utilities.settings.common import LAYOUT_SETTINGS, DataSettings

SHAPING_SETTINGS = {
    *("dataset", "mean", "std", "limit_train", "limit_test"),
    *("image_size", "channels", "crop_share", "interpolation", "flips", "pixel_range"),
}
SPLIT_SEED = 42  # the paper's; the split is the same whatever the run's seed


S = TypeVar("S", bound=Samples, default=Split, covariant=True)


@dataclass(frozen=True)
class Data(Generic[S]):
    """`train` and `val` are empty if only the test set is on disk."""

    train: S
    val: S
    test: S
    info: DatasetInfo  # as the model gets it
    class_names: tuple[str, ...]
    fingerprint: str  # of the files' content
    directory: Path | None
    identity: str  # of the batches: the content, the subsets and the normalisation
    image_splits: ImageSplits | None = None  # of a folder of the user's own


def load_data(
    settings: DataSettings,
    device: torch.device,
    num_workers: int = 0,
    model_classes: Sequence[str] = (),
    whole: bool = False,
    model_range: PixelRange | None = None,
    known: ImageSplits | None = None,
) -> Data:
    """A folder that has some of `model_classes` takes their labels. `whole` is for evaluation: a
    folder without splits is then all test set. `model_range` is the model's scale of pixels,
    and `known` has the splits that its images were in.
    """
    pixel_range = cast(PixelRange | None, settings.pixel_range) or model_range
    choices = LayoutChoices(**settings.model_dump(include=set(LAYOUT_SETTINGS)))
    data_dir = expanded_path(settings.data_dir)
    stock = DATASETS[settings.dataset]
    content = read_dataset(stock, data_dir, whole, choices, pixel_range, model_classes, known)
    raw, names = content.raw, content.raw.class_names
    pairs = paired(names, model_classes)
    if len(pairs) == len(names) and (
        settings.dataset == FOLDER or len(names) == len(model_classes)
    ):
        names, own_names = tuple(model_classes), tuple(pairs.values())
    else:
        own_names = names
    if len(names) < 2:
        raise InputError(
            f"{content.directory} has only the class {names[0]}, and a classifier needs two. "
            "--data_dir names the directory that holds the class folders."
        )
    info = replace(settings.info, n_classes=len(names), pixel_range=content.pixel_range)
    normalise = Normaliser(settings.mean, settings.std, device, info)

    def split(part: RawSplit) -> Split:
        labels = torch.from_numpy(part.labels)
        if names != own_names:
            labels = torch.tensor([names.index(name) for name in own_names])[labels]
        if isinstance(part.images, EncodedImages):
            return StreamedSplit(part.images, labels, info, normalise, num_workers)
        return ResidentSplit(torch.from_numpy(part.images), labels, info, normalise)

    test = split(raw.test)
    train = split(raw.train) if raw.train else test.select(torch.arange(0))
    train, val = (train, split(raw.val)) if raw.val else _nine_to_one(train)
    shaping = settings.model_dump(include=SHAPING_SETTINGS, exclude_none=True)
    return Data(
        train=train.balanced_subset(settings.limit_train),
        val=val.balanced_subset(settings.limit_test),
        test=test.balanced_subset(settings.limit_test),
        info=info,
        class_names=names,
        fingerprint=content.fingerprint,
        directory=content.directory,
        identity=hash_value([content.fingerprint, names, shaping]),
        image_splits=content.image_splits if isinstance(content, FolderContent) else None,
    )


def _nine_to_one(official: Split) -> tuple[Split, Split]:
    order = torch.randperm(len(official), generator=torch.Generator().manual_seed(SPLIT_SEED))
    n_train = training_size(len(official))
    return official.select(order[:n_train]), official.select(order[n_train:])
