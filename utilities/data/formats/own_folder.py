"""`--dataset folder`: the one step that works out a folder's layout and completes its splits."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from utilities.data.class_names import paired
from utilities.data.formats.class_folders import wrapped_classes
from utilities.data.formats.folder_names import SPLIT_FOLDERS, split_named
from utilities.data.formats.folders_or_table import read_layout
from utilities.data.formats.labelled_images import table_files
from utilities.data.formats.layout import Files, Layout, LayoutChoices
from utilities.data.formats.stamps import Stamp, are_unchanged, stamped
from utilities.data.formats.tree import Node
from utilities.data.pictures import opened
from utilities.data.raw import EncodedImages, Found, RawData, RawSplit
from utilities.errors import InputError
from utilities.names import counted, listing

# A missing split takes this share of what the training set has left.
MADE_SHARES = {"test": 0.2, "val": 0.1}
SPLIT_SEED = 42
N_SIZES_SAMPLED = 64


@dataclass
class Folder(Layout):
    """A layout whose missing splits have been made from its training images."""

    made: list[str] = field(default_factory=list)  # the splits that were taken from `pool`
    pool: Files = field(default_factory=list)  # the training images as they were given
    consulted: list[Path] = field(default_factory=list)  # the directories and tables that were read

    def copy(self) -> "Folder":
        """One whose splits, notes and warnings can be changed without changing these."""
        splits = {name: list(files) for name, files in self.splits.items()}
        return replace(self, splits=splits, notes=list(self.notes), warnings=list(self.warnings))

    def summary(self) -> list[str]:
        """What was taken, for the log."""
        given = [
            f"{name} is {self.places[name]}"
            for name in SPLIT_FOLDERS
            if name in self.places and self.has_splits and not self.has_table
        ]
        made = [
            f"{self.directory} has no {name}/, so a fixed, stratified {MADE_SHARES[name]:.0%} of "
            f"the training images is the {name} split: {counted(len(self.splits[name]), 'image')}."
            for name in self.made
        ]
        return [*self.notes, *([f"Splits: {', '.join(given)}."] if given else []), *made]

    def keep_copies_together(self, pictures: Mapping[str, bytes]) -> None:
        """Make the splits again if they part identical images, which `pictures` tells by path."""
        if not self.made:
            return
        parts = [self.splits[name] for name in ("train", *self.made)]
        distinct = [{pictures[path] for path, _ in files} for files in parts]
        originals = {pictures[path]: (path, name) for path, name in self.pool}
        if sum(map(len, distinct)) == len(originals) or len(originals) < 2 + len(self.made):
            return
        drawn = _with_made_splits(list(originals.values()), self.made, self.directory)
        split_of = {pictures[path]: name for name, files in drawn.items() for path, _ in files}
        splits = {n: [f for f in self.pool if split_of[pictures[f[0]]] == n] for n in drawn}
        # A class that is one image over and over cannot both train and test without its copies.
        if {name for _, name in splits["train"]} >= set(self.classes_in("train")):
            self.splits |= splits
            n_copies = counted(len(self.pool) - len(originals), "image")
            self.notes.append(f"Each copy stays in the split of its original: {n_copies}.")

    def keep_in_their_splits(self, earlier: Mapping[str, list[str]]) -> None:
        """Move each image back into the split that `earlier` names for its path."""
        drawn = {file: name for name in ("train", *self.made) for file in self.splits[name]}
        for file, name in drawn.items():
            if name not in (before := earlier.get(file[0], [name])):
                drawn[file] = before[0] if before[0] in self.made else "train"
        for name in ("train", *self.made):
            self.splits[name] = [file for file in self.pool if drawn[file] == name]
            if not self.splits[name]:
                raise InputError(
                    f"{self.directory} has no image left for the {name} split, since the source's "
                    "images stay in their splits. Add new images."
                )

    @property
    def sample(self) -> list[str]:
        """The paths of a few images from all over the folder."""
        files = [path for files in self.splits.values() for path, _ in files]
        return files[:: max(1, len(files) // N_SIZES_SAMPLED)]

    def common_size(self) -> int | None:
        """The side of the images, if a sample of them are all the same square."""
        sizes: set[int] = set()
        for path in self.sample:
            try:
                with opened(path) as image:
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


# A command asks about its folder several times, and a sweep for each run, so a process keeps the
# scans of its last folder. The key is the working directory and the arguments of `scan`.
_scans: dict[tuple[Path, Path, bool, LayoutChoices], tuple[Folder, dict[Path, Stamp]]] = {}


def scan(data_dir: Path, whole: bool = False, choices: LayoutChoices | None = None) -> Folder:
    """Work out which image under `data_dir` has which class and split. No image is opened.

    With `whole`, no split is made, and a folder without splits is all test set. `choices` settle
    what the folder leaves open. Asking again is cheap while no directory or table has changed, and
    each caller gets a copy of its own.

    Example: `scan(Path("photos")).class_names` is `("cat", "dog")`.
    """
    choices = choices or LayoutChoices()
    key = Path.cwd(), data_dir, whole, choices
    if key in _scans and are_unchanged(_scans[key][1]):
        return _scans[key][0].copy()
    for old in [old for old in _scans if old == key or old[:2] != key[:2]]:
        del _scans[old]
    started = time.time_ns()
    folder = _scan_afresh(data_dir, whole, choices)
    if stamps := stamped(folder.consulted, started):
        _scans[key] = folder.copy(), stamps
    return folder


def _scan_afresh(data_dir: Path, whole: bool, choices: LayoutChoices) -> Folder:
    if not data_dir.is_dir():
        raise InputError(
            f"--data_dir {data_dir} is not a directory. Name one with a folder for each class."
        )
    try:
        root, remarks = _data_root(Node(data_dir), choices)
        _refuse_dangling_splits(root)
        tables = [] if choices.class_folders else table_files(root, choices)
        inner = None if tables else wrapped_classes(root, choices)
        folder = Folder(**vars(read_layout(inner or root, choices, tables)))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if inner:
        folder.notes.append(
            f"{inner.path} holds all the images, so its folders are read as the data set. "
            f"--class_folders takes {root.image_folders[0].name} for a class instead."
        )
    folder.warnings += remarks
    folder.consulted = [*root.consulted, *tables]
    _settle_classes(folder, choices)
    _check_splits_of_one_class(folder)
    splits = folder.splits
    if "train" not in splits or (whole and not folder.has_splits):
        splits["test"] = splits.pop(next(n for n in ("test", "val", "train") if n in splits))
        return folder
    folder.pool, folder.made = splits["train"], [name for name in MADE_SHARES if name not in splits]
    splits |= _with_made_splits(folder.pool, folder.made, folder.directory)
    trained = set(folder.classes_in("train"))
    if unseen := [name for name in folder.class_names if name not in trained]:
        folder.warnings.append(f"These classes have no training image: {listing(unseen)}.")
    return folder


def _data_root(given: Node, choices: LayoutChoices) -> tuple[Node, list[str]]:
    """`--data_dir` may be the parent of `folder/`, or of an unpacked archive's one directory."""
    own = next((node for node in given.folders if node.path.name == "folder"), None)
    if own and own.folders:
        others = [node for node in given.image_folders if node is not own]
        classes = [node for node in others if node.has_own_images]
        is_beside_splits = any(split_named(node.name) and node.image_folders for node in others)
        is_like_others = len(classes) > 1
        if is_beside_splits or is_like_others or (classes and own.has_own_images):
            return given, [
                f"{own.path} is read like the folders beside it. If it is the data set, pass "
                f"--data_dir {own.path}."
            ]
        beside = listing([str(node.path) for node in others])
        return own, [f"Left out, since {own.path} is the data set: {beside}."] if others else []
    if len(given.image_folders) == 1 and not (choices.class_folders or given.has_own_images):
        (inner,) = given.image_folders
        names = {split_named(node.name) for node in inner.image_folders if node.image_folders}
        if "train" in names and not split_named(inner.name) and not table_files(given, choices):
            return inner, []
    return given, []


