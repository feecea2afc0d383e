"""What only the images of a folder of one's own can tell: copies, the scale, the fingerprint."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

import numpy as np

from utilities.data import cache
from utilities.data.class_names import class_key, paired
from utilities.data.formats.own_folder import Folder
from utilities.data.inspection import inspected
from utilities.data.pictures import Survey, survey
from utilities.data.pixel_range import DARK_SHARE, PixelRange, fitting_range
from utilities.data.raw import Content, EncodedImages, hash_arrays
from utilities.errors import InputError
from utilities.files import hash_value
from utilities.names import counted

logger = logging.getLogger("prunelab")

ImageSplits = dict[str, list[str]]  # the splits that an image is in, by a short hash of its pixels


@dataclass(frozen=True)
class FolderContent(Content):
    image_splits: ImageSplits = field(default_factory=dict)  # also of the source's former images


@dataclass(frozen=True)
class _File:
    digest: bytes  # of its bytes
    image: Survey


def read_folder(
    folder: Folder,
    pixel_range: PixelRange | None = None,
    model_classes: Sequence[str] = (),
    known: ImageSplits | None = None,
) -> FolderContent:
    """Check every image of a scanned `folder`, log what was found, and fingerprint it.

    Images of more than 8 bits are scaled by `pixel_range`, or else by a range that fits them all.
    But a model that states no range and knows the folder's classes, as `model_classes` tell, may
    have learnt from images that were each scaled alone. It gets them that way again.
    The images that are `known` from a source's run stay in their splits.
    """
    files = _inspect(folder)
    pictures = {path: file.image.digest for path, file in files.items()}
    folder.keep_copies_together(pictures)
    image_splits = _settle_splits(folder, pictures, known or {})
    for note in folder.summary():
        logger.info("%s", note)
    for warning in (*folder.warnings, *_copies_across_splits(folder, pictures)):
        logger.warning("%s", warning)
    images = [file.image for file in files.values()]
    deep = [image for image in images if image.own_white]
    cut = [image.highest for image in images if image.is_cut and not image.own_white]
    if cut and max(cut) < 255 * DARK_SHARE:
        _refuse_cut_images(len(cut), max(cut) + 1)
    is_known = len(paired(folder.class_names, model_classes)) == len(folder.class_names)
    if deep and is_known and not pixel_range and _is_rescaled(deep, _fitting_range(deep)):
        _warn_of_own_scales(deep)
    elif deep:
        pixel_range = _stated_range(deep, pixel_range)
    elif max(image.highest for image in images) < 255 * DARK_SHARE:
        logger.warning("Every image in %s is nearly black.", folder.directory)

    raw = folder.found().read()
    hashes = {}
    for name, members in folder.splits.items():
        digests = np.frombuffer(b"".join(files[path].digest for path, _ in members), np.uint8)
        hashes[name] = hash_arrays(digests, getattr(raw, name).labels)
    names = list(map(class_key, raw.class_names)) if folder.has_table else raw.class_names
    # A range counts only where it changes a pixel, so that stored runs keep their names.
    is_rescaled = pixel_range and _is_rescaled(deep, pixel_range)
    parts = [hash_value(hashes), names, *([pixel_range] if is_rescaled else [])]
    return FolderContent(raw, hash_value(parts), folder.directory, pixel_range, image_splits)


def _settle_splits(folder: Folder, pictures: dict[str, bytes], known: ImageSplits) -> ImageSplits:
    """A folder without a training split is scored as it is, since the user asks for just that."""
    hashes = {path: digest[:8].hex() for path, digest in pictures.items()}
    earlier = {path: known[short] for path, short in hashes.items() if short in known}
    if folder.made:
        folder.keep_in_their_splits(earlier)
    present: ImageSplits = {}
    for name in (name for name in ("train", "val", "test") if name in folder.splits):
        for path, _ in folder.splits[name]:
            before = earlier.get(path, [name])
            if "train" in before and name not in before and "train" in folder.splits:
                raise InputError(
                    f"The source was trained on {path}, which is now in the {name} split. Move "
                    "the images that it has seen to the training split."
                )
            present.setdefault(hashes[path], []).append(name)
    return known | present


def _inspect(folder: Folder) -> dict[str, _File]:
    names = sorted(path for files in folder.splits.values() for path, _ in files)
    paths = list(map(Path, names))
    key = cache.key_for("surveys-2", paths)
    if entry := cache.load(key):
        arrays = entry[0]
    else:
        logger.info("Checking every image in %s, once.", folder.directory)
        (results,) = inspected([EncodedImages.of([(path, 0, -1) for path in paths])], survey)
        digests = b"".join(digest + image.digest for digest, image in results)
        arrays = {
            "digests": np.frombuffer(digests, np.uint8).reshape(len(paths), 2, -1),
            "values": np.array([image[1:] for _, image in results], np.float64),
        }
        cache.store(key, arrays)
    rows = zip(names, arrays["digests"], arrays["values"].tolist(), strict=True)
    return {
        name: _File(bytes(of_file), Survey(bytes(of_pixels), *values))
        for name, (of_file, of_pixels), values in rows
    }


def _copies_across_splits(folder: Folder, pictures: dict[str, bytes]) -> list[str]:
    warnings = []
    present = [name for name in ("train", "val", "test") if name in folder.splits]
    for first, second in combinations(present, 2):
        originals = {pictures[path]: path for path, _ in folder.splits[first]}
        if copies := [path for path, _ in folder.splits[second] if pictures[path] in originals]:
            warnings.append(
                f"{len(copies):,} of {counted(len(folder.splits[second]), f'{second} image')} are "
                f"identical to {first} images, as {copies[0]} is to "
                f"{originals[pictures[copies[0]]]}, so the {second} accuracy is too high. "
                "Remove the copies."
            )
    return warnings


def _extremes(deep: list[Survey]) -> tuple[float, float]:
    return min(image.lowest for image in deep), max(image.highest for image in deep)


def _fitting_range(deep: list[Survey]) -> PixelRange:
    return fitting_range(*_extremes(deep), any(image.is_float for image in deep))


def _is_rescaled(deep: list[Survey], pixel_range: PixelRange) -> bool:
    """Whether the range gives any image other pixels than the image's own scale does."""
    return any(
        pixel_range != (0, image.own_white) and (image.lowest, image.highest) != (0, 0)
        for image in deep
    )


