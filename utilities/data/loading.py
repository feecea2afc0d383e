"""From settings to the training, validation and test splits.

A public data set is found on disk (`formats`) or downloaded, and then checked and fingerprinted
here. A folder of the user's own is scanned and read by `folder`. Both give a `RawData`.
Each reader is imported when its kind of data is asked for.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Generic, cast

import numpy as np
import torch
from typing_extensions import TypeVar

from utilities.data import cache
from utilities.data.catalog import DATASETS, FOLDER, DatasetInfo, training_size
from utilities.data.folder.names import paired
from utilities.data.image_files import (
    EncodedImages,
    ImageSplits,
    PixelRange,
    RawData,
    RawSplit,
    checked_hash,
    inspected,
)
from utilities.data.splits import ResidentSplit, Samples, Split, StreamedSplit
from utilities.errors import InputError
from utilities.files import expanded_path, hash_value, reading_input
from utilities.settings.common import DataSettings

logger = logging.getLogger("prunelab")

SHAPING_SETTINGS = {
    *("dataset", "mean", "std", "limit_train", "limit_test"),
    *("image_size", "channels", "crop_share", "interpolation", "flips", "pixel_range"),
}
SPLIT_SEED = 42  # the paper's; the split is the same whatever the run's seed
# It is read as a file, since importing scikit-learn takes longer than training on it.
DIGITS_TABLE = "sklearn/datasets/data/digits.csv.gz"  # a row: 64 pixels from 0 to 16, and the label

S = TypeVar("S", bound=Samples, default=Split, covariant=True)

# The runs of a sweep share their data, so a process keeps what it read last.
_last_read: dict[str, RawData] = {}


@dataclass(frozen=True)
class Data(Generic[S]):
    """The three splits. `train` and `val` are empty if only the test set is on disk."""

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
    """Load the images that `settings` name.

    Args:
        model_classes: A folder that has some of these classes takes their labels.
        whole: For evaluation. A folder without splits is then all test set.
        model_range: The model's scale of pixels with more than 8 bits.
        known: The splits that a folder's images were in for the model's training.
    """
    if is_folder := settings.dataset == FOLDER:
        from utilities.data.folder.content import read_folder
        from utilities.data.folder.scan import scan_for

        pixel_range = cast(PixelRange | None, settings.pixel_range) or model_range
        raw = read_folder(scan_for(settings.model_dump(), whole), pixel_range, model_classes, known)
    elif settings.dataset == "digits":
        raw = _digits()
    else:
        raw = read_dataset(DATASETS[settings.dataset], expanded_path(settings.data_dir))
    names = own_names = raw.class_names
    pairs = paired(names, model_classes)
    if len(pairs) == len(names) and (is_folder or len(names) == len(model_classes)):
        names, own_names = tuple(model_classes), tuple(pairs.values())
    if len(names) < 2:
        raise InputError(
            f"{raw.directory} has only the class {names[0]}, and a classifier needs two. "
            "--data_dir names the directory that holds the class folders."
        )
    info = replace(settings.info, n_classes=len(names), pixel_range=raw.pixel_range)
    info = replace(info, mean=settings.mean, std=settings.std)

    def split(part: RawSplit) -> Split:
        labels = torch.from_numpy(part.labels)
        if names != own_names:
            labels = torch.tensor([names.index(name) for name in own_names])[labels]
        if isinstance(part.images, EncodedImages):
            return StreamedSplit(part.images, labels, info, device, num_workers)
        return ResidentSplit(torch.from_numpy(part.images), labels, info, device)

    splits = {name: split(part) for name, part in raw.splits.items()}
    train = splits.get("train", splits["test"].select(torch.arange(0)))
    train, val = (train, splits["val"]) if "val" in splits else _nine_to_one(train)
    shaping = settings.model_dump(include=SHAPING_SETTINGS, exclude_none=True)
    return Data(
        train=train.balanced_subset(settings.limit_train),
        val=val.balanced_subset(settings.limit_test),
        test=splits["test"].balanced_subset(settings.limit_test),
        info=info,
        class_names=names,
        fingerprint=raw.fingerprint,
        directory=raw.directory,
        identity=hash_value([raw.fingerprint, names, shaping]),
        image_splits=raw.image_splits,
    )


def _nine_to_one(official: Split) -> tuple[Split, Split]:
    order = torch.randperm(len(official), generator=torch.Generator().manual_seed(SPLIT_SEED))
    n_train = training_size(len(official))
    return official.select(order[:n_train]), official.select(order[n_train:])


@functools.cache  # each run of a sweep asks again
def _digits() -> RawData:
    """Read the 8 x 8 digits that ship inside scikit-learn (Alpaydin and Kaynak, UCI)."""
    path = metadata.distribution("scikit-learn").locate_file(DIGITS_TABLE)
    rows = np.loadtxt(str(path), delimiter=",")
    pixels = np.rint(rows[:, :-1] * (255 / 16)).astype(np.uint8).reshape(-1, 8, 8, 1)
    labels = rows[:, -1].astype(np.int64)
    # This copy has no official test set, so a fixed fifth is held out.
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)).numpy()
    parts = zip(("train", "test"), np.split(order, [len(order) * 4 // 5]), strict=True)
    splits = {name: RawSplit(pixels[part], labels[part]) for name, part in parts}
    return RawData(splits, DATASETS["digits"].class_names, _fingerprint(splits))


@reading_input()
def read_dataset(info: DatasetInfo, data_dir: Path) -> RawData:
    """Read and check a public data set, downloading it if need be."""
    from utilities.data.formats import find

    if not (found := find(info, data_dir)):
        from utilities.data.download import download

        download(info, data_dir)
        return read_dataset(info, data_dir)
    directory, files, read, is_slow = found
    if (key := cache.key_for(info.name, files)) not in _last_read:
        _last_read.clear()
        raw = _through_cache(key, read, f"{info.name} from {directory}") if is_slow else read()
        _check(raw, info, directory)
        digest = _file_digest(raw, files, directory) if info.streamed else _fingerprint(raw.splits)
        names = raw.class_names or info.class_names or tuple(map(str, range(info.n_classes)))
        _last_read[key] = RawData(raw.splits, names, digest, directory)
    return _last_read[key]


def _through_cache(key: str, read: Callable[[], RawData], subject: str) -> RawData:
    def decode() -> tuple[cache.Arrays, Sequence[str]]:
        logger.info("Decoding %s, once.", subject)
        raw, arrays = read(), cache.Arrays()
        for name, split in raw.splits.items():
            arrays |= {name: np.asarray(split.images), f"{name}.labels": split.labels}
        return arrays, raw.class_names

    arrays, class_names = cache.cached(key, decode)
    names: list[str] = [name for name in ("train", "test") if name in arrays]
    splits = {name: RawSplit(arrays[name], arrays[f"{name}.labels"]) for name in names}
    return RawData(splits, tuple(class_names))


def _check(raw: RawData, info: DatasetInfo, directory: Path) -> None:
    def wrong(finding: str) -> InputError:
        return InputError(
            f"{directory} does not hold {info.name}: {finding}. Check --dataset and --data_dir."
        )

    channels, height, width = info.input_shape
    if raw.class_names and len(raw.class_names) != info.n_classes:
        raise wrong(f"it names {len(raw.class_names)} classes, not {info.n_classes}")
    for name, split in raw.splits.items():
        labels, official_size = split.labels, info.sizes[name == "test"]
        if len(labels) < (2 if name == "train" else 1):
            raise wrong(f"its {name} set has {len(labels)} images")
        if labels.min() < 0 or labels.max() >= info.n_classes:
            raise wrong(f"its {name} labels run from {labels.min()} to {labels.max()}")
        if name == "train" and labels.max() < info.n_classes - 1:
            raise wrong(f"it has {labels.max() + 1} classes, not {info.n_classes}")
        shape = getattr(split.images, "shape", None)
        if shape and shape[1:] != (height, width, channels):
            raise wrong(f"its images have {shape[2]} x {shape[1]} pixels")
        if len(labels) != official_size:
            logger.warning(
                "The %s set in %s has %s images; the official one has %s.",
                *(name, directory, f"{len(labels):,}", f"{official_size:,}"),
            )


def _fingerprint(splits: dict[str, RawSplit]) -> str:
    return hash_value({name: split.hashed() for name, split in splits.items()})


def _file_digest(raw: RawData, files: Sequence[str | Path], directory: Path) -> str:
    """Fingerprint a streamed data set by its files' bytes, and check that each can be decoded."""

    def compute() -> tuple[cache.Arrays, str]:
        logger.info("Checking every image in %s, once.", directory)
        parts = [cast(EncodedImages, split.images) for split in raw.splits.values()]
        hashes = dict(zip(raw.splits, inspected(parts, checked_hash), strict=True))
        return {}, hash_value({name: s.hashed(hashes[name]) for name, s in raw.splits.items()})

    return str(cache.cached(cache.key_for("fingerprint", files), compute)[1])
