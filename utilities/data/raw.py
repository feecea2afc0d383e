"""A data set as its files hold it: before the validation split, subsets and normalisation."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from utilities.data.pictures import open_image
from utilities.data.pixel_range import PixelRange
from utilities.errors import InputError, RunError

Pixels = NDArray[np.uint8]  # images, height, width, channels
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class EncodedImages:
    """Image files, or byte ranges of larger files.

    Arrays, not lists, so that worker processes share them instead of copying them.
    """

    paths: NDArray[np.bytes_]
    ranges: Integers  # one row per image: index into paths, offset, length (-1: the whole file)
    stamps: Integers  # one row per path: its size and time of change when the data was found

    @classmethod
    def of(cls, places: Sequence[tuple[Path, int, int]]) -> "EncodedImages":
        numbers: dict[Path, int] = {}
        ranges = [(numbers.setdefault(path, len(numbers)), *span) for path, *span in places]
        paths = np.array([bytes(path) for path in numbers], dtype=np.bytes_)
        stamps = np.array([_stamp(os.stat(path)) for path in numbers], dtype=np.int64)
        return cls(paths, np.array(ranges, dtype=np.int64).reshape(-1, 3), stamps)

    def __len__(self) -> int:
        return len(self.ranges)

    def read(self, index: int) -> bytes:
        file_number, offset, length = self.ranges[index].tolist()
        with open(self.paths[file_number], "rb") as file:
            file.seek(offset)
            content, stamp = file.read(length), _stamp(os.fstat(file.fileno()))
        if stamp != self.stamps[file_number].tolist():  # the run is named by the old content
            raise RunError(
                f"{self.name(index)} has changed since the command started. Run the command again."
            )
        return content

    def name(self, index: int) -> str:
        file_number, offset, length = self.ranges[index].tolist()
        path = self.paths[file_number].decode(errors="replace")
        return str(path) if length < 0 else f"the image at byte {offset:,} of {path}"


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns]


@dataclass(frozen=True)
class RawSplit:
    images: Pixels | EncodedImages
    labels: Integers


@dataclass(frozen=True)
class RawData:
    train: RawSplit | None  # evaluation can do without it
    test: RawSplit
    class_names: tuple[str, ...] = ()
    val: RawSplit | None = None  # None: a tenth of `train`


@dataclass(frozen=True)
class Found:
    """A reader's answer: the files that make up the data set, and how to read them."""

    directory: Path
    files: Sequence[Path]
    read: Callable[[], RawData]
    slow: bool = False  # worth keeping decoded in the cache


@dataclass(frozen=True)
class Content:
    raw: RawData
    fingerprint: str
    directory: Path | None
    pixel_range: PixelRange | None = None  # for a folder's images of more than 8 bits


def to_pixels(content: bytes, name: str, shape: tuple[int, int, int]) -> Pixels:
    channels, height, width = shape
    image = open_image(content, name, channels)
    if image.size != (width, height):
        raise InputError(
            f"{name} has {image.width} x {image.height} pixels, but this data set's images have "
            f"{width} x {height}. Check --dataset and --data_dir."
        )
    return np.asarray(image).reshape(height, width, channels)


def hash_arrays(*arrays: NDArray[np.generic]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
