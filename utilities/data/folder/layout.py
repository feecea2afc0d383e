"""A folder's tree of directories, and its layout: which image has which class and split."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from utilities.data.folder.names import (
    SPLIT_FOLDERS,
    SYSTEM_NAMES,
    as_text,
    in_label_order,
    is_image,
)
from utilities.data.image_files import opened
from utilities.errors import InputError
from utilities.names import counted, listing

# A missing split takes this share of what the training set has left.
MADE_SHARES = {"test": 0.2, "val": 0.1}
SPLIT_SEED = 42
N_SIZES_SAMPLED = 64

Files = list[tuple[str, str]]  # path and class
Pairs = tuple[tuple[str, str], ...]


class Directory:
    """A directory that is listed once, when it is first looked at. Its contents leave out hidden
    and system files, and links that lead back up.
    """

    def __init__(self, path: Path, consulted: list[Path] | None = None) -> None:
        self.path, self.name = path, as_text(path.name)
        # The whole tree's listed directories and dangling links: what was seen depends on these.
        self.consulted = [] if consulted is None else consulted

    @cached_property
    def _entries(self) -> list[os.DirEntry[str]]:
        self.consulted.append(self.path)
        with os.scandir(self.path) as entries:
            return sorted(entries, key=lambda entry: entry.name)

    @cached_property
    def _items(self) -> list["Directory | str"]:
        self.consulted += map(Path, self.dangling_links)
        return [
            Directory(Path(entry.path), self.consulted) if entry.is_dir() else entry.path
            for entry in self._entries
            if not entry.name.startswith(".")
            and entry.name.lower() not in SYSTEM_NAMES
            and not self._leads_back(entry)
        ]

    def _leads_back(self, entry: os.DirEntry[str]) -> bool:
        is_link = entry.is_symlink() and entry.is_dir()
        return is_link and self.path.resolve().is_relative_to(Path(entry.path).resolve())

    @property
    def folders(self) -> list["Directory"]:
        return [item for item in self._items if isinstance(item, Directory)]

    @property
    def files(self) -> list[str]:
        return [item for item in self._items if isinstance(item, str)]

    @property
    def system_folders(self) -> list[str]:
        return [e.path for e in self._entries if e.name.lower() in SYSTEM_NAMES and e.is_dir()]

    @property
    def dangling_links(self) -> list[str]:
        return [e.path for e in self._entries if e.is_symlink() and not os.path.exists(e.path)]

    def walk(self) -> Iterator[str]:
        """Yield the files at any depth, in a fixed order."""
        for item in self._items:
            yield from item.walk() if isinstance(item, Directory) else (item,)

    def images(self) -> Iterator[str]:
        return filter(is_image, self.walk())

    @cached_property
    def has_images(self) -> bool:
        try:
            return any(self.images())
        except PermissionError:  # which shows again if the folder is used
            return True

    @property
    def has_own_images(self) -> bool:
        return os.access(self.path, os.R_OK) and any(map(is_image, self.files))

    @cached_property
    def image_folders(self) -> list["Directory"]:
        """The subfolders with an image at any depth."""
        return [f for f in self.folders if f.has_images] if os.access(self.path, os.R_OK) else []

    @property
    def wrapped(self) -> "Directory | None":
        """The subfolder that holds every image, if one does."""
        is_wrapper = len(self.image_folders) == 1 and not self.has_own_images
        return self.image_folders[0] if is_wrapper else None


@dataclass(frozen=True)
class LayoutChoices:
    """What the user has said about a folder's layout. Each field is the flag of the same name,
    and what is left unset is worked out from the folder.
    """

    class_folders: bool = False
    split_folders: Pairs | None = None
    label_table: str | None = None
    file_column: str | None = None
    label_column: str | None = None
    class_map: Pairs | None = None

    def chosen_splits(self, root: Directory) -> dict[str, Directory]:
        """Return the folder of each split that `--split_folders` names."""
        by_name, places = {folder.name: folder for folder in root.image_folders}, {}
        for split, name in self.split_folders or ():
            if name.rstrip("/") not in by_name:
                raise InputError(
                    f"--split_folders: {root.path} has no folder {name} with images in it. It has "
                    f"{listing(list(by_name)) or 'none'}."
                )
            places[split] = by_name[name.rstrip("/")]
        return places


@dataclass
class Folder:
    """The images of each split with their classes, and what to tell the user about them."""

    directory: Path
    has_splits: bool = False  # the folders or tables give splits of their own
    has_table: bool = False  # the classes come from a table
    splits: dict[str, Files] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)  # where each given split comes from
    made: list[str] = field(default_factory=list)  # the splits that were drawn from `pool`
    pool: Files = field(default_factory=list)  # the training images as they were given
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def files(self) -> Files:
        return [file for files in self.splits.values() for file in files]

    @property
    def class_names(self) -> tuple[str, ...]:
        names = in_label_order({name for _, name in self.files})
        # A table's labels keep their order in whatever letter case a spreadsheet saved them.
        is_textual = self.has_table and not all(map(str.isdecimal, names))
        return tuple(sorted(names, key=str.casefold) if is_textual else names)

    def classes_in(self, split: str) -> list[str]:
        return list(dict.fromkeys(name for _, name in self.splits.get(split, ())))

    def rename(self, split: str, names: dict[str, str]) -> None:
        self.splits[split] = [(path, names.get(name, name)) for path, name in self.splits[split]]

    def copy(self) -> "Folder":
        """Return a copy whose splits, notes and warnings can be changed without changing these."""
        splits = {name: list(files) for name, files in self.splits.items()}
        return replace(self, splits=splits, notes=list(self.notes), warnings=list(self.warnings))

    def summary(self) -> list[str]:
        """Return the notes, and lines that say where each split comes from."""
        lines = list(self.notes)
        given = [f"{name} is {self.places[name]}" for name in SPLIT_FOLDERS if name in self.places]
        if given and self.has_splits and not self.has_table:
            lines.append(f"Splits: {', '.join(given)}.")
        return lines + [
            f"{self.directory} has no {name}/, so a fixed, stratified {MADE_SHARES[name]:.0%} of "
            f"the training images is the {name} split: {counted(len(self.splits[name]), 'image')}."
            for name in self.made
        ]

    def common_size(self) -> int | None:
        """Return the side of the images, if a sample of them are all the same square."""
        files, sizes = self.files, set[int]()
        for path, _ in files[:: max(1, len(files) // N_SIZES_SAMPLED)]:
            with suppress(Exception), opened(path) as image:  # reading the data names a bad file
                sizes.update(image.size)
        return sizes.pop() if len(sizes) == 1 else None

    def draw_splits(self, files: Files) -> dict[str, Files]:
        """Divide `files` into the `made` splits and "train". Every class gives its share, to within
        one image, and gives its last image last.
        """
        splits = {}
        for name in self.made:
            if len(files) < 3:
                raise InputError(
                    f"{self.directory} has too few images to make a {name} split from."
                )
            rng = np.random.default_rng(SPLIT_SEED)
            by_class: dict[str, list[int]] = {}
            for position, (_, class_name) in enumerate(files):
                by_class.setdefault(class_name, []).append(position)
            turns = np.empty(len(files))
            for positions in by_class.values():
                turns[positions] = (rng.permutation(len(positions)) + 0.5) / len(positions)
            count = max(1, round(MADE_SHARES[name] * len(files)))
            taken = set(np.lexsort((rng.random(len(files)), turns))[:count].tolist())
            splits[name] = [file for position, file in enumerate(files) if position in taken]
            files = [file for position, file in enumerate(files) if position not in taken]
        return {"train": files} | splits
