"""`--dataset folder`: a folder per class, with or without train/, val/ and test/ above them."""

import os
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from utilities.data.formats import folders
from utilities.data.pictures import FORMATS
from utilities.data.raw import EncodedImages, Found, RawData, RawSplit
from utilities.errors import InputError
from utilities.names import counted, listing

SPLIT_FOLDERS = {
    "train": folders.TRAIN_FOLDERS,
    "val": folders.VALIDATION_FOLDERS,
    "test": folders.TEST_FOLDERS,
}
# A missing split takes this share of what the training set has left.
MADE_SHARES = {"test": 0.2, "val": 0.1}
SPLIT_LIKE = re.compile(
    r"(?i)(^|[\W_])(train(ing)?|val(id|idation)?|test(ing)?|pred)(set)?($|[\W_\d])"
)
SPLIT_SEED = 42
N_SIZES_SAMPLED = 64

Files = list[tuple[str, str]]  # path and class


@dataclass
class Folder:
    directory: Path
    splits: dict[str, Files] = field(default_factory=dict)
    has_splits: bool = False
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def class_names(self) -> tuple[str, ...]:
        names = {name for files in self.splits.values() for _, name in files}
        return tuple(folders.sorted_names(names))

    def common_size(self) -> int | None:
        """The side of the images, if a sample of them are all the same square."""
        files = [path for files in self.splits.values() for path, _ in files]
        sizes: set[int] = set()
        for path in files[:: max(1, len(files) // N_SIZES_SAMPLED)]:
            try:
                with Image.open(path, formats=FORMATS) as image:
                    sizes.update(image.size)
            except Exception:  # reading the data set names it
                continue
        return sizes.pop() if len(sizes) == 1 else None

    def found(self) -> Found:
        labels = {name: label for label, name in enumerate(self.class_names)}

        def split(name: str) -> RawSplit | None:
            if not (files := self.splits.get(name)):
                return None
            images = EncodedImages.of([(Path(path), 0, -1) for path, _ in files])
            return RawSplit(images, np.array([labels[name] for _, name in files], dtype=np.int64))

        def read() -> RawData:
            test = split("test")
            assert test is not None
            return RawData(split("train"), test, tuple(labels), split("val"))

        paths = [Path(path) for files in self.splits.values() for path, _ in files]
        return Found(self.directory, paths, read)


def scan(data_dir: Path, whole: bool = False) -> Folder:
    """With `whole`, no split is made, and a folder without splits is all test set."""
    if not data_dir.is_dir():
        raise InputError(
            f"--data_dir {data_dir} is not a directory. Name one with a folder for each class."
        )
    folder = Folder(data_dir / "folder" if folders.subfolders(data_dir / "folder") else data_dir)
    try:
        _read_layout(folder)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    splits = folder.splits
    if not any(splits.values()):
        raise InputError(
            f"{folder.directory} has no images in class folders. It should hold CLASS/IMAGE, or "
            "train/CLASS/IMAGE with any of val/ and test/ beside it. Check --data_dir."
        )
    if all(SPLIT_LIKE.search(name) for name in folder.class_names):
        raise InputError(
            f"{listing(folder.class_names)} in {folder.directory} look like splits, not classes. "
            "Splits are called train, val and test, and each holds a folder for each class."
        )
    if "train" not in splits or (whole and not folder.has_splits):
        splits["test"] = splits.pop(next(n for n in ("test", "val", "train") if n in splits))
        return folder
    for name in (name for name in MADE_SHARES if name not in splits):
        _make_split(folder, name)
    trained = {name for _, name in splits["train"]}
    if unseen := [name for name in folder.class_names if name not in trained]:
        folder.warnings.append(f"These classes have no training image: {listing(unseen)}.")
    return folder


def _read_layout(folder: Folder) -> None:
    below = {path.name.lower(): path for path in folders.subfolders(folder.directory)}
    places = {}
    for split, spellings in SPLIT_FOLDERS.items():
        # With images right inside, `train` is a class, as among vehicles.
        candidates = (below[name] for name in spellings if name in below)
        if place := next((p for p in candidates if _has_classes(p)), None):
            places[split] = place
    folder.has_splits = bool(places)
    skipped = [str(path) for path in below.values() if places and path not in places.values()]
    for split, place in (places or {"train": folder.directory}).items():
        folder.splits[split] = []
        for class_folder in folders.subfolders(place):
            # One name, whether a Mac or another system spelt its accents.
            text = os.fsencode(class_folder.name).decode(errors="backslashreplace")
            name, paths = unicodedata.normalize("NFC", text), list(folders.files_in(class_folder))
            folder.splits[split] += [(path, name) for path in paths if folders.is_image(path)]
            skipped += [path for path in paths if not folders.is_image(path)]
        skipped += [e.path for e in os.scandir(place) if e.is_file() and _is_loose_image(e.name)]
    if skipped:
        folder.warnings.append(f"Left out, as no image in a class folder: {listing(skipped)}.")


def _has_classes(place: Path) -> bool:
    files = (path for below in folders.subfolders(place) for path in folders.files_in(below))
    return any(map(folders.is_image, files))


def _is_loose_image(name: str) -> bool:
    return folders.is_image(name) and not folders.is_stray(name)


def _make_split(folder: Folder, name: str) -> None:
    """Every class gives its share, to within one image, and gives its last image last."""
    files, rng = folder.splits["train"], np.random.default_rng(SPLIT_SEED)
    if len(files) < 3:
        raise InputError(f"{folder.directory} has too few images to make a {name} split from.")
    by_class: dict[str, list[int]] = {}
    for position, (_, class_name) in enumerate(files):
        by_class.setdefault(class_name, []).append(position)
    turns = np.empty(len(files))
    for positions in by_class.values():
        turns[positions] = (rng.permutation(len(positions)) + 0.5) / len(positions)
    count = max(1, round(MADE_SHARES[name] * len(files)))
    taken = set(np.lexsort((rng.random(len(files)), turns))[:count].tolist())
    folder.splits[name] = [file for position, file in enumerate(files) if position in taken]
    folder.splits["train"] = [file for position, file in enumerate(files) if position not in taken]
    folder.notes.append(
        f"{folder.directory} has no {name}/, so a fixed, stratified {MADE_SHARES[name]:.0%} of the "
        f"training images is the {name} split: {counted(count, 'image')}."
    )
