import io
import os
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from tests.support import datasets
from tests.support.datasets import random_splits, tar, write_files
from utilities.data import loading
from utilities.data.catalog import DATASETS
from utilities.errors import InputError

DATA = Path("data")
GREY, TEN, HUNDRED = (
    random_splits((28, 28, 1), 10),
    random_splits((32, 32, 3), 10),
    random_splits((32, 32, 3), 100),
)
SPLITS = {"mnist": GREY, "fashion_mnist": GREY, "cifar10": TEN, "cifar100": HUNDRED}
FASHION_FOLDERS = [name.replace("/", "_") for name in DATASETS["fashion_mnist"].class_names]


def read_dataset(info, directory):
    """As a new process would."""
    loading._last_read.clear()
    return loading.read_dataset(info, directory)


def cifar(n_classes, binary):
    return datasets.cifar_files(TEN if n_classes == 10 else HUNDRED, n_classes, binary)


LAYOUTS = {
    "torchvision idx": ("mnist", "MNIST/raw", datasets.idx_files(GREY)),
    "gzipped idx": ("fashion_mnist", "Fashion-MNIST", datasets.idx_files(GREY, zipped=True)),
    "idx in the directory itself": ("mnist", ".", datasets.idx_files(GREY)),
    "cifar10 python": ("cifar10", ".", cifar(10, False)),
    "cifar10 binary": ("cifar10", "cifar10", cifar(10, True)),
    "cifar100 python": ("cifar100", "CIFAR-100", cifar(100, False)),
    "cifar100 binary": ("cifar100", ".", cifar(100, True)),
    "python archive": ("cifar10", ".", {"cifar-10-python.tar.gz": tar(cifar(10, False))}),
    "unzipped archive": ("cifar100", ".", {"cifar-100-binary.tar": tar(cifar(100, True), "w")}),
    "named folders": ("fashion_mnist", ".", datasets.folder_files(GREY, FASHION_FOLDERS)),
    "numbered folders": ("cifar100", "cifar100", datasets.folder_files(HUNDRED, range(100))),
    "mnist parquet": ("mnist", "mnist", datasets.parquet_files(GREY, "mnist", "image", "label")),
    "cifar10 parquet": ("cifar10", ".", datasets.parquet_files(TEN, "plain_text", "img", "label")),
    "cifar100 parquet": (
        "cifar100",
        ".",
        datasets.parquet_files(HUNDRED, "cifar100", "img", "fine_label"),
    ),
}


