"""Tiny data sets in every format, written from the formats' descriptions."""

import gzip
import io
import pickle
import struct
import tarfile

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet


def random_splits(shape, n_classes, sizes=None):
    """Sorted by label, as class folders are, so that all formats hold the same sequence."""
    rng = np.random.default_rng(0)
    return {
        name: (rng.integers(0, 256, (n, *shape), dtype=np.uint8), np.arange(n) * n_classes // n)
        for name, n in zip(("train", "test"), sizes or (2 * n_classes, n_classes), strict=True)
    }


def encode(image, kind="PNG"):
    content = io.BytesIO()
    Image.fromarray(image.squeeze()).save(content, kind)
    return content.getvalue()


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def tar(files, mode="w:gz"):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode=mode) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def idx_files(splits, zipped=False):
    files = {}
    for prefix, (images, labels) in zip(("train", "t10k"), splits.values(), strict=True):
        header = struct.pack(">4I", 2051, *images.shape[:3])
        files[f"{prefix}-images-idx3-ubyte"] = header + images.tobytes()
        header = struct.pack(">2I", 2049, len(labels))
        files[f"{prefix}-labels-idx1-ubyte"] = header + bytes(labels.tolist())
    return {f"{k}.gz": gzip.compress(v) for k, v in files.items()} if zipped else files


def cifar_files(splits, n_classes, binary):
    def batch(images, labels):
        rows = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
        if not binary:
            key = "labels" if n_classes == 10 else "fine_labels"
            return pickle.dumps({"data": rows, key: labels.tolist()}, protocol=2)
        columns = [labels] if n_classes == 10 else [labels // 5, labels]
        return np.column_stack([*columns, rows]).astype(np.uint8).tobytes()

    suffix = ".bin" if binary else ""
    if n_classes == 10:
        folder = "cifar-10-batches-bin" if binary else "cifar-10-batches-py"
        parts = zip(*(np.array_split(array, 5) for array in splits["train"]), strict=True)
        files = {f"data_batch_{i}{suffix}": batch(*part) for i, part in enumerate(parts, 1)}
        files[f"test_batch{suffix}"] = batch(*splits["test"])
    else:
        folder = "cifar-100-binary" if binary else "cifar-100-python"
        files = {f"{name}{suffix}": batch(*split) for name, split in splits.items()}
        names = [f"kind_{number:02}" for number in range(100)]
        if binary:
            files["fine_label_names.txt"] = "\n".join(names).encode()
        else:
            files["meta"] = pickle.dumps({"fine_label_names": names}, protocol=2)
    return {f"{folder}/{name}": content for name, content in files.items()}


def folder_files(splits, names, kind="PNG"):
    return {
        f"{split}/{names[label]}/{number:04}.{kind.lower()}": encode(image, kind)
        for split, (images, labels) in splits.items()
        for number, (image, label) in enumerate(zip(images, labels, strict=True))
    }


def parquet_files(splits, folder, image_column, label_column):
    files = {}
    for name, (images, labels) in splits.items():
        cells = [{"bytes": encode(image), "path": None} for image in images]
        content = io.BytesIO()
        parquet.write_table(pa.table({image_column: cells, label_column: labels}), content)
        files[f"{folder}/{name}-00000-of-00001.parquet"] = content.getvalue()
    return files
