"""The file formats of the public data sets. Each has a finder, and `FINDERS` lists them.

No archive is extracted, so no member can land outside a folder.
"""

import gzip
import io
import json
import logging
import math
import pickle
import re
import struct
import tarfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from utilities.data import cache
from utilities.data.catalog import DatasetInfo
from utilities.data.folder.layout import Directory
from utilities.data.folder.names import SPLIT_FOLDERS, in_label_order, plain_name
from utilities.data.image_files import EncodedImages, Pixels, Place, RawData, RawSplit, to_pixels
from utilities.errors import InputError
from utilities.files import atomic_file
from utilities.names import listing

logger = logging.getLogger("prunelab")

MOST_BYTES = 2**30  # CIFAR, the largest that is unpacked, has 0.2 GB
DAMAGE = (OSError, EOFError, KeyError, ValueError, struct.error, tarfile.TarError, zlib.error)


class Found(NamedTuple):
    """A finder's answer: the files that make up the data set, and how to read them."""

    directory: Path
    files: Sequence[str | Path]
    read: Callable[[], RawData]
    is_slow: bool = False  # so the decoded images are worth keeping in the cache


def find(info: DatasetInfo, data_dir: Path) -> Found | None:
    """Look for the data set, in any format, in its own folder and then in `data_dir` itself."""
    if data_dir.is_file():
        raise InputError(f"--data_dir {data_dir} is a file. Pass its directory, {data_dir.parent}.")
    if not data_dir.is_dir():
        return None
    names = [plain_name(name) for name in (info.name, *info.folder_names)]
    visible = sorted(path for path in data_dir.iterdir() if not path.name.startswith("."))
    own = [path for path in visible if plain_name(path.name) in names and path.is_dir()]
    answers = (finder(directory, info) for directory in (*own, data_dir) for finder in FINDERS)
    return next(filter(None, answers), None)


@contextmanager
def _naming_damage(path: Path, verdict: str = "damaged", errors: Any = DAMAGE) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except errors as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{path} is {verdict} ({reason}). Download it again.") from None


def _check_unpacked_size(path: Path, n_bytes: int) -> None:
    if n_bytes > MOST_BYTES:
        raise InputError(
            f"{path} unpacks to over {MOST_BYTES / 2**30:g} GiB, the limit. Check --data_dir."
        )


def _read_members(path: Path, names: Collection[str]) -> dict[str, bytes]:
    """Read a small archive's regular files of these names, in whatever folder they are."""
    contents, n_bytes = {}, 0
    with _naming_damage(path), tarfile.open(path) as archive:
        for member in archive:
            n_bytes += member.size
            _check_unpacked_size(path, n_bytes)
            name = PurePosixPath(member.name).name
            if name in names and member.isfile() and (file := archive.extractfile(member)):
                contents[name] = file.read()
    return contents


def _decoded(rows: Iterable[tuple[bytes, str, int]], info: DatasetInfo) -> RawSplit:
    """Decode the images of a small data set, each given with its name and its label."""
    pairs = [(to_pixels(content, name, info.input_shape), label) for content, name, label in rows]
    pixels = np.array([image for image, _ in pairs], dtype=np.uint8)
    return RawSplit(pixels, np.array([label for _, label in pairs], dtype=np.int64))


# MNIST's idx files, gzipped or not.