def _refuse_dangling_splits(root: Node) -> None:
    """Going on would measure on other images than the user means."""
    for link in (link for link in root.dangling_links if split_named(Path(link).stem)):
        raise InputError(
            f"{link} is a link to {os.readlink(link)}, which does not exist. Mend or remove it."
        )


def _settle_classes(folder: Folder, choices: LayoutChoices) -> None:
    """Apply `--class_map`, spell each class as training does, and drop a split of strangers."""
    if choices.class_map:
        wanted, names = dict(choices.class_map), folder.class_names
        pairs = paired(names, wanted)
        if unknown := [name for name in wanted if name not in pairs.values()]:
            raise InputError(
                f"--class_map: {folder.directory} has no class {listing(unknown)}. Write each "
                f"pair as FOLDER=MODEL; the folder has {listing(names)}."
            )
        for split in folder.splits:
            folder.rename(split, {name: wanted[key] for name, key in pairs.items()})
    first, *others = (name for name in ("train", "test", "val") if name in folder.splits)
    known = folder.classes_in(first)
    for split in others:
        names = tuple(folder.classes_in(split))
        if pairs := paired(names, known):
            folder.rename(split, pairs)
            if changed := [f"{old!r} is {new!r}" for old, new in pairs.items() if old != new]:
                folder.notes.append(f"In the {split} split, {listing(changed)}.")
        elif first == "train":
            del folder.splits[split]
            folder.warnings.append(
                f"Left out, since it has no class that is trained: {folder.places.pop(split)}, "
                f"with {listing(names)}. --class_map pairs other names with the trained ones."
            )