def _warn_of_own_scales(deep: list[Survey]) -> None:
    whites = " or ".join(f"{white:g}" for white in sorted({i.own_white for i in deep})[:3])
    logger.warning(
        "The model states no scale for images of more than 8 bits, so each image keeps its own, "
        "with %s for white. That is right if the model was trained on such images. If it was "
        'trained on 8 bits, pass --pixel_range "[%g, %g]", which fits these.',
        *(whites, *_fitting_range(deep)),
    )


def _refuse_cut_images(n_images: int, n_levels: float) -> None:
    raise InputError(
        f"Only the upper 8 of 16 bits can be read in {counted(n_images, 'image')}, which would "
        f"leave {n_levels:.0f} levels. Save them as 16-bit PNG without an alpha channel."
    )


def _stated_range(deep: list[Survey], given: PixelRange | None) -> PixelRange:
    lowest, highest = _extremes(deep)
    black, white = map(float, given or _fitting_range(deep))
    logger.info(
        "%s more than 8 bits, with values from %g to %g. In all of them %g is black and %g is "
        "white; --pixel_range sets that.",
        *(f"{counted(len(deep), 'image')} ha{'s' if len(deep) == 1 else 've'}", lowest, highest),
        *(black, white),
    )
    if white - black < 65535 and (n_cut := sum(bool(image.is_cut) for image in deep)):
        _refuse_cut_images(n_cut, (white - black) // 256 + 1)
    margin = (white - black) * DARK_SHARE
    if lowest < black - margin or highest > white + margin:
        logger.warning("Values beyond %g to %g are clipped. See --pixel_range.", black, white)
    n_dark = sum(image.highest < black + margin for image in deep)
    if 2 * n_dark > len(deep):
        logger.warning(
            "%s of them are nearly black at that scale. See --pixel_range.", f"{n_dark:,}"
        )
    return black, white