IDX_NAMES = (
    *("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    *("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
)
# The two data sets use the same file names; their first training labels tell them apart.
FIRST_LABELS = {
    "mnist": [5, 0, 4, 1, 9, 2, 1, 3, 1, 4],
    "fashion_mnist": [9, 0, 0, 3, 0, 2, 7, 2, 5, 5],
}


def _find_idx(directory: Path, info: DatasetInfo) -> Found | None:
    for folder in (directory, directory / "raw") if info.name in FIRST_LABELS else ():
        # Some unpackers write `train-images.idx3-ubyte`.
        spellings = {name: (name, f"{name}.gz", name.replace("-idx", ".idx")) for name in IDX_NAMES}
        present = {n: [s for s in spellings[n] if (folder / s).is_file()] for n in IDX_NAMES}
        files = [folder / names[0] for names in present.values() if names]
        if not (missing := ", ".join(name for name in IDX_NAMES if not present[name])):
            return Found(folder, files, partial(_read_idx, files, info))
        if files:
            raise InputError(f"{folder} holds only a part of {info.name}. Add {missing}.")
    return None


def _read_idx(files: list[Path], info: DatasetInfo) -> RawData:
    splits = {}
    for split, (images_path, labels_path) in {"train": files[:2], "test": files[2:]}.items():
        images, labels = _idx_array(images_path, 3), _idx_array(labels_path, 1)
        if len(images) != len(labels):
            raise InputError(
                f"{images_path} has {len(images):,} images, but {labels_path} has "
                f"{len(labels):,} labels. Download both again."
            )
        splits[split] = RawSplit(images[..., None], labels.astype(np.int64))
    for name, first_labels in FIRST_LABELS.items():
        if name != info.name and splits["train"].labels[:10].tolist() == first_labels:
            raise InputError(
                f"{files[0].parent} holds {name}, not {info.name}. "
                f"Pass --dataset {name} or another --data_dir."
            )
    return RawData(splits)


def _idx_array(path: Path, n_dimensions: int) -> Pixels:
    header = struct.Struct(f">{1 + n_dimensions}I")
    with _naming_damage(path, "damaged or not an idx file"), path.open("rb") as stored:
        # The content decides, not the name: browsers unpack a download and keep its `.gz`.
        file = gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(b"\x1f\x8b") else stored
        magic, *shape = header.unpack(file.read(header.size))
        if magic != 0x800 + n_dimensions:
            raise ValueError("wrong header")
        _check_unpacked_size(path, n_bytes := math.prod(shape))
        if len(content := file.read(n_bytes + 1)) != n_bytes:
            raise ValueError(f"it does not have the {n_bytes:,} bytes that its header states")
    return np.frombuffer(content, np.uint8).reshape(shape).copy()


# CIFAR's python and binary versions, unpacked or as the archive that was downloaded.

CIFAR_IMAGE_BYTES = 3 * 32 * 32
_BATCHES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
# Each archive's name, its folder, its batches with the test set last, and its file of class names.
CIFAR_VERSIONS: dict[str, list[tuple[str, str, list[str], str]]] = {
    "cifar10": [
        ("cifar-10-python", "cifar-10-batches-py", _BATCHES, ""),
        ("cifar-10-binary", "cifar-10-batches-bin", [f"{name}.bin" for name in _BATCHES], ""),
    ],
    "cifar100": [
        ("cifar-100-python", "cifar-100-python", ["train", "test"], "meta"),
        ("cifar-100-binary", "cifar-100-binary", ["train.bin", "test.bin"], "fine_label_names.txt"),
    ],
}


def _find_cifar(directory: Path, info: DatasetInfo) -> Found | None:
    for archive, unpacked, batches, names_file in CIFAR_VERSIONS.get(info.name, ()):
        for folder in (directory / unpacked, directory):
            files = [folder / name for name in (*batches, names_file) if name]
            if any(path.is_file() for path in files):
                return Found(folder, files, partial(_read_cifar, folder, batches, names_file))
        for suffix in (".tar.gz", ".tgz", ".tar"):
            if (path := directory / f"{archive}{suffix}").is_file():
                read = partial(_read_cifar, path, batches, names_file)
                return Found(directory, [path], read, is_slow=True)
    return None


def _read_cifar(origin: Path, batches: list[str], names_file: str) -> RawData:
    files = [name for name in (*batches, names_file) if name]
    if origin.is_dir():
        contents = {n: (origin / n).read_bytes() for n in files if (origin / n).is_file()}
    else:
        contents = _read_members(origin, files)
    if missing := [name for name in files if name not in contents]:
        raise InputError(f"{origin} lacks {', '.join(missing)}. Download the data set again.")
    parsed = {}
    for name in files:
        # Unpickling damaged bytes can raise nearly anything.
        with _naming_damage(origin / name, "damaged or not a CIFAR file", Exception):
            parsed[name] = _parse_cifar(name, contents.pop(name), is_fine=bool(names_file))
    splits = {}
    for split, names in {"train": batches[:-1], "test": batches[-1:]}.items():
        splits[split] = RawSplit(*map(np.concatenate, zip(*map(parsed.pop, names), strict=True)))
    return RawData(splits, parsed.get(names_file, ()))


def _parse_cifar(name: str, content: bytes, is_fine: bool) -> tuple[Any, ...]:
    """Return a batch's pixels and labels, or else the names of the classes."""
    if name.endswith(".txt"):
        return tuple(content.decode().split())
    if name.endswith(".bin"):
        start = 1 + is_fine  # CIFAR-100's records begin with the coarse label, then the fine one
        record_bytes = start + CIFAR_IMAGE_BYTES
        if not content or len(content) % record_bytes:
            raise ValueError(f"its size is no multiple of {record_bytes:,} bytes")
        records = np.frombuffer(content, np.uint8).reshape(-1, record_bytes)
        rows, labels = records[:, start:], records[:, start - 1]
    else:
        entries = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
        if name == "meta":
            return tuple(map(str, entries["fine_label_names"]))
        rows, labels = entries["data"], entries["fine_labels" if is_fine else "labels"]
    # Stacking the planes is faster than copying a transposed view.
    planes = np.asarray(rows, np.uint8).reshape(len(labels), 3, 32, 32).swapaxes(0, 1)
    return np.stack(list(planes), axis=-1), np.array(labels, dtype=np.int64)


class _ArrayUnpickler(pickle.Unpickler):
    """Builds plain containers and NumPy arrays, and refuses everything that could run code."""

    ALLOWED = (
        ("numpy", "dtype"),
        ("numpy", "ndarray"),
        ("numpy._core.multiarray", "_reconstruct"),
        ("numpy._core.numeric", "_frombuffer"),
        ("_codecs", "encode"),
    )

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")
        if (module, name) not in self.ALLOWED:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(module, name)


# Parquet files, as the Hugging Face hub stores image data sets.

IMAGE_COLUMNS = ("img", "image")
LABEL_COLUMNS = ("fine_label", "label")


def _find_parquet(directory: Path, info: DatasetInfo) -> Found | None:
    for folder in (directory / name for name in (".", "plain_text", info.name, "data")):
        train = _shards(folder, "train")
        if test := _shards(folder, "validation" if info.streamed else "test"):
            read = partial(_read_parquet, {"train": train, "test": test}, info)
            return Found(folder, train + test, read, is_slow=not info.streamed)
        if train:
            raise InputError(f"{folder} has training files, but none to test on. Add them.")
    return None


def _shards(folder: Path, split: str) -> list[Path]:
    paths = sorted([*folder.glob(f"{split}.parquet"), *folder.glob(f"{split}-*.parquet")])
    total = re.search(r"-of-(\d+)", paths[0].name) if paths else None
    if total and len(paths) != int(total[1]):
        raise InputError(
            f"{folder} has {len(paths)} of the {int(total[1])} {split} files. Download the rest."
        )
    return paths


def _read_parquet(shards: dict[str, list[Path]], info: DatasetInfo) -> RawData:
    splits = {
        split: _unpacked(paths) if info.streamed else _decoded(_rows(paths), info)
        for split, paths in shards.items()
        if paths
    }
    return RawData(splits, () if info.class_names else _parquet_names(shards["test"][0]))


def _unpacked(paths: list[Path]) -> RawSplit:
    """Copy the encoded images end to end into a file of the cache. Parquet decodes a whole row
    group to reach one row, which is too slow for shuffling.
    """
    key = cache.key_for("unpacked", paths)
    path, entry = cache.directory() / f"{key}.bin", cache.load(key)
    if entry and path.exists() and entry[1] == cache.key_for("copy", [path]):
        index = entry[0]["index"]
    else:
        logger.info("Unpacking the images into %s, once. PRUNELAB_CACHE moves it.", path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as file:
            places = [(file.tell(), file.write(data), label) for data, _, label in _rows(paths)]
        index = np.array(places, dtype=np.int64).reshape(-1, 3)
        cache.store(key, {"index": index}, cache.key_for("copy", [path]))
    images = EncodedImages.of([(path, offset, length) for offset, length, _ in index.tolist()])
    return RawSplit(images, index[:, 2].copy())


def _rows(paths: list[Path]) -> Iterator[tuple[bytes, str, int]]:
    """Yield each image's bytes, a name for messages, and its label."""
    from pyarrow import ArrowException, parquet

    for path in paths:
        errors = (ArrowException, OSError)
        with _naming_damage(path, errors=errors), parquet.ParquetFile(path) as file:
            present = file.schema_arrow.names
            images, labels = (_column(path, present, c) for c in (IMAGE_COLUMNS, LABEL_COLUMNS))
            batches = file.iter_batches(256, columns=[images, labels])
            for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                content = row[images].get("bytes") if isinstance(row[images], dict) else row[images]
                name = f"row {number} of {path}"
                if not isinstance(content, bytes) or not isinstance(row[labels], int):
                    raise InputError(f"Expected an encoded image and an integer label in {name}.")
                yield content, name, row[labels]


def _column(path: Path, present: list[str], choices: tuple[str, ...]) -> str:
    for name in choices:
        if name in present:
            return name
    raise InputError(f"{path} has no column {' or '.join(choices)}, only {', '.join(present)}.")


def _parquet_names(path: Path) -> tuple[str, ...]:
    from pyarrow import parquet

    schema = parquet.read_schema(path)
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return tuple(features[_column(path, schema.names, LABEL_COLUMNS)]["names"])
    except (KeyError, TypeError, ValueError):
        return ()


# A folder for each class, under `train/` and `test/` (or `val/`).


def _find_folders(directory: Path, info: DatasetInfo) -> Found | None:
    # ImageNet's test images have no public labels, so its `val` is the test set.
    test_names = (() if info.streamed else SPLIT_FOLDERS["test"]) + SPLIT_FOLDERS["val"]
    train, test = _classes(directory, SPLIT_FOLDERS["train"]), _classes(directory, test_names)
    if train and not test:
        raise InputError(
            f"{directory} has training images, but no {test_names[0]}/ with a folder per class."
        )
    if not test:
        return None
    names = in_label_order(train or test)
    if len(names) != info.n_classes:
        raise InputError(
            f"{directory} has {len(names)} class folders, but {info.name} has {info.n_classes} "
            "classes. Check --dataset and --data_dir."
        )
    if strangers := [name for name in test if name not in names]:
        raise InputError(f"{directory} has test classes that training lacks: {listing(strangers)}.")
    official = [plain_name(name) for name in info.class_names]
    if are_official := sorted(map(plain_name, names)) == sorted(official):
        names.sort(key=lambda name: official.index(plain_name(name)))
    own_names = () if are_official or all(map(str.isdecimal, names)) else tuple(names)

    def split(classes: dict[str, list[str]]) -> RawSplit:
        rows = [(path, label) for label, name in enumerate(names) for path in classes.get(name, ())]
        if info.streamed:
            return RawSplit.of([((path, 0, -1), label) for path, label in rows])
        return _decoded(((Path(path).read_bytes(), path, label) for path, label in rows), info)

    def read() -> RawData:
        given = {"train": train, "test": test}
        return RawData({n: split(classes) for n, classes in given.items() if classes}, own_names)

    files = [path for classes in (train, test) for paths in classes.values() for path in paths]
    return Found(directory, files, read, is_slow=not info.streamed)


def _classes(directory: Path, spellings: tuple[str, ...]) -> dict[str, list[str]]:
    """Return the images by class of the first split folder, among these spellings, that has any."""
    by_name = {inner.path.name.lower(): inner for inner in Directory(directory).folders}
    for split in (by_name[spelling] for spelling in spellings if spelling in by_name):
        # A new Directory is freed at once, whereas `split` would keep all of ImageNet's listings.
        classes = {f.path.name: list(Directory(f.path).images()) for f in split.folders}
        if any(classes.values()):
            return classes
    return {}


# ImageNet's archives as downloaded. They are not compressed, so images are read in place.

TRAIN_ARCHIVE = "ILSVRC2012_img_train.tar"
VALIDATION_ARCHIVE = "ILSVRC2012_img_val.tar"
DEVKIT = "ILSVRC2012_devkit_t12.tar.gz"
SYNSETS, TRUTH = "meta.mat", "ILSVRC2012_validation_ground_truth.txt"  # in the devkit


def _find_imagenet(directory: Path, info: DatasetInfo) -> Found | None:
    paths = (directory / name for name in (TRAIN_ARCHIVE, VALIDATION_ARCHIVE, DEVKIT))
    if info.name != "imagenet" or not (files := list(filter(Path.is_file, paths))):
        return None
    if missing := [name for name in (VALIDATION_ARCHIVE, DEVKIT) if directory / name not in files]:
        raise InputError(f"{directory} lacks {' and '.join(missing)}, which testing needs.")
    return Found(directory, files, partial(_read_imagenet, directory))


def _read_imagenet(directory: Path) -> RawData:
    from scipy.io import loadmat

    checked = partial(_naming_damage, verdict="damaged or incomplete")
    devkit = _read_members(directory / DEVKIT, (SYNSETS, TRUTH))
    with checked(directory / DEVKIT):
        rows = loadmat(io.BytesIO(devkit[SYNSETS]), squeeze_me=True)["synsets"]
        synsets = {int(r["ILSVRC2012_ID"]): str(r["WNID"]) for r in rows if r["num_children"] == 0}
        labels = {synset: label for label, synset in enumerate(sorted(synsets.values()))}
        truth = [labels[synsets[int(number)]] for number in devkit[TRUTH].split()]
    with checked(path := directory / VALIDATION_ARCHIVE), tarfile.open(path, "r:") as archive:
        places = [(path, member.offset_data, member.size) for member in _members(archive)]
        test = RawSplit.of(sorted(zip(places, truth, strict=True), key=lambda pair: pair[1]))
    if not (path := directory / TRAIN_ARCHIVE).is_file():
        return RawData({"test": test}, tuple(labels))

    train: list[tuple[Place, int]] = []
    with checked(path), tarfile.open(path, "r:") as archive:
        for outer in _members(archive):  # one archive per class
            start, label = outer.offset_data, labels[Path(outer.name).stem]
            with tarfile.open(fileobj=archive.extractfile(outer), mode="r:") as inner:
                train += [((path, start + m.offset_data, m.size), label) for m in _members(inner)]
    return RawData({"train": RawSplit.of(train), "test": test}, tuple(labels))


def _members(archive: tarfile.TarFile) -> list[tarfile.TarInfo]:
    return sorted((member for member in archive if member.isfile()), key=lambda m: m.name)


FINDERS = (_find_idx, _find_cifar, _find_parquet, _find_folders, _find_imagenet)
