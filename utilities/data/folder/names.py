"""What the name of a file or folder says, and when two spellings name one class.

A container is a folder whose name says where files are (`train`, `images`), not what they show.
"""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".tif", ".tiff", ".webp", ".avif"),
)
SYSTEM_NAMES = (
    *("__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__", "lost+found"),
    *("$recycle.bin", "#recycle", "@recycle", "system volume information"),
)
# The plain names of the splits, which win over any other name.
SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
# The words that tell a split within a name, as in `TrainData`, `seg_train` or `devset`.
_ENDING = "(set|data|dataset|image|img|split)?s?"
_SPLIT_WORDS = {
    "train": re.compile(f"(train|training|trainval){_ENDING}"),
    "val": re.compile(f"(val|valid|validation|validate|dev){_ENDING}"),
    "test": re.compile(f"(test|testing|eval|evaluation|holdout){_ENDING}"),
}
_UNLABELLED_WORD = re.compile("pred(iction|set)?s?|unlabell?ed")
_PART_WORD = re.compile("(part|batch|chunk|shard|fold)s?")
_CONTAINER_WORD = re.compile(
    f"(image|img|jpe?g|png|photo|pic|picture|file|data|dataset|set|all|raw)s?|{_PART_WORD.pattern}"
)
_MASK_WORD = re.compile("(mask|label|annotation|ann|segmentation|gt|ground|truth|groundtruth)s?")


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def as_text(file_name: str) -> str:
    """Return one printable spelling of a name, whether a Mac or another system wrote it."""
    return unicodedata.normalize("NFC", os.fsencode(file_name).decode(errors="backslashreplace"))


def plain_name(name: str) -> str:
    """Return one spelling for `Fashion-MNIST`, `fashion_mnist` and `FashionMNIST`."""
    return re.sub(r"[\W_]", "", name.lower())


def split_named(name: str) -> str | None:
    """Return the one split that a name speaks of: "test" for `TestData`, None for `train_test`."""
    words = _words(name)
    found = [split for split, word in _SPLIT_WORDS.items() if any(map(word.fullmatch, words))]
    return "train" if found == ["train", "val"] else found[0] if len(found) == 1 else None


def is_split_like(name: str) -> bool:
    """Tell whether a name speaks of any split, or of unlabelled images as `seg_pred` does."""
    patterns = (*_SPLIT_WORDS.values(), _UNLABELLED_WORD)
    return any(pattern.fullmatch(word) for word in _words(name) for pattern in patterns)


def may_be_container(name: str) -> bool:
    """Tell whether any word of a name speaks of a split or of files, as in `pet_images`."""
    return is_split_like(name) or any(map(_CONTAINER_WORD.fullmatch, _words(name)))


def are_containers(names: Sequence[str]) -> bool:
    """Tell whether sibling folders are all containers.

    `train` with `test` are, and so are `skin_part_1` with `skin_part_2`. `real_images` with
    `fake_images` are not, and neither are `grade_1_images` with `grade_2_images`.
    """
    if not all(map(may_be_container, names)):
        return False
    others = [_words(name) for name in names if not is_split_like(name)]
    subjects = {tuple(w for w in words if not _CONTAINER_WORD.fullmatch(w)) for words in others}
    are_parts = all(any(map(_PART_WORD.fullmatch, words)) for words in others)
    return len(others) < 2 or subjects == {()} or (are_parts and len(subjects) == 1)


def says_images(name: str) -> bool:
    """Tell whether a name speaks of files and of nothing else, as `JPEGImages` does."""
    words = [word for word in _words(name) if not is_split_like(word)]
    return bool(words) and all(map(_CONTAINER_WORD.fullmatch, words))


def says_masks(name: str) -> bool:
    """Tell whether a name speaks of annotations, as `train_masks` does and `with_mask` does not."""
    words = [word for word in _words(name) if not may_be_container(word)]
    return bool(words) and all(map(_MASK_WORD.fullmatch, words))


def _words(name: str) -> list[str]:
    name = unicodedata.normalize("NFKC", name)  # for full-width letters
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def in_label_order(names: Iterable[str]) -> list[str]:
    """Sort class names: as numbers if they all are, and otherwise as text."""
    names = sorted(names)
    return sorted(names, key=int) if all(map(str.isdecimal, names)) else names


def class_key(name: str) -> str:
    """Return one key for `Sea lion`, `sea_lion ` and `SEA-LION`, and one for `7`, `07`, `7.0`."""
    name = unicodedata.normalize("NFC", name).strip()
    if number := re.fullmatch(r"0*(\d+)([.,]0)?", name):
        return number[1]
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", name.casefold())


def spellings_by_key(names: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        groups.setdefault(class_key(name), []).append(name)
    return groups


def paired(names: Sequence[str], known: Iterable[str]) -> dict[str, str]:
    """Map each of `names` that is a known class to its known spelling. A name is left out if it
    could mean two, as where `a` and `A` are both classes.
    """
    known_by_key, own_by_key, pairs = spellings_by_key(known), spellings_by_key(names), {}
    for name in names:
        key = class_key(name)
        candidates = known_by_key.get(key, [])
        if exact := [other for other in candidates if other.strip() == name.strip()]:
            pairs[name] = name if name in exact else exact[0]
        elif len(candidates) == 1 and (len(key) > 1 or len(own_by_key[key]) == 1):
            pairs[name] = candidates[0]
    return pairs