def _check_splits_of_one_class(folder: Folder) -> None:
    """A competition's test images often all carry one placeholder, which may be a trained label."""
    if len(folder.classes_in("train")) < 2:
        return
    for split in [name for name in ("test", "val") if len(folder.classes_in(name)) == 1]:
        place, (name,) = folder.places[split], folder.classes_in(split)
        if folder.has_table:
            del folder.splits[split], folder.places[split]
            folder.warnings.append(
                f"Left out, since they all have the label {name}, as placeholders do: {place}. "
                "If the label is real, score them as a table of their own, with evaluate "
                "--label_table."
            )
        else:
            folder.warnings.append(
                f"{place} holds only the class {name}, so the {split} accuracy says nothing of "
                "the others. If its images have no real label, move it out of --data_dir."
            )


def _with_made_splits(pool: Files, names: list[str], directory: Path) -> dict[str, Files]:
    splits = {"train": pool}
    for name in names:
        if len(splits["train"]) < 3:
            raise InputError(f"{directory} has too few images to make a {name} split from.")
        splits[name], splits["train"] = _divided(splits["train"], MADE_SHARES[name])
    return splits


def _divided(files: Files, share: float) -> tuple[Files, Files]:
    """Every class gives its share, to within one image, and gives its last image last."""
    rng = np.random.default_rng(SPLIT_SEED)
    by_class: dict[str, list[int]] = {}
    for position, (_, class_name) in enumerate(files):
        by_class.setdefault(class_name, []).append(position)
    turns = np.empty(len(files))
    for positions in by_class.values():
        turns[positions] = (rng.permutation(len(positions)) + 0.5) / len(positions)
    count = max(1, round(share * len(files)))
    taken = set(np.lexsort((rng.random(len(files)), turns))[:count].tolist())
    return (
        [file for position, file in enumerate(files) if position in taken],
        [file for position, file in enumerate(files) if position not in taken],
    )
