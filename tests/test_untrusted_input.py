"""Files that are untidy, huge or hostile."""

import gzip
import io
import struct
import tarfile
import textwrap
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import EpsImagePlugin

from tests.support import datasets

CONFIG = """\
dataset: digits
strategy: IMP
weight_decay: 0.0001
n_epochs: 2
learning_rate: (Linear, 0.1)
keep_best: True
std: [0.5]
"""
GRID = f"settings:\n{textwrap.indent(CONFIG, '  ')}grid:\n  goal_sparsity: [0.5, 0.9]\n"
UNTIDY = {
    "exponent": lambda text: text.replace("0.0001", "1e-4").replace("0.1)", "1E-1)").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "quoted": lambda text: text.replace(": 2", ': "2"').replace("[0.5", "['0.5'").encode(),
    "upper case": lambda text: text.upper().encode(),
    "lower case": lambda text: text.lower().encode(),
    "hyphens": lambda text: text.replace("_", "-").encode(),
}


@pytest.mark.parametrize("form", UNTIDY)
@pytest.mark.parametrize(
    ("text", "command"),
    [(CONFIG, "--config {} --limit_train 32"), (GRID, "sweep {} --dry_run")],
    ids=["config", "grid"],
)
def test_an_untidy_file_gives_the_clean_ones_result(cli, text, command, form):
    Path("clean.yaml").write_text(text)
    Path("untidy.yaml").write_bytes(UNTIDY[form](text))
    clean, untidy = (cli.json(command.format(name)) for name in ("clean.yaml", "untidy.yaml"))
    if "runs" in clean:
        assert [run["config"] for run in untidy["runs"]] == [run["config"] for run in clean["runs"]]
    else:
        assert untidy == clean | {"reused": True}


def alias_bomb():
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    return "\n".join(["a0: &a0 [x]", *levels])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (alias_bomb(), "over 100,000 values"),
        ("#" * 1_000_001, "over 1,000,000 bytes"),
        ("grid: " + "[" * 50_000, "nested too deeply"),
        (f"grid: {{n_epochs: {[*range(1, 1000)]}, seed: {[*range(999)]}}}", "over 100,000 runs"),
        ("settings: {dataset: digits, strategy: LC, n_epochs: 1000000000}", "20,000,000 steps"),
        ("settings: {dataset: !!python/object/apply:os.mkdir [made]}", "Unknown data set"),
    ],
    ids=range(6),
)
def test_a_grid_past_a_limit_is_refused(cli, text, cause):
    Path("grid.yaml").write_text(text)
    assert cause in cli.refusal("sweep grid.yaml")
    assert not Path("made").exists()


def png_header(width, height):
    def chunk(kind, data):
        return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    size = chunk(b"IHDR", struct.pack(">2I5B", width, height, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + size + chunk(b"IDAT", b"")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (png_header(20_000, 12_501), "over 250,000,000 pixels"),
        (png_header(2, 2_001), "over 1,000 times the other"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n%%EndComments\n", "not an image"),
    ],
    ids=["huge", "thin", "PostScript"],
)
def test_an_image_is_refused_before_it_is_decoded(cli, monkeypatch, content, cause):
    monkeypatch.setattr(EpsImagePlugin, "Ghostscript", lambda *_: pytest.fail("it was run"))
    files = datasets.folder_files(datasets.random_splits((8, 8, 3), 4), "abcd")
    datasets.write_files(Path("data"), files | {"train/a/odd.png": content})
    message = cli.refusal("--dataset folder")
    assert "odd.png" in message and cause in message


def test_archives_that_unpack_past_the_limit_are_refused(cli):
    member = tarfile.TarInfo("data_batch_1")
    member.size = 2**30 + 1
    files = datasets.idx_files(datasets.random_splits((28, 28, 1), 10), zipped=True)
    files["train-images-idx3-ubyte.gz"] = gzip.compress(struct.pack(">4I", 2051, 2**21, 28, 28))
    files["cifar-10-python.tar.gz"] = gzip.compress(member.tobuf())
    datasets.write_files(Path("data"), files)
    for dataset in ("mnist", "cifar10"):
        assert "unpacks to over 1 GiB" in cli.refusal(f"--dataset {dataset}")


def test_an_archive_writes_nothing_and_follows_no_link(cli, tmp_path):
    files = datasets.cifar_files(datasets.random_splits((32, 32, 3), 10), 10, binary=True)
    files |= {"../escaped": b"x", str(tmp_path / "escaped"): b"x"}
    archive = Path("data/cifar-10-binary.tar")
    datasets.write_files(Path(), {archive: datasets.tar(files, "w")})
    assert cli.json("--dataset cifar10 --arch Simple --n_epochs 1")
    assert not list(tmp_path.rglob("escaped"))

    Path("outside").write_bytes(files.pop("cifar-10-batches-bin/test_batch.bin"))
    archive.write_bytes(datasets.tar(files, "w"))
    link = tarfile.TarInfo("test_batch.bin")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "outside")
    with tarfile.open(archive, "a") as appended:
        appended.addfile(link, io.BytesIO())
    assert "lacks test_batch.bin" in cli.refusal("--dataset cifar10")


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_weights_that_are_not_finite_are_named(cli, value):
    shapes = {"fc1.weight": (512, 64), "fc1.bias": (512,), "fc2.weight": (10, 512)}
    weights = {key: torch.zeros(shape) for key, shape in shapes.items()}
    torch.save(weights | {"fc2.bias": torch.full((10,), value)}, "odd.pt")
    assert "not finite, in fc2.bias" in cli.refusal("evaluate --dataset digits --checkpoint odd.pt")