def lay_out(layout, directory=DATA):
    dataset, folder, files = LAYOUTS[layout]
    write_files(directory / folder, files)
    return DATASETS[dataset], [directory / folder / name for name in files]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_images_that_were_written(layout):
    info, _ = lay_out(layout)
    for _ in ("from the files", "from the cache"):
        raw = read_dataset(info, DATA)
        for split, (images, labels) in zip(
            (raw.splits["train"], raw.splits["test"]), SPLITS[info.name].values(), strict=True
        ):
            np.testing.assert_array_equal(split.images, images)
            np.testing.assert_array_equal(split.labels, labels)
        assert len(raw.class_names) == info.n_classes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_truncated_file_is_named(layout):
    info, files = lay_out(layout)
    os.truncate(files[0], files[0].stat().st_size // 2 - 1)
    with pytest.raises(InputError, match=files[0].name):
        read_dataset(info, DATA)


@pytest.mark.parametrize("layout", ["gzipped idx", "cifar10 python", "cifar100 binary"])
def test_a_missing_file_is_named(layout):
    info, files = lay_out(layout)
    files[1].unlink()
    with pytest.raises(InputError, match=files[1].name.removesuffix(".gz")):
        read_dataset(info, DATA)


def test_the_fingerprint_follows_the_content_and_not_the_format():
    info, _ = lay_out("cifar10 binary", Path("one"))
    files = datasets.folder_files(TEN, info.class_names)
    write_files(
        DATA,
        files | {"train/cat/.DS_Store": b"", "train/cat/._1.png": b"", "train/cat/Thumbs.db": b""},
    )
    original = read_dataset(info, Path("one")).fingerprint
    assert read_dataset(info, DATA).fingerprint == original

    (DATA / next(iter(files))).write_bytes(datasets.encode(TEN["test"][0][0]))
    assert read_dataset(info, DATA).fingerprint != original


def test_the_data_sets_folder_may_be_a_link_to_a_directory_above():
    info, _ = lay_out("cifar10 binary", Path("above"))
    inner = Path("above/cifar10/project/data")
    inner.mkdir(parents=True)
    (inner / "cifar10").symlink_to("../..")
    assert read_dataset(info, inner).fingerprint == read_dataset(info, Path("above")).fingerprint


def test_a_damaged_cache_is_rebuilt():
    info, _ = lay_out("python archive")
    original = read_dataset(info, DATA).fingerprint
    (entry,) = Path("cache").iterdir()
    content = entry.read_bytes()
    entry.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert read_dataset(info, DATA).fingerprint == original
    assert entry.read_bytes()[-1] == content[-1]


@pytest.mark.parametrize(
    ("layout", "asked", "message"),
    [
        ("named folders", "cifar10", "28 x 28 pixels"),
        ("named folders", "cifar100", "10 class folders"),
        ("cifar10 parquet", "cifar100", "10 classes, not 100"),
    ],
)
def test_another_data_set_is_refused(layout, asked, message):
    lay_out(layout)
    with pytest.raises(InputError, match=message):
        read_dataset(DATASETS[asked], DATA)


def test_fashion_mnist_does_not_pass_for_mnist():
    images, labels = GREY["train"]
    labels = np.array([9, 0, 0, 3, 0, 2, 7, 2, 5, 5, *labels[10:]])
    write_files(DATA, datasets.idx_files({"train": (images, labels), "test": GREY["test"]}))
    with pytest.raises(InputError, match="holds fashion_mnist, not mnist"):
        read_dataset(DATASETS["mnist"], DATA)


def test_a_pickle_cannot_run_code():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    info, files = lay_out("cifar10 python")
    files[0].write_bytes(pickle.dumps(Payload()))
    with pytest.raises(InputError, match=r"asks to run \w+.mkdir"):
        read_dataset(info, DATA)
    assert not Path("ran").exists()


def imagenet_archives(splits, synsets):
    (images, labels), (test_images, test_labels) = splits.values()
    train = {
        f"{synset}.tar": tar(
            {f"{i}.JPEG": datasets.encode(images[i]) for i in np.flatnonzero(labels == label)}, "w"
        )
        for label, synset in enumerate(synsets)
    }
    # The devkit numbers the classes in an order of its own, and lists inner nodes too.
    rows = [(3 - label, synset, 0) for label, synset in enumerate(synsets)] + [(4, "n0", 3)]
    meta = io.BytesIO()
    types = [("ILSVRC2012_ID", "O"), ("WNID", "O"), ("num_children", "O")]
    savemat(meta, {"synsets": np.array(rows, dtype=types)})
    truth = "\n".join(str(3 - label) for label in test_labels).encode()
    devkit = {
        "data/meta.mat": meta.getvalue(),
        "data/ILSVRC2012_validation_ground_truth.txt": truth,
    }
    return {
        "ILSVRC2012_img_train.tar": tar(train, "w"),
        "ILSVRC2012_img_val.tar": tar(
            {f"{i}.JPEG": datasets.encode(x) for i, x in enumerate(test_images)}, "w"
        ),
        "ILSVRC2012_devkit_t12.tar.gz": tar(devkit),
    }


def test_imagenet_is_the_same_from_folders_archives_and_parquet():
    info, synsets = replace(DATASETS["imagenet"], n_classes=3), ["n01", "n02", "n03"]
    splits = random_splits((12, 9, 3), 3)
    renamed = {"train": splits["train"], "validation": splits["test"]}
    write_files(Path("folders"), datasets.folder_files(renamed, synsets))
    write_files(Path("archives"), imagenet_archives(splits, synsets))
    write_files(
        Path("parquet/imagenet-1k"), datasets.parquet_files(renamed, "data", "image", "label")
    )

    contents = [
        read_dataset(info, Path(name)) for name in ("folders", "archives", "parquet", "parquet")
    ]
    assert len({content.fingerprint for content in contents}) == 1
    for content in contents:
        assert content.splits["train"].images.read(3) == datasets.encode(splits["train"][0][3])

    Path("folders/train/n02/0002.png").write_bytes(b"text")
    with pytest.raises(InputError, match=r"0002\.png: it is not an image"):
        read_dataset(info, Path("folders"))
