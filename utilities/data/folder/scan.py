"""Working out a folder's layout from the names of its files and from its tables.

The steps are to find the data set's root, take the classes from its folders or its tables, settle
how they are spelt, and draw the splits that are missing. No image is opened.
"""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from utilities.data.folder.class_folders import (
    AmbiguousFoldersError,
    read_class_folders,
    refuse_segmentation,
    wrapped_classes,
)
from utilities.data.folder.label_tables import LabelTables, table_files
from utilities.data.folder.layout import MADE_SHARES, Directory, Folder, LayoutChoices
from utilities.data.folder.names import are_containers, is_split_like, paired, split_named
from utilities.errors import InputError
from utilities.files import expanded_path, reading_input
from utilities.names import listing
from utilities.settings.common import LAYOUT_SETTINGS

# File systems keep time in ticks, FAT in ticks of two seconds. A second change within the tick of
# the first leaves no trace, so the scan of a folder that has only just changed is not kept.
LONGEST_TICK_NS = 2_000_000_000

Stamp = tuple[int, ...]  # time of change, time of writing, size and inode; empty if missing

# A command asks about its folder several times, and a sweep for each run, so a process keeps the
# scans of its last folder. The key is the working directory and the arguments of `scan`.
_scans: dict[tuple[Path, Path, bool, LayoutChoices], tuple[Folder, dict[Path, Stamp]]] = {}


def scan(data_dir: Path, whole: bool = False, choices: LayoutChoices | None = None) -> Folder:
    """Work out which image under `data_dir` has which class and split.

    With `whole`, no split is made, and a folder without splits is all test set. `choices` settle
    what the folder leaves open. Asking again is cheap while no directory or table has changed, and
    each caller gets a copy of its own.

    Example: `scan(Path("photos")).class_names` is `("cat", "dog")`.
    """
    choices = choices or LayoutChoices()
    key = Path.cwd(), data_dir, whole, choices
    if key in _scans and all(_stamp(path) == stamp for path, stamp in _scans[key][1].items()):
        return _scans[key][0].copy()
    for old in [old for old in _scans if old == key or old[:2] != key[:2]]:
        del _scans[old]
    started, given = time.time_ns(), Directory(data_dir)
    folder = _scan_afresh(given, whole, choices)
    stamps = {path: _stamp(path) for path in given.consulted}
    if all(stamp[0] < started - LONGEST_TICK_NS for stamp in stamps.values() if stamp):
        _scans[key] = folder.copy(), stamps
    return folder


def scan_for(settings: Mapping[str, Any], whole: bool) -> Folder:
    """Scan the folder that these settings name, as they say to read it."""
    choices = {key: settings[key] for key in LAYOUT_SETTINGS if settings.get(key) is not None}
    return scan(expanded_path(settings["data_dir"]), whole, LayoutChoices(**choices))


def _stamp(path: Path) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino


def _scan_afresh(given: Directory, whole: bool, choices: LayoutChoices) -> Folder:
    if not given.path.is_dir():
        raise InputError(
            f"--data_dir {given.path} is not a directory. Name one with a folder for each class."
        )
    with reading_input():
        root, remarks = _data_root(given, choices)
        # Going on without such a split would measure on other images than the user means.
        for link in (link for link in root.dangling_links if split_named(Path(link).stem)):
            raise InputError(
                f"{link} is a link to {os.readlink(link)}, which does not exist. Mend or remove it."
            )
        tables = LabelTables(root, choices)
        is_settled = tables.paths or choices.class_folders or choices.split_folders
        inner = None if is_settled else wrapped_classes(root)
        folder = _by_folders_or_tables(inner or root, choices, tables)
    if inner:
        folder.notes.append(
            f"{inner.path} holds all the images, so its folders are read as the data set. "
            f"--class_folders takes {root.image_folders[0].name} for a class instead."
        )
    folder.warnings += remarks
    given.consulted += tables.paths
    _settle_classes(folder, choices)
    _check_splits_of_one_class(folder)
    _complete_splits(folder, whole)
    return folder


