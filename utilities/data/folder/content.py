"""Reading a scanned folder's images, for what only they tell: copies, scale and fingerprint."""

import logging
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from utilities.data import cache
from utilities.data.folder.layout import Folder
from utilities.data.folder.names import SPLIT_FOLDERS, class_key, paired
from utilities.data.image_files import (
    EncodedImages,
    ImageSplits,
    PixelRange,
    RawData,
    RawSplit,
    Survey,
    inspected,
    survey,
    usual_whites,
)
from utilities.errors import InputError
from utilities.files import hash_value, reading_input
from utilities.names import counted

logger = logging.getLogger("prunelab")

DARK_SHARE = 1 / 8  # images that stay below this share of white are nearly black


@reading_input()
def read_folder(
    folder: Folder,
    pixel_range: PixelRange | None = None,
    model_classes: Sequence[str] = (),
    known: ImageSplits | None = None,
) -> RawData:
    """Check every image of a scanned `folder`, log what was found, and fingerprint it.

    Images of more than 8 bits are scaled by `pixel_range`, or else by a range that fits them all.
    But a model that states no range and knows the folder's classes, as `model_classes` tell, may
    have learnt from images that were each scaled alone. It gets them that way again.
    The images that are `known` from a source's run stay in their splits.
    """
    surveys = _surveys(folder)
    pictures = {path: image.pixel_hash for path, image in surveys.items()}
    _keep_copies_together(folder, pictures)
    image_splits = _keep_known_splits(folder, pictures, known or {})
    for note in folder.summary():
        logger.info("%s", note)
    for warning in (*folder.warnings, *_copies_across_splits(folder, pictures)):
        logger.warning("%s", warning)
    images, names = list(surveys.values()), folder.class_names
    is_known = len(paired(names, model_classes)) == len(names)
    pixel_range = _settle_range(folder, images, pixel_range, is_known)

    labels, splits, hashes = {name: label for label, name in enumerate(names)}, {}, {}
    for split, files in folder.splits.items():
        splits[split] = RawSplit.of([((path, 0, -1), labels[name]) for path, name in files])
        hashes[split] = splits[split].hashed([surveys[path].file_hash for path, _ in files])
    parts = [hash_value(hashes), list(map(class_key, names)) if folder.has_table else names]
    # A range counts only where it changes a pixel, so that stored runs keep their names.
    scale = [pixel_range] if pixel_range and _is_rescaled(images, pixel_range) else []
    fingerprint = hash_value([*parts, *scale])
    return RawData(splits, names, fingerprint, folder.directory, pixel_range, image_splits)


def _surveys(folder: Folder) -> dict[str, Survey]:
    paths = sorted(path for path, _ in folder.files)

    def compute() -> tuple[cache.Arrays, None]:
        logger.info("Checking every image in %s, once.", folder.directory)
        (images,) = inspected([EncodedImages.of([(path, 0, -1) for path in paths])], survey)
        joined = b"".join(image.file_hash + image.pixel_hash for image in images)
        digests = np.frombuffer(joined, np.uint8).reshape(len(paths), 2, -1)
        values = np.array([image[2:] for image in images], np.float64)
        return {"digests": digests, "values": values}, None

    arrays, _ = cache.cached(cache.key_for("surveys-2", paths), compute)
    rows = zip(paths, arrays["digests"], arrays["values"].tolist(), strict=True)
    return {path: Survey(bytes(pair[0]), bytes(pair[1]), *values) for path, pair, values in rows}


def _keep_copies_together(folder: Folder, pictures: dict[str, bytes]) -> None:
    """Draw the made splits again if they part images with the same pixels."""
    if not folder.made:
        return
    distinct = [{pictures[path] for path, _ in folder.splits[n]} for n in ("train", *folder.made)]
    originals = {pictures[path]: (path, name) for path, name in folder.pool}
    if sum(map(len, distinct)) == len(originals) or len(originals) < 2 + len(folder.made):
        return
    drawn = folder.draw_splits(list(originals.values()))
    split_of = {pictures[path]: name for name, files in drawn.items() for path, _ in files}
    splits = {n: [file for file in folder.pool if split_of[pictures[file[0]]] == n] for n in drawn}
    # A class that is one image over and over cannot both train and test without its copies.
    if {name for _, name in splits["train"]} >= set(folder.classes_in("train")):
        folder.splits |= splits
        n_copies = counted(len(folder.pool) - len(originals), "image")
        folder.notes.append(f"Each copy stays in the split of its original: {n_copies}.")


