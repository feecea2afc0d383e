"""Parquet files as the Hugging Face hub stores image data sets."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from utilities.data import cache
from utilities.data.catalog import DatasetInfo
from utilities.data.raw import EncodedImages, Found, RawData, RawSplit, to_pixels
from utilities.errors import InputError

IMAGE_COLUMNS = ("img", "image")
LABEL_COLUMNS = ("fine_label", "label")


def find(directory: Path, info: DatasetInfo) -> Found | None:
    for folder in (directory / name for name in (".", "plain_text", info.name, "data")):
        train = _shards(folder, "train")
        test = _shards(folder, "validation" if info.streamed else "test")
        if test:
            return Found(folder, [*train, *test], partial(_read, train, test, info), slow=True)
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


def _read(train: list[Path], test: list[Path], info: DatasetInfo) -> RawData:
    import pyarrow

    def split(paths: list[Path]) -> RawSplit:
        if info.streamed:
            # Parquet decodes a whole row group to reach one row, which is no way to shuffle.
            places, labels = cache.unpacked(paths, partial(rows, paths))
            return RawSplit(EncodedImages.of(places), labels)
        shape = info.input_shape
        decoded = [(to_pixels(data, name, shape), label) for data, name, label in rows(paths)]
        pixels = np.array([image for image, _ in decoded], dtype=np.uint8)
        return RawSplit(pixels, np.array([label for _, label in decoded], dtype=np.int64))

    def rows(paths: list[Path]) -> Iterator[tuple[bytes, str, int]]:
        for path in paths:
            try:
                yield from _rows(path)
            except (pyarrow.ArrowException, OSError) as error:
                raise InputError(f"{path} is damaged ({error}). Download it again.") from None

    splits = split(train) if train else None, split(test)
    return RawData(*splits, () if info.class_names else _class_names(test[0]))


def _rows(path: Path) -> Iterator[tuple[bytes, str, int]]:
    """Each image's bytes, a name for messages, and its label."""
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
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


def _class_names(path: Path) -> tuple[str, ...]:
    from pyarrow import parquet

    schema = parquet.read_schema(path)
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return tuple(features[_column(path, schema.names, LABEL_COLUMNS)]["names"])
    except (KeyError, TypeError, ValueError):
        return ()
