"""Decoding image files."""

import contextlib
import io
import warnings

import numpy as np
from PIL import Image, ImageOps

from utilities.errors import InputError

# Pillow goes by a file's content, and would hand some other formats to programs like Ghostscript.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
MOST_PIXELS = 250_000_000
MOST_ASPECT = 1_000  # scaling up the shorter side of a thin image would fill the memory

Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2  # Pillow warns above this, and refuses above twice it
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


def open_image(
    content: bytes, name: str, channels: int, draft: bool = False, as_shown: bool = False
) -> Image.Image:
    """`draft` allows a small, quick version, to see whether the file can be read.

    `as_shown` gives what a viewer shows. The public data sets are by convention read without that.
    """
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=FORMATS)
        if max(image.size) > MOST_ASPECT * min(image.size):
            raise ValueError(f"one side is over {MOST_ASPECT:,} times the other, the limit")
        if draft:
            image.draft(None, (1, 1))
        image.load()
        return (_as_shown(image) if as_shown else image).convert("L" if channels == 1 else "RGB")
    except Image.DecompressionBombError:
        reason = f"it has over {MOST_PIXELS:,} pixels, the limit"
    except Image.UnidentifiedImageError:
        reason = "it is not an image"
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        reason = str(error)
    raise InputError(f"Cannot read {name}: {reason}. Replace or remove it.")


def _as_shown(image: Image.Image) -> Image.Image:
    """Upright, with 8 bits, and on white where it is transparent."""
    with contextlib.suppress(Exception):  # damaged EXIF data leaves the pixels usable
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # PIL would clip these at 255
        values = np.nan_to_num(np.asarray(image, dtype=np.float64))
        ranges = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
        white = next((top for top in ranges if values.max() <= top), values.max())
        return Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
