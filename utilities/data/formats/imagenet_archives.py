"""ImageNet's archives as downloaded. They are not compressed, so images are read in place."""

import io
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from utilities.data.catalog import DatasetInfo
from utilities.data.formats.archives import read_members
from utilities.data.raw import EncodedImages, Found, RawData, RawSplit
from utilities.errors import InputError

TRAIN = "ILSVRC2012_img_train.tar"
VALIDATION = "ILSVRC2012_img_val.tar"
DEVKIT = "ILSVRC2012_devkit_t12.tar.gz"
SYNSETS, TRUTH = "meta.mat", "ILSVRC2012_validation_ground_truth.txt"  # in the devkit


def find(directory: Path, info: DatasetInfo) -> Found | None:
    files = [
        directory / name for name in (TRAIN, VALIDATION, DEVKIT) if (directory / name).is_file()
    ]
    if info.name != "imagenet" or not files:
        return None
    if missing := [name for name in (VALIDATION, DEVKIT) if directory / name not in files]:
        raise InputError(f"{directory} lacks {' and '.join(missing)}, which testing needs.")
    return Found(directory, files, partial(_read, directory))


def _read(directory: Path) -> RawData:
    synsets, validation_synsets = _read_devkit(directory / DEVKIT)
    labels = {synset: label for label, synset in enumerate(synsets)}
    with _opened(path := directory / VALIDATION) as archive:
        images = [(m.name, (path, m.offset_data, m.size)) for m in _files(archive)]
        test = _split(sorted(zip((labels[s] for s in validation_synsets), images, strict=True)))
    if not (path := directory / TRAIN).is_file():
        return RawData(None, test, synsets)

    entries = []
    with _opened(path) as archive:
        for outer in _files(archive):  # one archive per class
            label = labels[Path(outer.name).stem]
            with tarfile.open(fileobj=archive.extractfile(outer), mode="r:") as inner:
                for image in _files(inner):
                    place = (path, outer.offset_data + image.offset_data, image.size)
                    entries.append((label, (image.name, place)))
    return RawData(_split(entries), test, synsets)


def _read_devkit(path: Path) -> tuple[tuple[str, ...], list[str]]:
    """The synsets in label order, and the synset of each validation image."""
    from scipy.io import loadmat

    contents = read_members(path, (SYNSETS, TRUTH))
    with _naming_damage(path):
        rows = loadmat(io.BytesIO(contents[SYNSETS]), squeeze_me=True)["synsets"]
        leaves = {int(r["ILSVRC2012_ID"]): str(r["WNID"]) for r in rows if r["num_children"] == 0}
        truth = contents[TRUTH].split()
        return tuple(sorted(leaves.values())), [leaves[int(number)] for number in truth]


@contextmanager
def _opened(path: Path) -> Iterator[tarfile.TarFile]:
    with _naming_damage(path), tarfile.open(path, "r:") as archive:
        yield archive


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, EOFError, OSError, KeyError, ValueError) as error:
        raise InputError(f"{path} is damaged or incomplete ({error}). Download it again.") from None


def _files(archive: tarfile.TarFile) -> list[tarfile.TarInfo]:
    return sorted((member for member in archive if member.isfile()), key=lambda m: m.name)


def _split(entries: list[tuple[int, tuple[str, tuple[Path, int, int]]]]) -> RawSplit:
    images = EncodedImages.of([place for _, (_, place) in entries])
    return RawSplit(images, np.array([label for label, _ in entries], dtype=np.int64))
