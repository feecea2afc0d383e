import io
import json
import shutil
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support import image_folders
from utilities.data.folder.scan import scan
from utilities.data.image_files import open_image
from utilities.data.splits import Split

FLAGS = "--dataset folder --data_dir mine --num_workers 0"
TRAIN = f"{FLAGS} --arch Simple --n_epochs 3 --learning_rate '(Linear, 0.002)' --batch_size 8"
COLOURS = {"red": (200, 20, 20), "grün": (20, 200, 20), "青": (20, 20, 200)}
ENDINGS = ("jpg", "JPEG", "Png", "bmp", "TIF", "webp")


def fill(directory, counts, size=None):
    for name, count in counts.items():
        folder = Path("mine", directory, name)
        folder.mkdir(parents=True)
        for n in range(count):
            colour = COLOURS.get(unicodedata.normalize("NFC", name), "grey")
            image = Image.new("RGB", size or (20 + n, 40 - n % 20), colour)
            image.save(folder / f"bild é{n}.{ENDINGS[n % len(ENDINGS)]}")


def shown(image, format, **options):
    content = io.BytesIO()
    image.save(content, format, **options)
    return np.asarray(open_image(content.getvalue(), "x", 3, as_shown=True)).astype(int)


def class_names(result):
    return json.loads(Path(result["run_dir"], "description.json").read_text())["class_names"]


