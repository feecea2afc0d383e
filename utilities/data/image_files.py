"""Images as their files hold them: where their bytes are, and how to check and decode them."""

import contextlib
import hashlib
import io
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, PpmImagePlugin, TiffImagePlugin

from utilities.data.cache import hash_arrays
from utilities.errors import InputError, RunError
from utilities.names import listing

# Pillow goes by a file's content, and would hand some other formats to programs like Ghostscript.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
MOST_PIXELS = 250_000_000
MOST_ASPECT = 1_000  # scaling up the shorter side of a thin image would fill the memory
PNG_BIT_DEPTH_OFFSET = 24
SURVEY_SIZE = (64, 64)  # a smaller draft of a JPEG would make different images identical
FILES_PER_TASK = 256

T = TypeVar("T")
Pixels = NDArray[np.uint8]  # images, height, width, channels
Integers = NDArray[np.int64]
Place = tuple[str | Path, int, int]  # a file, an offset and a length (-1: the whole file)
PixelRange = tuple[float, float]  # the values of black and white, with more than 8 bits
ImageSplits = dict[str, list[str]]  # the splits that an image is in, by a short hash of its pixels


@dataclass(frozen=True)
class EncodedImages:
    """Image files, or byte ranges of larger files. The fields are arrays, which worker processes
    share, whereas they would copy lists.
    """

    paths: NDArray[np.bytes_]
    ranges: Integers  # one row per image: its `Place`, with an index into `paths` for the file
    stamps: Integers  # one row per path: its size and time of change when the data was found

    @classmethod
    def of(cls, places: Sequence[Place]) -> Self:
        numbers: dict[str | Path, int] = {}
        ranges = [(numbers.setdefault(path, len(numbers)), *span) for path, *span in places]
        paths = np.array([os.fsencode(path) for path in numbers], dtype=np.bytes_)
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

    @classmethod
    def of(cls, labelled: Sequence[tuple[Place, int]]) -> Self:
        labels = np.array([label for _, label in labelled], dtype=np.int64)
        return cls(EncodedImages.of([place for place, _ in labelled]), labels)

    def hashed(self, file_hashes: Sequence[bytes] = ()) -> str:
        """Hash the labels with the pixels, or with the `file_hashes` of encoded images."""
        if isinstance(self.images, EncodedImages):
            return hash_arrays(np.frombuffer(b"".join(file_hashes), np.uint8), self.labels)
        return hash_arrays(self.images, self.labels)


@dataclass(frozen=True)
class RawData:
    """A data set as it is on disk, before subsets and normalisation."""

    splits: dict[str, RawSplit]  # always "test"; mostly "train", and for a folder "val"
    class_names: tuple[str, ...] = ()
    fingerprint: str = ""  # of the images and labels, whatever files they came in
    directory: Path | None = None
    pixel_range: PixelRange | None = None
    image_splits: ImageSplits | None = None  # of a folder, with the source's former images


def inspected(parts: Sequence[EncodedImages], look: Callable[[bytes, str], T]) -> list[list[T]]:
    """Call `look` on the bytes and name of each image of each part, in threads. The error names
    every file that it refuses.
    """
    unreadable: dict[str, str] = {}

    def task(images: EncodedImages, start: int) -> list[T]:
        results = []
        for index in range(start, min(start + FILES_PER_TASK, len(images))):
            try:
                results.append(look(images.read(index), images.name(index)))
            except InputError as error:
                unreadable[images.name(index)] = str(error)
        return results

    pool = ThreadPoolExecutor()
    try:
        tasks = [pool.map(partial(task, p), range(0, len(p), FILES_PER_TASK)) for p in parts]
        results = [list(chain.from_iterable(lists)) for lists in tasks]
    finally:
        pool.shutdown(cancel_futures=True)
    if unreadable:
        first, *others = sorted(unreadable)
        more = f" The same goes for {listing(others, most=20)}." if others else ""
        raise InputError(unreadable[first] + more)
    return results


def opened(file: str | IO[bytes]) -> Image.Image:
    """Open an image under prunelab's limit on its size, which is set here and not on import."""
    Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2  # Pillow warns above this, and refuses above twice it
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    return Image.open(file, formats=FORMATS)


def open_image(
    content: bytes,
    name: str,
    channels: int,
    as_shown: bool = False,
    pixel_range: PixelRange | None = None,
) -> Image.Image:
    """Decode an image.

    `as_shown` gives what a viewer shows. The public data sets are by convention read without that.
    It brings more than 8 bits to 8 by `pixel_range`, or else by the image's own values.
    """
    with _opened(content, name) as image:
        if as_shown and (values := _deep_values(image, content)) is not None:
            image = _with_8_bits(image, values, pixel_range or (0, _own_white(image, values)))
        image.load()
        return (_as_shown(image) if as_shown else image).convert("L" if channels == 1 else "RGB")


def checked_hash(content: bytes, name: str) -> bytes:
    """Hash an image's file, after a small and quick draft has shown that it can be decoded."""
    with _opened(content, name) as image:
        image.draft(None, (1, 1))
        image.convert("RGB")
    return hashlib.sha256(content).digest()


