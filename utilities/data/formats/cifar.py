"""CIFAR's python and binary versions, unpacked or as the archive that was downloaded."""

import io
import pickle
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from utilities.data.catalog import DatasetInfo
from utilities.data.formats.archives import read_members
from utilities.data.raw import Found, Integers, Pixels, RawData, RawSplit
from utilities.errors import InputError

IMAGE_BYTES = 3 * 32 * 32


@dataclass(frozen=True)
class Layout:
    archive: str
    folder: str
    train: tuple[str, ...]
    test: str
    label_bytes: int = 0  # of a binary record; the last is the fine label. 0: pickled
    names: str | None = None

    @property
    def files(self) -> tuple[str, ...]:
        return (*self.train, self.test, *([self.names] if self.names else []))


_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))
_BINARY_BATCHES = tuple(f"{name}.bin" for name in _BATCHES)
LAYOUTS = {
    "cifar10": (
        Layout("cifar-10-python", "cifar-10-batches-py", _BATCHES, "test_batch"),
        Layout("cifar-10-binary", "cifar-10-batches-bin", _BINARY_BATCHES, "test_batch.bin", 1),
    ),
    "cifar100": (
        Layout("cifar-100-python", "cifar-100-python", ("train",), "test", names="meta"),
        Layout(
            "cifar-100-binary",
            "cifar-100-binary",
            ("train.bin",),
            "test.bin",
            2,
            "fine_label_names.txt",
        ),
    ),
}


def find(directory: Path, info: DatasetInfo) -> Found | None:
    for layout in LAYOUTS.get(info.name, ()):
        for folder in (directory / layout.folder, directory):
            files = [folder / name for name in layout.files]
            if any(path.is_file() for path in files):
                return Found(folder, files, partial(_read_folder, folder, layout))
        for suffix in (".tar.gz", ".tgz", ".tar"):
            if (archive := directory / f"{layout.archive}{suffix}").is_file():
                return Found(
                    directory, [archive], partial(_read_archive, archive, layout), slow=True
                )
    return None


def _read_folder(folder: Path, layout: Layout) -> RawData:
    present = [name for name in layout.files if (folder / name).is_file()]
    return _parse({name: (folder / name).read_bytes() for name in present}, layout, folder)


def _read_archive(archive: Path, layout: Layout) -> RawData:
    return _parse(read_members(archive, layout.files), layout, archive)


def _parse(contents: dict[str, bytes], layout: Layout, origin: Path) -> RawData:
    if missing := [name for name in layout.files if name not in contents]:
        raise InputError(f"{origin} lacks {', '.join(missing)}. Download the data set again.")

    def parsed(name: str, parse: Any) -> Any:
        try:
            return parse(contents[name], layout)
        except Exception as error:  # unpickling damaged bytes can raise nearly anything
            raise InputError(
                f"{origin / name} is damaged or not a CIFAR file ({error}). Download it again."
            ) from None

    def split(names: tuple[str, ...]) -> RawSplit:
        images, labels = zip(*(parsed(name, _parse_batch) for name in names), strict=True)
        planes = np.concatenate(images).reshape(-1, 3, 32, 32)
        return RawSplit(np.ascontiguousarray(planes.transpose(0, 2, 3, 1)), np.concatenate(labels))

    class_names = parsed(layout.names, _parse_names) if layout.names else ()
    return RawData(split(layout.train), split((layout.test,)), class_names)


def _parse_batch(content: bytes, layout: Layout) -> tuple[Pixels, Integers]:
    if layout.label_bytes:
        record_bytes = layout.label_bytes + IMAGE_BYTES
        if not content or len(content) % record_bytes:
            raise ValueError(f"its size is no multiple of {record_bytes:,} bytes")
        records = np.frombuffer(content, np.uint8).reshape(-1, record_bytes)
        return records[:, layout.label_bytes :], records[:, layout.label_bytes - 1].astype(np.int64)
    batch = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
    labels = np.array(batch["fine_labels" if layout.names else "labels"], dtype=np.int64)
    return np.asarray(batch["data"], np.uint8).reshape(len(labels), IMAGE_BYTES), labels


def _parse_names(content: bytes, layout: Layout) -> tuple[str, ...]:
    if layout.label_bytes:
        return tuple(content.decode().split())
    meta = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
    return tuple(map(str, meta["fine_label_names"]))


class _ArrayUnpickler(pickle.Unpickler):
    """Builds plain containers and NumPy arrays, and refuses everything that could run code."""

    ALLOWED = frozenset(
        {
            ("numpy", "dtype"),
            ("numpy", "ndarray"),
            ("numpy._core.multiarray", "_reconstruct"),
            ("numpy._core.numeric", "_frombuffer"),
            ("_codecs", "encode"),
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")
        if (module, name) not in self.ALLOWED:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(module, name)