@pytest.mark.parametrize(
    ("image", "format", "options", "colour"),
    [
        (Image.new("L", (4, 4), 90), "JPEG", {}, (90, 90, 90)),
        (Image.new("1", (4, 4), 1), "PNG", {}, (255, 255, 255)),
        (Image.new("RGB", (4, 4), (200, 0, 50)).quantize(), "GIF", {}, (200, 0, 50)),
        (Image.new("P", (4, 4), 0), "PNG", {"transparency": 0}, (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (0, 0, 255, 51)), "PNG", {}, (204, 204, 255)),
        (Image.new("LA", (4, 4), (0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "JPEG", {}, (0, 255, 255)),
        (Image.new("I;16", (4, 4), 100 * 257), "PNG", {}, (100, 100, 100)),
        (Image.new("I;16", (4, 4), 200), "TIFF", {}, (1, 1, 1)),
        (Image.new("I;16B", (4, 4), 100 * 257), "TIFF", {}, (100, 100, 100)),
        (Image.new("F", (4, 4), 0.4), "TIFF", {}, (102, 102, 102)),
    ],
)
def test_every_mode_gives_the_colour_that_a_viewer_shows(image, format, options, colour):
    assert np.abs(shown(image, format, **options) - colour).max() <= 1


def test_a_photo_is_turned_upright():
    stored, exif = np.arange(18, dtype=np.uint8).reshape(2, 3, 3), Image.Exif()
    exif[0x0112] = 6  # shown a quarter turn clockwise
    assert np.array_equal(shown(Image.fromarray(stored), "PNG", exif=exif), np.rot90(stored, -1))


def test_made_splits_are_stratified_disjoint_and_fixed():
    fill("", {"red": 50, "grün": 25, "train": 1})
    splits = scan(Path("mine")).splits
    counts = {name: Counter(c for _, c in files) for name, files in splits.items()}
    assert counts == {
        "train": {"red": 36, "grün": 18, "train": 1},
        "val": {"red": 4, "grün": 2},
        "test": {"red": 10, "grün": 5},
    }
    assert len({path for files in splits.values() for path, _ in files}) == 76
    assert scan(Path("mine")).splits == splits


def test_an_untidy_folder_trains_and_is_scored_whole(cli):
    fill("", dict.fromkeys(COLOURS, 15))
    for stray in (".DS_Store", "red/.DS_Store", "red/._bild.jpg", "青/Thumbs.db", "青/x.heic"):
        Path("mine", stray).write_bytes(b"junk")
    result = cli.json(f"{TRAIN} --strategy IMP --goal_sparsity 0.5")
    assert "stratified 20% of the training images is the test split: 9 images" in cli.last.err
    assert "class folder: mine/青/x.heic." in cli.last.err
    assert (result["final"]["test"]["accuracy"], class_names(result)) == (1, ["grün", "red", "青"])

    evaluate = f"evaluate --checkpoint {result['run_dir']} --num_workers 0"
    assert cli.json(evaluate)["final"]["test"]["n_samples"] == 9
    whole = cli.json(f"{evaluate} --data_dir mine")["final"]
    assert "training images too" in cli.last.err
    assert (whole["test"]["n_correct"], "val" in whole) == (45, False)

    shutil.copytree("mine/青", "later/青")  # the last class alone keeps its label
    assert cli.json(f"{evaluate} --data_dir later")["final"]["test"]["n_correct"] == 15
    for name in ("pink", "red"):  # with red there are as many classes as the model has
        shutil.copytree("mine/青", f"later/{name}")
        assert "among them pink" in cli.refusal(f"{evaluate} --data_dir later")


def test_given_splits_keep_their_images_and_labels_though_a_class_is_missing(cli):
    fill("Train", dict.fromkeys(COLOURS, 10))
    fill("valid", {"青": 3})
    fill("test", {unicodedata.normalize("NFD", "grün"): 2, "青": 4})
    final = cli.json(TRAIN)["final"]
    assert "stratified" not in cli.last.err
    assert final["val"]["class_accuracy"] == [None, None, 1]
    assert (final["test"]["class_accuracy"], final["test"]["n_samples"]) == ([1, None, 1], 6)


def test_a_class_that_training_lacks_is_named(cli):
    fill("train", {"red": 10, "青": 10})
    fill("test", {"grün": 2, "red": 2})
    assert cli.json(TRAIN)["final"]["test"]["class_accuracy"][1:] == [1, None]
    assert "no training image: grün" in cli.last.err


def test_small_images_of_one_size_keep_it(cli):
    fill("", {"red": 6, "青": 6}, size=(12, 12))
    assert cli.json(f"{TRAIN} --strategy GSM --channels 1")["config"]["image_size"] == 12


def test_changed_images_or_class_names_make_another_run(cli):
    fill("", {"red": 6, "青": 6})
    cli.json(TRAIN)
    shutil.move("mine", "moved")
    assert cli.json(f"{TRAIN} --data_dir moved")["reused"]
    shutil.move("moved/red", "moved/rot")
    assert not cli.json(f"{TRAIN} --data_dir moved")["reused"]
    Image.new("RGB", (20, 40)).save("moved/rot/bild é0.jpg")
    assert not cli.json(f"{TRAIN} --data_dir moved")["reused"]


def test_every_unreadable_image_is_named_before_training(cli):
    fill("", {"red": 6, "青": 6})
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    Image.fromarray(noise).save("whole.jpg")
    Path("mine/red/cut.jpg").write_bytes(Path("whole.jpg").read_bytes()[:2000])
    Path("mine/青/empty.png").touch()
    message = cli.refusal(TRAIN)
    assert "mine/red/cut.jpg" in message and "mine/青/empty.png" in message


@pytest.mark.parametrize(
    ("directory", "counts", "cause"),
    [
        ("", {}, "is not a directory"),
        ("", {"red": 0}, "no images in class folders"),
        ("", {"red": 9}, "only the class red"),
        ("", {"red": 1, "青": 1}, "too few images"),
        ("", {"seg_train": 9, "Test": 9}, "look like splits"),
        ("test", {"red": 2, "青": 2}, "no training set"),
    ],
)
def test_refusals_name_the_cause(cli, directory, counts, cause):
    fill(directory, counts)
    assert cause in cli.refusal(TRAIN)


def test_a_model_of_a_built_in_data_set_scores_a_folder_of_its_classes(cli):
    from sklearn.datasets import load_digits

    digits = load_digits()
    for number in np.flatnonzero(digits.target[:100] >= 7):
        folder = Path("mine", str(digits.target[number]))
        folder.mkdir(parents=True, exist_ok=True)
        pixels = (digits.images[number] * 255 / 16).astype(np.uint8)
        Image.fromarray(pixels.repeat(3, 0).repeat(3, 1)).save(folder / f"{number}.png")
    run = cli.json("--dataset digits --n_epochs 8")["run_dir"]
    assert cli.json(f"evaluate --checkpoint {run} {FLAGS}")["final"]["test"]["accuracy"] > 0.75


def test_a_run_stops_if_an_image_changes_under_it(cli, monkeypatch):
    def repainting(split, *arguments):
        Path("mine/train/cat/0.ppm").write_bytes(b"P6 4 4 255\n" + bytes(48))
        return original(split, *arguments)

    image_folders.write(*image_folders.each("train val test"))
    original = Split.training_batches
    monkeypatch.setattr(Split, "training_batches", repainting)
    outcome = cli("--dataset folder --data_dir mine --num_workers 0 --arch Simple --n_epochs 1")
    assert outcome.code == 1 and "mine/train/cat/0.ppm has changed" in outcome.err
    assert not list(Path("runs").glob("*/result.json"))
