"""Finding a data set on disk, checking it, and fingerprinting its content."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from utilities.data import cache
from utilities.data.catalog import FOLDER, DatasetInfo
from utilities.data.download import download
from utilities.data.folder_content import ImageSplits, read_folder
from utilities.data.formats import cifar, folders, idx, imagenet_archives, own_folder, parquet
from utilities.data.formats.digits import read_digits
from utilities.data.formats.layout import LayoutChoices
from utilities.data.inspection import inspected
from utilities.data.pictures import open_image
from utilities.data.pixel_range import PixelRange
from utilities.data.raw import (
    Content,
    EncodedImages,
    Found,
    RawData,
    RawSplit,
    hash_arrays,
    to_pixels,
)
from utilities.errors import InputError
from utilities.files import hash_value

logger = logging.getLogger("prunelab")

READERS = (idx.find, cifar.find, parquet.find, folders.find, imagenet_archives.find)

# The runs of a sweep share their data, so a process keeps what it read last.
_last_read: dict[str, Content] = {}


def read_dataset(
    info: DatasetInfo,
    data_dir: Path,
    whole: bool = False,
    choices: LayoutChoices | None = None,
    pixel_range: PixelRange | None = None,
    model_classes: Sequence[str] = (),
    known: ImageSplits | None = None,
) -> Content:
    """Read the data set that `info` describes from `data_dir`, downloading it if need be.

    The other arguments are for a folder of one's own: `whole` and `choices` go to
    `own_folder.scan`, and the rest to `read_folder`.

    Example: `read_dataset(DATASETS["folder"], Path("photos")).raw.class_names`.
    """
    if info.name == "digits":
        raw = read_digits()
        return Content(replace(raw, class_names=info.class_names), _fingerprint(raw), None)
    try:
        if info.name == FOLDER:
            return read_folder(
                own_folder.scan(data_dir, whole, choices), pixel_range, model_classes, known
            )
        found = _find(info, data_dir)
        if found is None:
            download(info, data_dir)
            return read_dataset(info, data_dir)
        key = cache.key_for(info.name, found.files)
        if key not in _last_read:
            _last_read.clear()
            _last_read[key] = _read(found, info, key)
        return _last_read[key]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _read(found: Found, info: DatasetInfo, key: str) -> Content:
    raw = found.read() if info.streamed else _decoded(found, info, key)
    _check(raw, info, found.directory)
    fingerprint = _streamed_fingerprint(raw, found) if info.streamed else _fingerprint(raw)
    numbers = tuple(map(str, range(info.n_classes)))
    names = raw.class_names or info.class_names or numbers
    return Content(replace(raw, class_names=names), fingerprint, found.directory)


def _find(info: DatasetInfo, data_dir: Path) -> Found | None:
    if data_dir.is_file():
        raise InputError(f"--data_dir {data_dir} is a file. Pass its directory, {data_dir.parent}.")
    names = [folders.plain_name(name) for name in (info.name, *info.folder_names)]
    own = [path for path in folders.subfolders(data_dir) if folders.plain_name(path.name) in names]
    for directory in (*own, data_dir):
        for find in READERS:
            if found := find(directory, info):
                return found
    return None


def _splits(raw: RawData) -> dict[str, RawSplit]:
    splits = {"train": raw.train, "val": raw.val, "test": raw.test}
    return {name: split for name, split in splits.items() if split}


def _decoded(found: Found, info: DatasetInfo, key: str) -> RawData:
    if not found.slow:
        return found.read()
    if entry := cache.load(key):
        arrays, class_names = entry
    else:
        logger.info("Decoding %s from %s, once.", info.name, found.directory)
        raw = found.read()
        arrays, class_names = {}, raw.class_names
        for name, split in _splits(raw).items():
            images = split.images
            if isinstance(images, EncodedImages):
                shape, indices = info.input_shape, range(len(images))
                images = np.stack(
                    [to_pixels(images.read(i), images.name(i), shape) for i in indices]
                )
            arrays |= {name: images, f"{name}.labels": split.labels}
        cache.store(key, arrays, class_names)
    train = RawSplit(arrays["train"], arrays["train.labels"]) if "train" in arrays else None
    return RawData(train, RawSplit(arrays["test"], arrays["test.labels"]), tuple(class_names))


def _check(raw: RawData, info: DatasetInfo, directory: Path) -> None:
    def wrong(finding: str) -> InputError:
        return InputError(
            f"{directory} does not hold {info.name}: {finding}. Check --dataset and --data_dir."
        )

    channels, height, width = info.input_shape
    if raw.class_names and len(raw.class_names) != info.n_classes:
        raise wrong(f"it names {len(raw.class_names)} classes, not {info.n_classes}")
    for name, split in _splits(raw).items():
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


def _fingerprint(raw: RawData) -> str:
    """A hash of the images and labels, whatever files they came in."""
    splits = _splits(raw)
    encoded = {n: s.images for n, s in splits.items() if isinstance(s.images, EncodedImages)}
    results = dict(zip(encoded, inspected(list(encoded.values()), _check_readable), strict=True))

    def content(name: str) -> np.ndarray:
        """The pixels; or, for files, their hashes."""
        if name not in results:
            return np.asarray(splits[name].images)
        return np.frombuffer(b"".join(digest for digest, _ in results[name]), np.uint8)

    return hash_value({name: hash_arrays(content(name), s.labels) for name, s in splits.items()})


def _check_readable(content: bytes, name: str) -> None:
    open_image(content, name, channels=3, draft=True, as_shown=True)


def _streamed_fingerprint(raw: RawData, found: Found) -> str:
    key = cache.key_for("fingerprint", found.files)
    if entry := cache.load(key):
        return str(entry[1])
    logger.info("Checking every image in %s, once.", found.directory)
    fingerprint = _fingerprint(raw)
    cache.store(key, {}, fingerprint)
    return fingerprint
