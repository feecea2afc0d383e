"""The layouts in which a folder's name is its images' class."""

import os
import re
from itertools import combinations, product
from pathlib import Path

from utilities.data.folder.layout import Directory, Files, Folder, LayoutChoices
from utilities.data.folder.names import (
    SPLIT_FOLDERS,
    are_containers,
    class_key,
    is_image,
    is_split_like,
    may_be_container,
    says_images,
    says_masks,
    spellings_by_key,
    split_named,
)
from utilities.errors import InputError
from utilities.names import listing

DATE = re.compile(r"(19|20)\d\d([-_.]?\d\d){0,2}")
MASK_SUFFIX = re.compile(r"(?i)[-_.](mask|label|gt|seg|segmentation)$")

Places = dict[str, Directory]  # the folder of each split


class AmbiguousFoldersError(InputError):
    """The folders can be read in two ways. A table of labels may still settle it."""


def read_class_folders(root: Directory, choices: LayoutChoices) -> Folder:
    """Read `CLASS/`, `SPLIT/CLASS/` or `CLASS/SPLIT/` under `root`. No split is made here."""
    places = {} if choices.class_folders else choices.chosen_splits(root) or _find_splits(root)
    folder = Folder(root.path, has_splits=bool(places))
    if places:
        folder.warnings += _about_splits(root, places, choices)
    elif not choices.class_folders:
        if _has_splits_in_classes(root):
            return _read_splits_in_classes(root)
        _refuse_unnamed_splits(root)
        folder.warnings += _about_nested_classes(root)
    skipped, empty = _beside_classes(root) if places else [], []
    for split, place in ({s: _unwrapped(p) for s, p in places.items()} or {"train": root}).items():
        folder.splits[split], folder.places[split] = [], str(place.path)
        spellings: dict[str, str] = {}
        for inner in place.folders:
            name = spellings.setdefault(inner.name.strip(), inner.name)
            folder.splits[split] += [(path, name) for path in inner.images()]
        skipped += _other_files(place) + _beside_classes(place)
        empty += [inner for inner in place.folders if not inner.has_images]
    if empty:
        folder.warnings.append(f"Left out, as class folders without an image: {_listed(empty)}.")
    folder.warnings += _about_skipped(skipped)
    for key, group in spellings_by_key(folder.classes_in("train")).items():
        if len(group) > 1 and len(key) > 1:  # a letter's two cases are two classes
            folder.warnings.append(
                f"{' and '.join(group)} are separate classes. If they are one, pass --class_map "
                f'"{group[1]}={group[0]}".'
            )
    return folder


def _has_splits_in_classes(root: Directory) -> bool:
    """Tell whether the folders are like `cat/train/` and `cat/test/`."""
    plain = {name for spellings in SPLIT_FOLDERS.values() for name in spellings}
    names = {inner.name.lower() for outer in root.image_folders for inner in outer.image_folders}
    return (
        names <= plain
        and {"train"} < set(map(split_named, names))
        and not any(outer.has_own_images for outer in root.image_folders)
    )


def _read_splits_in_classes(root: Directory) -> Folder:
    folder = Folder(root.path, has_splits=True)
    for outer in root.image_folders:
        for inner in outer.image_folders:
            split = str(split_named(inner.name))
            folder.splits.setdefault(split, []).extend((p, outer.name) for p in inner.images())
            folder.places[split] = str(root.path / "CLASS" / inner.name)
    empty = [str(outer.path) for outer in root.folders if not outer.has_images]
    folder.warnings += _about_skipped(_other_files(root) + empty + _beside_classes(root))
    return folder


def wrapped_classes(root: Directory) -> Directory | None:
    """Return the folder that holds the classes, if all above it only wraps it, as in
    `PetImages/{cat,dog}`. In `cat/{2023,2024}`, the single folder is a class.
    """
    place = root
    while place.wrapped:
        place = place.wrapped
        if split_named(place.name):
            return None
    names = [inner.name.strip() for inner in place.image_folders]
    are_classes = not (are_containers(names) or all(map(DATE.fullmatch, names)))
    return place if place is not root and are_classes and not place.has_own_images else None


def _unwrapped(split: Directory) -> Directory:
    """Go down to the classes. Unpacking an archive often gives `train/train/CLASS`."""
    inner = split.wrapped
    if inner and (may_be_container(inner.name) or inner.name == split.name) and inner.image_folders:
        return _unwrapped(inner)
    return split


def _find_splits(root: Directory) -> Places:
    """Return the folders of folders whose names tell which split they are, if there are any."""
    # With only images right inside, `train` is a class, as among vehicles.
    nested = [outer for outer in root.image_folders if outer.image_folders]
    by_name = {outer.name.lower(): outer for outer in nested}
    places = {
        split: by_name[name]
        for split, spellings in SPLIT_FOLDERS.items()
        for name in reversed(spellings)
        if name in by_name
    }
    named = {split: [f for f in nested if split_named(f.name) == split] for split in SPLIT_FOLDERS}
    firsts = [found[0] for found in named.values() if found]
    are_splits = (
        places
        or any(_shared_names(one, other) for one, other in combinations(firsts, 2))
        or (firsts and are_containers([outer.name for outer in root.image_folders]))
    )
    # Plain `train/` and `test/` are a whole data set. A `dev/` beside them may be anything.
    if not are_splits or {"train", "test"} <= places.keys():
        return places
    has_plain_train = "train" in places
    for split, found in named.items():
        if split not in places and len(found) == 1:
            places[split] = found[0]
        elif split not in places and found and not has_plain_train:
            raise AmbiguousFoldersError(
                f"Each of {_listed(found)} could be the {split} split. Name the splits, as in "
                f"{_split_flag({split: found[0]})}."
            )
    peers = [
        outer
        for outer in nested
        if not split_named(outer.name) and any(_shared_names(outer, p) for p in places.values())
    ]
    return {"train": peers[0]} | places if "train" not in places and len(peers) == 1 else places