def to_pixels(content: bytes, name: str, shape: tuple[int, int, int]) -> Pixels:
    channels, height, width = shape
    image = open_image(content, name, channels)
    if image.size != (width, height):
        raise InputError(
            f"{name} has {image.width} x {image.height} pixels, but this data set's images have "
            f"{width} x {height}. Check --dataset and --data_dir."
        )
    return np.asarray(image).reshape(height, width, channels)


class Survey(NamedTuple):
    """What one look at an image tells: its identity and its range of values."""

    file_hash: bytes
    pixel_hash: bytes  # the same in whatever format the pixels were saved
    lowest: float
    highest: float
    own_white: float = 0  # the value for white that the image alone suggests; 0 with 8 bits
    is_float: bool = False
    is_cut: bool = False  # it has 16 bits, of which only the upper 8 can be read


def survey(content: bytes, name: str) -> Survey:
    with _opened(content, name) as image:
        size = repr(image.size).encode()
        image.draft(None, SURVEY_SIZE)
        is_cut = _has_16_bits(image, content) and not _is_read_whole(image)
        deep = _deep_values(image, content)
        image.load()
        values = np.asarray(_as_shown(image).convert("RGB")) if deep is None else deep
    hashes = hashlib.sha256(content).digest(), hashlib.sha256(size + values.tobytes()).digest()
    if deep is None:
        return Survey(*hashes, float(values.min()), float(values.max()), is_cut=is_cut)
    finite = deep[np.isfinite(deep)]
    lowest, highest = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    return Survey(*hashes, lowest, highest, _own_white(image, deep), image.mode == "F", is_cut)


@contextlib.contextmanager
def _opened(content: bytes, name: str) -> Iterator[Image.Image]:
    """Open an image without decoding it. Any failure inside the block names the file."""
    try:
        image = opened(io.BytesIO(content))
        if max(image.size) > MOST_ASPECT * min(image.size):
            raise ValueError(f"one side is over {MOST_ASPECT:,} times the other, the limit")
        yield image
        return
    except Image.DecompressionBombError:
        reason = f"it has over {MOST_PIXELS:,} pixels, the limit"
    except Image.UnidentifiedImageError:
        reason = "it is not an image"
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        reason = str(error)
    raise InputError(f"Cannot read {name}: {reason}. Replace or remove it.")


def _deep_values(image: Image.Image, content: bytes) -> NDArray[np.float64] | None:
    """Return the values on the file's own scale if they have more than 8 bits, and else None."""
    if image.mode.startswith("I") or image.mode == "F":
        return np.asarray(image, dtype=np.float64)
    if image.mode != "RGB" or image.format == "PPM" or not _has_16_bits(image, content):
        return None
    if not _is_read_whole(image):
        return np.asarray(image, dtype=np.float64) * (65535 / 255)
    import torch
    from torchvision.io import decode_image

    image.load()  # Pillow says better what is wrong with a file
    warnings.filterwarnings("ignore", "The image decoding and encoding", DeprecationWarning)
    planes = decode_image(torch.frombuffer(bytearray(content), dtype=torch.uint8), "RGB")
    return np.asarray(planes.permute(1, 2, 0).numpy(), dtype=np.float64)


def _is_read_whole(image: Image.Image) -> bool:
    """Pillow reads all bits of grey, and torchvision those of a colour PNG."""
    return image.mode.startswith(("I", "F")) or (image.mode, image.format) == ("RGB", "PNG")


def _has_16_bits(image: Image.Image, content: bytes) -> bool:
    """Read the depth from the file's header, since Pillow's mode does not tell it for colour."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return 16 in image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ())
    if isinstance(image, PpmImagePlugin.PpmImageFile):  # its tile has the format's highest value
        return any(tile.args[-1] == 65535 for tile in image.tile if isinstance(tile.args, tuple))
    return image.format == "PNG" and content[PNG_BIT_DEPTH_OFFSET] == 16


def usual_whites(is_float: bool) -> tuple[float, ...]:
    return (1, 255, 65535) if is_float else (255, 65535)


def _own_white(image: Image.Image, values: NDArray[np.float64]) -> float:
    whites = usual_whites(image.mode == "F") if image.mode in ("F", "I") else (65535,)
    highest = float(np.nan_to_num(values).max())
    return next((white for white in whites if highest <= white), highest)


def _with_8_bits(
    image: Image.Image, values: NDArray[np.float64], pixel_range: PixelRange
) -> Image.Image:
    black, white = pixel_range
    if image.mode == "RGB" and (black, white) == (0, 65535):
        return image
    shares = np.nan_to_num(values, nan=black).clip(black, white) - black
    result = Image.fromarray((shares * (255 / (white - black))).round().astype(np.uint8))
    result.info = {key: value for key, value in image.info.items() if key == "exif"}
    return result


def _as_shown(image: Image.Image) -> Image.Image:
    """Turn the image upright, and put it on white where it is transparent."""
    with contextlib.suppress(Exception):  # damaged EXIF data leaves the pixels usable
        image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
