"""Decoding image files."""

import contextlib
import hashlib
import io
import warnings
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, PpmImagePlugin, TiffImagePlugin

from utilities.data.pixel_range import PixelRange, usual_whites
from utilities.errors import InputError

# Pillow goes by a file's content, and would hand some other formats to programs like Ghostscript.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
MOST_PIXELS = 250_000_000
MOST_ASPECT = 1_000  # scaling up the shorter side of a thin image would fill the memory
PNG_BIT_DEPTH_OFFSET = 24
SURVEY_SIZE = (64, 64)  # a smaller draft of a JPEG would make different images identical


class Survey(NamedTuple):
    """What one look at an image tells: its identity and its range of values."""

    digest: bytes  # of the pixels, in whatever format they were saved
    lowest: float
    highest: float
    own_white: float = 0  # the value for white that the image alone suggests; 0 with 8 bits
    is_float: bool = False
    is_cut: bool = False  # it has 16 bits, of which only the upper 8 can be read


def opened(file: str | IO[bytes]) -> Image.Image:
    """With prunelab's limit on the size. Importing this module leaves Pillow's as it is."""
    Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2  # Pillow warns above this, and refuses above twice it
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    return Image.open(file, formats=FORMATS)


def open_image(
    content: bytes,
    name: str,
    channels: int,
    draft: bool = False,
    as_shown: bool = False,
    pixel_range: PixelRange | None = None,
) -> Image.Image:
    """`draft` allows a small, quick version, to see whether the file can be read.

    `as_shown` gives what a viewer shows. The public data sets are by convention read without that.
    It brings more than 8 bits to 8 by `pixel_range`, or else by the image's own values.
    """
    with _opened(content, name) as image:
        if draft:
            image.draft(None, (1, 1))
        if as_shown and (values := _deep_values(image, content)) is not None:
            image = _with_8_bits(image, values, pixel_range or (0, _own_white(image, values)))
        image.load()
        return (_as_shown(image) if as_shown else image).convert("L" if channels == 1 else "RGB")


def survey(content: bytes, name: str) -> Survey:
    with _opened(content, name) as image:
        size = repr(image.size).encode()
        image.draft(None, SURVEY_SIZE)
        is_cut = _has_16_bits(image, content) and not _is_read_whole(image)
        deep = _deep_values(image, content)
        image.load()
        values = np.asarray(_as_shown(image).convert("RGB")) if deep is None else deep
        digest = hashlib.sha256(size + values.tobytes()).digest()
    if deep is None:
        return Survey(digest, float(values.min()), float(values.max()), is_cut=is_cut)
    finite = deep[np.isfinite(deep)]
    lowest, highest = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    return Survey(digest, lowest, highest, _own_white(image, deep), image.mode == "F", is_cut)


@contextlib.contextmanager
def _opened(content: bytes, name: str) -> Iterator[Image.Image]:
    """The image with its pixels still unread. A failure to read them names the file."""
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
    """The values of an image with more than 8 bits, on its file's scale; None for any other."""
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
    """Pillow's mode does not tell this for colour, so the file's header must."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return 16 in image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ())
    if isinstance(image, PpmImagePlugin.PpmImageFile):  # its tile has the format's highest value
        return any(tile.args[-1] == 65535 for tile in image.tile if isinstance(tile.args, tuple))
    return image.format == "PNG" and content[PNG_BIT_DEPTH_OFFSET] == 16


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
    """Upright, and on white where it is transparent."""
    with contextlib.suppress(Exception):  # damaged EXIF data leaves the pixels usable
        image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