def _shared_names(one: Directory, other: Directory) -> list[str]:
    keys = {class_key(inner.name) for inner in _unwrapped(other).image_folders}
    return [inner.name for inner in _unwrapped(one).image_folders if class_key(inner.name) in keys]


def _refuse_unnamed_splits(root: Directory) -> None:
    """Refuse two folders with the same subfolders, which could be splits or classes. Three or more
    are classes, unless a name suggests a split or a part. Subfolders that are dates do not count.
    """
    nested = [outer for outer in root.image_folders if outer.image_folders]
    names = [outer.name for outer in nested]
    is_suggested = any(map(is_split_like, names)) or are_containers(names)
    # Splits are few, and most of what they hold is alike; classes may share a name by chance.
    if len(nested) > (10 if is_suggested else 2):
        return
    for one, other in combinations(nested, 2):
        shared = [name for name in _shared_names(one, other) if not DATE.fullmatch(name.strip())]
        fewest = min(len(_unwrapped(outer).image_folders) for outer in (one, other))
        if len(shared) >= max(2, fewest / 2) and not (one.has_own_images or other.has_own_images):
            raise AmbiguousFoldersError(
                f"{one.name} and {other.name} in {root.path} both hold {listing(shared)}, so they "
                "could be splits or classes. For splits, pass "
                f"{_split_flag({'train': one, 'test': other})}, or the other way round. For "
                "classes, pass --class_folders."
            )


def refuse_segmentation(folder: Folder, choices: LayoutChoices) -> None:
    """Refuse a folder in which one class holds the masks of another, unless `choices` insist."""
    if choices.class_folders or not (pair := _images_and_masks(folder)):
        return
    finding = (
        f"{pair[0]} and {pair[1]} in {folder.directory} hold files of the same names, so they look "
        "like a segmentation data set, not like classes. For segmentation, pass --dataset "
        "FILE.py:FACTORY with code that loads the pairs."
    )
    if choices.split_folders:
        folder.warnings.append(finding)
        return
    places = {s: Path(p).relative_to(folder.directory).parts for s, p in folder.places.items()}
    flag = "--class_folders"
    if folder.has_splits and not any(parts[0] == "CLASS" for parts in places.values()):
        flag = _split_flag({split: Directory(Path(parts[0])) for split, parts in places.items()})
    raise InputError(f"{finding} If they are classes, pass {flag}.")


def _images_and_masks(folder: Folder) -> tuple[str, str] | None:
    def stems(files: Files, wanted: str) -> list[str]:
        return sorted(MASK_SUFFIX.sub("", Path(p).stem) for p, name in files if name == wanted)

    names = folder.class_names
    for images, masks in product(filter(says_images, names), filter(says_masks, names)):
        # One split is enough, since a test split often comes without masks.
        for files in folder.splits.values():
            if (found := stems(files, images)) and found == stems(files, masks):
                return images, masks
    return None


def _about_splits(root: Directory, places: Places, choices: LayoutChoices) -> list[str]:
    """Warn of the folders that were left out, and of those that their name alone let in."""
    warnings = []
    others = [outer for outer in root.folders if outer not in places.values()]
    if "val" not in places and not choices.split_folders:
        for outer in [f for f in others if split_named(f.name) == "val" and f.image_folders]:
            others.remove(outer)
            flag = _split_flag(places | {"val": outer})
            warnings.append(f"Left out: {outer.path}. To make it the val split, pass {flag}.")
    if others:
        warnings.append(
            f"Left out, as no split with class folders: {_listed(others)}. --split_folders "
            "names the splits, and --class_folders takes every folder for a class."
        )
    plain = {s: place for s, place in places.items() if place.name.lower() in SPLIT_FOLDERS[s]}
    if "train" in plain and not choices.split_folders:
        warnings += [
            f"{place.path} is taken for the {split} split. {_split_flag(plain)} leaves it out, and "
            "finds the runs whose split was made from the training images."
            for split, place in places.items()
            if split not in plain
        ]
    return warnings


def _about_nested_classes(root: Directory) -> list[str]:
    """Warn of classes with subfolders, since splits in another language look just like them."""
    nested = [
        outer
        for outer in root.image_folders
        if any(
            not (DATE.fullmatch(inner.name.strip()) or may_be_container(inner.name))
            for inner in _unwrapped(outer).image_folders
        )
    ]
    if len(nested) < max(2, len(root.image_folders) / 2):
        return []
    names = list(dict.fromkeys(inner.name for outer in nested for inner in outer.image_folders))
    return [
        f"{listing([outer.name for outer in nested])} in {root.path} are taken for classes, though "
        f"they hold the folders {listing(names)}. If they are splits, name them, as in "
        f"{_split_flag({'train': nested[0], 'test': nested[1]})}. --class_folders confirms that "
        "they are classes."
    ]


def _about_skipped(paths: list[str]) -> list[str]:
    return [f"Left out, as no image in a class folder: {listing(paths)}."] if paths else []


def _other_files(place: Directory) -> list[str]:
    return [path for inner in place.folders for path in inner.walk() if not is_image(path)]


def _beside_classes(place: Directory) -> list[str]:
    links = [f"{link} (a link to the missing {os.readlink(link)})" for link in place.dangling_links]
    return [*links, *place.system_folders, *filter(is_image, place.files)]


def _split_flag(places: Places) -> str:
    pairs = ",".join(f"{split}={place.name}" for split, place in places.items())
    return f'--split_folders "{pairs}"'


def _listed(folders: list[Directory]) -> str:
    return listing([str(folder.path) for folder in folders])