def _keep_known_splits(
    folder: Folder, pictures: dict[str, bytes], known: ImageSplits
) -> ImageSplits:
    """Keep each image in the split that it had for the source, and return every image's splits."""
    hashes = {path: digest[:8].hex() for path, digest in pictures.items()}
    earlier = {path: known[short] for path, short in hashes.items() if short in known}
    movable = ("train", *folder.made) if folder.made else ()
    drawn = {file: name for name in movable for file in folder.splits[name]}
    for file, name in drawn.items():
        if name not in (before := earlier.get(file[0], [name])):
            drawn[file] = before[0] if before[0] in folder.made else "train"
    for name in movable:
        folder.splits[name] = [file for file in folder.pool if drawn[file] == name]
        if not folder.splits[name]:
            raise InputError(
                f"{folder.directory} has no image left for the {name} split, since the source's "
                "images stay in their splits. Add new images."
            )
    present: ImageSplits = {}
    for name in SPLIT_FOLDERS:
        for path, _ in folder.splits.get(name, ()):
            before = earlier.get(path, [name])
            # A folder without a training split is scored as it is, since the user asks for that.
            if "train" in before and name not in before and "train" in folder.splits:
                raise InputError(
                    f"The source was trained on {path}, which is now in the {name} split. Move "
                    "the images that it has seen to the training split."
                )
            present.setdefault(hashes[path], []).append(name)
    return known | present


def _copies_across_splits(folder: Folder, pictures: dict[str, bytes]) -> Iterator[str]:
    for first, second in combinations([name for name in SPLIT_FOLDERS if name in folder.splits], 2):
        originals = {pictures[path]: path for path, _ in folder.splits[first]}
        if copies := [path for path, _ in folder.splits[second] if pictures[path] in originals]:
            yield (
                f"{len(copies):,} of {counted(len(folder.splits[second]), f'{second} image')} are "
                f"identical to {first} images, as {copies[0]} is to "
                f"{originals[pictures[copies[0]]]}, so the {second} accuracy is too high. "
                "Remove the copies."
            )


def _settle_range(
    folder: Folder, images: list[Survey], given: PixelRange | None, is_known: bool
) -> PixelRange | None:
    """Choose black and white for the images of more than 8 bits, and warn if they suit badly."""
    cut = [image.highest for image in images if image.is_cut and not image.own_white]
    if cut and max(cut) < 255 * DARK_SHARE:
        _refuse_cut_images(len(cut), max(cut) + 1)
    if not (deep := [image for image in images if image.own_white]):
        if max(image.highest for image in images) < 255 * DARK_SHARE:
            logger.warning("Every image in %s is nearly black.", folder.directory)
        return given
    lowest, highest = min(image.lowest for image in deep), max(image.highest for image in deep)
    fitting = _fitting_range(lowest, highest, any(image.is_float for image in deep))
    if is_known and not given and _is_rescaled(deep, fitting):
        whites = " or ".join(f"{white:g}" for white in sorted({i.own_white for i in deep})[:3])
        logger.warning(
            "The model states no scale for images of more than 8 bits, so each image keeps its "
            "own, with %s for white. That is right if the model was trained on such images. If it "
            'was trained on 8 bits, pass --pixel_range "[%g, %g]", which fits these.',
            *(whites, *fitting),
        )
        return None
    black, white = map(float, given or fitting)
    logger.info(
        f"{counted(len(deep), 'image')} {'has' if len(deep) == 1 else 'have'} more than 8 bits, "
        f"with values from {lowest:g} to {highest:g}. In all of them {black:g} is black and "
        f"{white:g} is white; --pixel_range sets that."
    )
    if white - black < 65535 and (n_cut := sum(bool(image.is_cut) for image in deep)):
        _refuse_cut_images(n_cut, (white - black) // 256 + 1)
    margin = (white - black) * DARK_SHARE
    if lowest < black - margin or highest > white + margin:
        logger.warning("Values beyond %g to %g are clipped. See --pixel_range.", black, white)
    n_dark = sum(image.highest < black + margin for image in deep)
    if 2 * n_dark > len(deep):
        logger.warning(f"{n_dark:,} of them are nearly black at that scale. See --pixel_range.")
    return black, white


def _fitting_range(lowest: float, highest: float, is_float: bool) -> PixelRange:
    """Return a usual range if the values make use of it, and otherwise their own."""
    if highest <= 0:
        return (lowest, highest) if lowest < highest else (0, 1)
    # A little below zero is noise, and far below it marks missing data.
    if highest * DARK_SHARE < -lowest < highest / DARK_SHARE:
        return lowest, highest
    for white in usual_whites(is_float):
        if white * DARK_SHARE < highest <= white:
            return 0, white
    return 0, highest if is_float else 2 ** int(highest).bit_length() - 1


def _is_rescaled(images: list[Survey], pixel_range: PixelRange) -> bool:
    """Tell whether the range gives any image other pixels than the image's own scale does."""
    return any(
        pixel_range != (0, image.own_white) and (image.lowest, image.highest) != (0, 0)
        for image in images
        if image.own_white
    )


def _refuse_cut_images(n_images: int, n_levels: float) -> None:
    raise InputError(
        f"Only the upper 8 of 16 bits can be read in {counted(n_images, 'image')}, which would "
        f"leave {n_levels:.0f} levels. Save them as 16-bit PNG without an alpha channel."
    )
