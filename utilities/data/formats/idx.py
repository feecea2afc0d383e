"""MNIST's idx files, gzipped or not."""

import gzip
import math
import struct
import zlib
from functools import partial
from pathlib import Path

import numpy as np

from utilities.data.catalog import DatasetInfo
from utilities.data.formats.archives import check_unpacked_size
from utilities.data.raw import Found, Pixels, RawData, RawSplit
from utilities.errors import InputError

FILE_NAMES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
# The two data sets use the same file names; their first training labels tell them apart.
FIRST_LABELS = {
    "mnist": [5, 0, 4, 1, 9, 2, 1, 3, 1, 4],
    "fashion_mnist": [9, 0, 0, 3, 0, 2, 7, 2, 5, 5],
}


def find(directory: Path, info: DatasetInfo) -> Found | None:
    if info.name not in FIRST_LABELS:
        return None
    for folder in (directory, directory / "raw"):
        paths = {name: _locate(folder, name) for name in FILE_NAMES}
        files = [path for path in paths.values() if path]
        if len(files) == len(FILE_NAMES):
            return Found(folder, files, partial(_read, files, info))
        if files:
            missing = ", ".join(name for name, path in paths.items() if not path)
            raise InputError(f"{folder} holds only a part of {info.name}. Add {missing}.")
    return None


def _locate(folder: Path, name: str) -> Path | None:
    # Some unpackers write `train-images.idx3-ubyte`.
    spellings = (name, f"{name}.gz", name.replace("-idx", ".idx"))
    return next((folder / s for s in spellings if (folder / s).is_file()), None)


def _read(files: list[Path], info: DatasetInfo) -> RawData:
    train, test = _read_split(*files[:2]), _read_split(*files[2:])
    for name, first_labels in FIRST_LABELS.items():
        if name != info.name and train.labels[:10].tolist() == first_labels:
            raise InputError(
                f"{files[0].parent} holds {name}, not {info.name}. "
                f"Pass --dataset {name} or another --data_dir."
            )
    return RawData(train, test)


def _read_split(images_path: Path, labels_path: Path) -> RawSplit:
    images, labels = _read_array(images_path, 3), _read_array(labels_path, 1)
    if len(images) != len(labels):
        raise InputError(
            f"{images_path} has {len(images):,} images, but {labels_path} has "
            f"{len(labels):,} labels. Download both again."
        )
    return RawSplit(images[..., None], labels.astype(np.int64))


def _read_array(path: Path, n_dimensions: int) -> Pixels:
    def damaged(reason: object) -> InputError:
        return InputError(f"{path} is damaged or not an idx file ({reason}). Download it again.")

    header = struct.Struct(f">{1 + n_dimensions}I")
    try:
        with path.open("rb") as stored:
            # By content, not by name: browsers unpack a download and keep its `.gz`.
            is_zipped = stored.peek(2).startswith(b"\x1f\x8b")
            file = gzip.GzipFile(fileobj=stored) if is_zipped else stored
            magic, *shape = header.unpack(file.read(header.size))
            if magic != 0x800 + n_dimensions:
                raise damaged("wrong header")
            check_unpacked_size(path, math.prod(shape))
            content = file.read(math.prod(shape) + 1)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise damaged(error) from None
    if len(content) != math.prod(shape):
        raise damaged(f"it does not have the {math.prod(shape):,} bytes that its header states")
    return np.frombuffer(content, np.uint8).reshape(shape).copy()
