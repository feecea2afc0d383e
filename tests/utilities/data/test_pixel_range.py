"""Images of more than 8 bits get one scale."""

import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from runners.resolve.jobs import resolve_job
from tests.support.image_folders import ROOT, read_with_notices
from utilities.data.loading import load_data

TRAIN = (
    "--dataset folder --data_dir mine --num_workers 0 --arch Simple --n_epochs 4 --batch_size 4 "
    "--learning_rate '(Linear, 0.002)'"
)


def deep_png(values, channels):
    """Pillow cannot write 16 bits of colour, and its bytes may change with its version."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    pixels = values if values.ndim == 3 else values.repeat(channels, axis=1)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = chunk(
        b"IHDR", struct.pack(">IIBBBBB", 8, 8, 16, {1: 0, 3: 2, 4: 6}[channels], 0, 0, 0)
    )
    data = chunk(b"IDAT", zlib.compress(rows, level=0))
    return b"\x89PNG\r\n\x1a\n" + header + data + chunk(b"IEND", b"")


def fill(dtype, ending, dark, bright, count=5):
    """Each image has one value, but for a corner that makes it unlike the others."""
    for name, level in {"bright": bright, "dark": dark}.items():
        (ROOT / name).mkdir(parents=True)
        for number in range(count):
            values = np.full((8, 8), level, dtype)
            values[0, : number + 1] = (dark + bright) / 2
            path = ROOT / name / f"{number}.{ending}"
            if ending.endswith("png"):
                path.write_bytes(deep_png(values, 3 if ending == "rgb.png" else 1))
            elif ending == "pgm":
                path.write_bytes(b"P5 8 8 65535\n" + values.astype(">u2").tobytes())
            else:
                Image.fromarray(values).save(path)


@pytest.mark.parametrize(
    ("dtype", "ending", "stored", "shown", "flags"),
    [
        (np.float32, "tif", (0.2, 1.01), (50, 255), {}),
        (np.float32, "tif", (0.2, 0.8), (51, 204), {}),
        (np.float32, "tif", (-1, 1), (0, 255), {}),
        (np.int32, "tif", (100, 300), (50, 150), {}),
        (np.uint16, "pgm", (100, 300), (50, 150), {}),
        (np.uint16, "png", (819, 4095), (51, 255), {}),
        (np.uint16, "rgb.png", (819, 4095), (51, 255), {}),
        (np.uint16, "rgb.png", (20, 200), (20, 200), {}),
        (np.uint16, "rgb.png", (257 * 20, 257 * 200), (20, 200), {}),
        (np.uint16, "png", (257 * 20, 257 * 200), (20, 200), {}),
        (np.uint16, "png", (1100, 1200), (51, 102), {"pixel_range": "[1000, 1500]"}),
    ],
)
def test_all_images_are_scaled_alike(dtype, ending, stored, shown, flags):
    fill(dtype, ending, *stored)
    settings = resolve_job({"dataset": "folder", "data_dir": "mine", **flags}).settings
    split = load_data(settings, torch.device("cpu"), whole=True).test.decoded(10)
    assert split.pixels[:, 4, 4].tolist() == [[shown[1]] * 3] * 5 + [[shown[0]] * 3] * 5


def test_the_model_keeps_its_scale_for_other_images_and_in_its_export(cli):
    fill(np.uint16, "png", 500, 4000, count=7)
    run = cli.json(TRAIN)["run_dir"]
    assert "0 is black and 4095 is white" in cli.last.err
    assert json.loads(Path(run, "description.json").read_text())["pixel_range"] == [0, 4095]
    assert cli(f"export {run} --output small.safetensors --no_latency").code == 0, cli.last.err
    for path in (ROOT / "dark").iterdir():  # by their own range, these would be bright
        Path("later/dark").mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(Image.open(path)).clip(0, 510)).save(f"later/dark/{path.name}")
    for model in (run, "small.safetensors"):
        evaluate = f"evaluate --checkpoint {model} --data_dir later --num_workers 0"
        assert cli.json(evaluate)["final"]["test"]["n_correct"] == 7
    assert cli.json(f"{evaluate} --pixel_range [0,511]")["final"]["test"]["n_correct"] == 0


def test_only_a_scale_that_changes_pixels_changes_the_fingerprint():
    fill(np.uint16, "pgm", 9000, 60000)
    assert read_with_notices()[0].fingerprint[:12] == "c24ca3556459"  # as in the first release
    shutil.rmtree(ROOT)
    fill(np.uint16, "pgm", 100, 300)
    assert read_with_notices()[0].fingerprint[:12] != "b40cabcfca59"  # whose run saw black images


@pytest.mark.parametrize(
    ("ending", "fingerprint"), [("png", "100d2e6db0e5"), ("rgb.png", "7379192426fd")]
)
def test_pngs_that_use_their_16_bits_keep_their_fingerprint(ending, fingerprint):
    fill(np.uint16, ending, 200, 60000)
    content, notices = read_with_notices()
    assert content.fingerprint[:12] == fingerprint  # as in the first release
    assert "WARNING" not in notices


def test_colour_pngs_of_12_bits_keep_their_fingerprint():
    fill(np.uint16, "rgb.png", 819, 4095)
    assert read_with_notices()[0].fingerprint[:12] == "37423fa49a6d"  # as when 8 bits were read


def deep_tiff(values):
    tags = {256: 8, 257: 8, 258: 16, 259: 1, 262: 2, 273: 110, 277: 3, 279: 384}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0\x08\0\0\0\x08\0" + entries + bytes(4) + values.repeat(3).astype("<u2").tobytes()


def opaque_png(values):
    return deep_png(np.dstack([values] * 3 + [np.full((8, 8), 65535)]), 4)


def deep_ppm(values):
    return b"P6 8 8 65535\n" + values.repeat(3).astype(">u2").tobytes()


@pytest.mark.parametrize(
    ("ending", "encode"), [("tif", deep_tiff), ("png", opaque_png), ("ppm", deep_ppm)]
)
def test_colour_that_cannot_be_read_whole_is_refused_if_few_levels_remain(cli, ending, encode):
    def write(highest):
        for number in range(10):
            (folder := ROOT / str(number % 2)).mkdir(parents=True, exist_ok=True)
            values = np.full((8, 8), highest - 300 * number)
            (folder / f"{number}.{ending}").write_bytes(encode(values))

    write(4000)
    assert "upper 8 of 16 bits can be read in 10 images" in cli.refusal(TRAIN)
    write(60000)
    assert "WARNING" not in read_with_notices()[1]


def test_a_model_without_a_range_gets_the_pixels_that_it_was_trained_on():
    fill(np.uint16, "pgm", 100, 300)
    settings = resolve_job({"dataset": "folder", "data_dir": "mine"}).settings

    def shown(*model_classes):
        data = load_data(settings, torch.device("cpu"), 0, model_classes, whole=True)
        return data.test.decoded(10).pixels[::5, 4, 4, 0].tolist()

    assert shown("bright", "dark") == [1, 100]  # 300 of 65,535, and 100 of 255
    assert shown("cat", "dog") == [150, 50]  # this model never saw them
    content, notices = read_with_notices(model_classes=("bright", "dark"))
    assert content.fingerprint[:12] == "b40cabcfca59"  # as in the first release
    assert "255 or 65535 for white" in notices and '--pixel_range "[0, 511]"' in notices


def test_a_scale_that_does_not_suit_the_images_is_warned_of():
    fill(np.uint16, "png", 100, 300)
    assert "10 of them are nearly black" in read_with_notices(pixel_range=(0, 65535))[1]
    assert "beyond 0 to 200 are clipped" in read_with_notices(pixel_range=(0, 200))[1]