def _data_root(given: Directory, choices: LayoutChoices) -> tuple[Directory, list[str]]:
    """Return the data set's directory, and warnings. `--data_dir` may be the parent of `folder/`,
    or of an unpacked archive's one directory.
    """
    own = next((inner for inner in given.folders if inner.path.name == "folder"), None)
    if own and own.folders:
        others = [inner for inner in given.image_folders if inner is not own]
        classes = [other for other in others if other.has_own_images]
        is_beside_splits = any(split_named(other.name) and other.image_folders for other in others)
        if is_beside_splits or len(classes) > 1 or (classes and own.has_own_images):
            return given, [
                f"{own.path} is read like the folders beside it. If it is the data set, pass "
                f"--data_dir {own.path}."
            ]
        beside = listing([str(other.path) for other in others])
        return own, [f"Left out, since {own.path} is the data set: {beside}."] if others else []
    if (only := given.wrapped) and not choices.class_folders:
        names = {split_named(inner.name) for inner in only.image_folders if inner.image_folders}
        if "train" in names and not split_named(only.name) and not table_files(given, choices):
            return only, []
    return given, []


def _by_folders_or_tables(root: Directory, choices: LayoutChoices, tables: LabelTables) -> Folder:
    """Take the classes from the folders under `root`. Take them from the tables instead if
    `choices` ask for that, or if the folders are no classes, as `images_part_1/` is none.
    """
    problems = " ".join(tables.problems)
    asks_for_table = choices.label_table or choices.file_column or choices.label_column
    if asks_for_table and not tables.usable:
        raise InputError(problems or f"{root.path} has no table. Give --label_table.")
    try:
        folder = read_class_folders(root, choices)
    except AmbiguousFoldersError:
        if not tables.usable:
            raise
        return tables.layout()
    names = folder.class_names
    are_no_classes = are_containers(names) and not choices.class_folders
    if tables.usable:
        if asks_for_table or len(names) < 2:
            return tables.layout()
        if are_no_classes:
            folder = tables.layout()
            folder.notes.append(f"{listing(names)} are no classes, unless --class_folders says so.")
            return folder
        tables.compare_with(folder)
    elif problems and (len(names) < 2 or are_no_classes):
        raise InputError(
            f"{problems} The images need a table of their labels, since {root.path} has no "
            "folder for each class. If its folders are classes, pass --class_folders."
        )
    elif not names:
        raise InputError(
            f"{root.path} has no images in class folders. It should hold CLASS/IMAGE, or "
            "train/CLASS/IMAGE with any of val/ and test/ beside it, or images and a table of "
            "their labels. Check --data_dir."
        )
    elif are_no_classes and all(map(is_split_like, names)):
        raise InputError(
            f"{listing(names)} in {root.path} look like splits or parts, not classes. Give each a "
            "folder for each class, or add a table of labels; if they are classes, pass "
            "--class_folders."
        )
    elif are_no_classes:
        folder.warnings.append(f"The classes are {listing(names)}, for want of a table of labels.")
    elif problems:
        folder.notes.append(f"The classes are the folders. {problems}")
    refuse_segmentation(folder, choices)
    return folder


def _settle_classes(folder: Folder, choices: LayoutChoices) -> None:
    """Apply `--class_map`, spell classes as training does, and drop a split that shares none."""
    if choices.class_map:
        wanted = dict(choices.class_map)
        pairs = paired(folder.class_names, wanted)
        if unknown := [name for name in wanted if name not in pairs.values()]:
            raise InputError(
                f"--class_map: {folder.directory} has no class {listing(unknown)}. Write each "
                f"pair as FOLDER=MODEL; the folder has {listing(folder.class_names)}."
            )
        for split in folder.splits:
            folder.rename(split, {name: wanted[key] for name, key in pairs.items()})
    first, *others = (name for name in ("train", "test", "val") if name in folder.splits)
    known = folder.classes_in(first)
    for split in others:
        names = folder.classes_in(split)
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
    """Drop or warn of a split of one class. A competition's test images often all carry one
    placeholder, which may be a trained label.
    """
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


def _complete_splits(folder: Folder, whole: bool) -> None:
    """Draw the missing splits from the training images, or else name the split to test on."""
    splits = folder.splits
    if "train" not in splits or (whole and not folder.has_splits):
        for place in (folder.places[name] for name, files in splits.items() if not files):
            raise InputError(f"{place} has no images in class folders. Check --split_folders.")
        splits["test"] = splits.pop(next(n for n in ("test", "val", "train") if n in splits))
        return
    folder.pool, folder.made = splits["train"], [name for name in MADE_SHARES if name not in splits]
    splits |= folder.draw_splits(folder.pool)
    trained = set(folder.classes_in("train"))
    if unseen := [name for name in folder.class_names if name not in trained]:
        folder.warnings.append(f"These classes have no training image: {listing(unseen)}.")
