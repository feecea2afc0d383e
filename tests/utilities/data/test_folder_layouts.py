"""Class folders as people keep them."""

import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.support.image_folders import ROOT, each, labels_by_split, read_with_notices, write
from utilities.data.folder.content import read_folder
from utilities.data.folder.layout import LayoutChoices
from utilities.data.folder.scan import scan
from utilities.errors import InputError

TRAIN = "--dataset folder --data_dir mine --num_workers 0 --arch Simple --n_epochs 1"
LEARN = f"{TRAIN} --n_epochs 4 --learning_rate '(Linear, 0.002)' --batch_size 4"


def sources(folder, *splits):
    """The directories that these splits' images come from, each with its class."""
    labels = labels_by_split(folder)
    return {str(Path(path).parent): c for split in splits for path, c in labels[split].items()}


def classes_of(place):
    return {f"{place}/cat": "cat", f"{place}/dog": "dog"}


@pytest.mark.parametrize(
    ("train", "test", "other"),
    [
        ("TrainData", "TestData", None),
        ("training_set", "test_set", "single_prediction"),
        ("train_images", "test", None),
        ("images", "test", None),
        ("train_set", "Holdout-2", None),
        ("seg_train/seg_train", "seg_test/seg_test", "seg_pred/seg_pred"),
        ("archive/train", "archive/test", None),
        ("train", "test", "train_augmented/cat"),
    ],
)
def test_splits_are_known_by_structure_and_told_apart_by_name(train, test, other):
    write(*each(f"{train} {test}"), *filter(None, [other]))
    folder = scan(ROOT)
    assert sources(folder, "train", "val") == classes_of(train)
    assert sources(folder, "test") == classes_of(test)
    assert f"Splits: train is mine/{train}, test is mine/{test}." in folder.summary()
    assert [other.split("/")[0] in text for text in folder.warnings] == [True] * bool(other)


def test_another_name_beside_a_plain_train_is_a_split_with_a_warning():
    write(*each("train eval"))
    folder = scan(ROOT)
    assert sources(folder, "test") == classes_of("eval")
    assert (
        'mine/eval is taken for the test split. --split_folders "train=train"' in folder.warnings[0]
    )
    choices = LayoutChoices(split_folders=(("train", "train"),))
    fingerprint = read_folder(scan(ROOT, choices=choices)).fingerprint
    assert fingerprint[:12] == "0d508c3b327d"  # as in the first release


def test_beside_plain_train_and_test_another_name_needs_the_flag():
    write(*each("train test dev"))
    folder = scan(ROOT)
    assert sources(folder, "train", "val") == classes_of("train")
    assert '--split_folders "train=train,test=test,val=dev"' in folder.warnings[0]


@pytest.mark.parametrize(
    ("places", "classes"),
    [
        ([*each("Lernen"), *each("Pruefen", "Katze Hund")], "Lernen, Pruefen"),
        (each("cat dog fox", "indoor outdoor"), "cat, dog, fox"),
    ],
)
def test_classes_that_could_be_splits_are_warned_of(places, classes):
    write(*places)
    (warning,) = scan(ROOT).warnings
    assert f"{classes} in mine are taken for classes" in warning and "--split_folders" in warning
    assert scan(ROOT, choices=LayoutChoices(class_folders=True)).warnings == []


@pytest.mark.parametrize("inner", ["2023 2024", "images"])
def test_dates_and_containers_in_classes_need_no_warning(inner):
    write(*each("cat dog", inner))
    assert scan(ROOT).warnings == []


@pytest.mark.parametrize("outer", ["fold1 fold2 fold3", "Lernen Probe my_test"])
def test_three_folders_alike_are_refused_if_a_name_suggests_splits(outer):
    write(*each(outer))
    with pytest.raises(InputError, match="could be splits or classes"):
        scan(ROOT)


def test_a_split_folder_of_one_class_is_warned_of():
    write(*each("train"), "test/cat")
    assert "mine/test holds only the class cat" in scan(ROOT).warnings[0]


def test_classes_may_hold_the_splits():
    write(*each("cat dog", "train test"))
    assert sources(scan(ROOT), "test") == {"cat/test": "cat", "dog/test": "dog"}


def test_unnamed_splits_are_refused_until_a_flag_says_what_they_are(cli):
    write(*each("Lernen Probe"))
    message = cli.refusal(TRAIN)
    assert '--split_folders "train=Lernen,test=Probe"' in message and "--class_folders" in message
    run = cli.json(f"{TRAIN} --split_folders train=Lernen,test=Probe")
    assert run["final"]["test"]["n_samples"] == 10
    again = cli.json(f"evaluate --checkpoint {run['run_dir']} --num_workers 0")
    assert again["final"]["test"]["loss"] == run["final"]["test"]["loss"]
    assert cli.json(f"--config {run['run_dir']}/config.yaml")["reused"]
    assert "no folder Test" in cli.refusal(f"{TRAIN} --split_folders test=Test")
    cli.json(f"{TRAIN} --class_folders")
    assert "2: Lernen, Probe" in cli.last.err


def test_a_stored_run_without_the_layout_flags_finds_its_classes_again(cli):
    write(*each("cat dog", "indoor outdoor"))
    run = cli.json(f"{TRAIN} --class_folders")
    config = Path(run["run_dir"], "config.yaml")
    config.write_text(config.read_text().replace("class_folders: true\n", ""))
    again = cli.json(f"evaluate --checkpoint {run['run_dir']} --num_workers 0")
    assert again["final"]["test"]["loss"] == run["final"]["test"]["loss"]


@pytest.mark.parametrize(
    "pairs", [{"test": "flat", "val": "full"}, {"test": "full", "val": "flat"}]
)
def test_a_named_split_to_score_needs_class_folders(pairs):
    write("flat", *each("full"))
    with pytest.raises(InputError, match="mine/flat has no images in class folders"):
        scan(ROOT, True, LayoutChoices(split_folders=tuple(pairs.items())))


def test_two_folders_for_one_split_are_refused():
    write(*each("train_a train_b test"))
    with pytest.raises(InputError, match="mine/train_a, mine/train_b could be the train split"):
        scan(ROOT)


@pytest.mark.parametrize(
    ("trained", "tested"),
    [("cat", "Cat"), ("cat", "cat "), ("cat ", "CAT"), ("sea_lion", "Sea Lion"), ("7", "07")],
)
def test_a_class_is_spelt_as_in_training(trained, tested):
    write(f"train/{trained}", "train/dog", f"test/{tested}", "test/Dog")
    folder = scan(ROOT)
    assert sources(folder, "test") == {f"test/{tested}": trained, "test/Dog": "dog"}
    assert (len(folder.class_names), folder.warnings) == (2, [])


def test_within_a_split_only_spaces_are_overlooked():
    write("cat", "cat ", "dog", "Dog", "a", "A")
    folder = scan(ROOT)
    assert folder.class_names == ("A", "Dog", "a", "cat", "dog")
    assert [text.partition(" are separate")[0] for text in folder.warnings] == ["Dog and dog"]


@pytest.mark.parametrize("stranger", ["test/unknown", "val/images"])
def test_a_split_without_a_trained_class_is_set_aside_by_name(stranger):
    write(*each("train"), stranger)
    folder = scan(ROOT)
    assert sources(folder, "train", "val", "test") == classes_of("train")
    assert "trained: mine/{}, with {}.".format(*stranger.split("/")) in folder.warnings[0]


def test_other_class_names_are_refused_until_they_are_paired(cli):
    write("cat", "dog", count=10)
    run = cli.json(LEARN)["run_dir"]
    for own, other in {"cat": "de/Katze", "dog": "de/Hund"}.items():
        shutil.copytree(ROOT / own, other)
        shutil.copytree(ROOT / own, f"loud/{own.replace('dog', 'Dog')}")
    evaluate = f"evaluate --checkpoint {run} --num_workers 0 --data_dir"
    assert "--class_map" in cli.refusal(f"{evaluate} de")
    assert "no class cat" in cli.refusal(f"{evaluate} de --class_map cat=Katze")
    for flags, n_correct in {
        "de --class_map Katze=cat,Hund=dog": 20,
        "de --class_map Katze=dog,Hund=cat": 0,
        "loud": 20,
    }.items():
        assert cli.json(f"{evaluate} {flags}")["final"]["test"]["n_correct"] == n_correct


def test_what_is_no_class_is_named():
    write("cat", "dog", "$RECYCLE.BIN/S-1-5", "System Volume Information")
    (ROOT / "fox").mkdir()
    (ROOT / "owl").symlink_to("/nowhere/owl")
    (ROOT / "cat/up").symlink_to("..")
    folder = scan(ROOT, whole=True)
    assert (folder.class_names, len(folder.splits["test"])) == (("cat", "dog"), 10)
    for name in ("mine/fox", "mine/owl (a link", "mine/$RECYCLE.BIN", "System Volume"):
        assert name in " ".join(folder.warnings)


@pytest.mark.parametrize("name", ["test", "ValData"])
def test_a_dangling_split_is_refused(name):
    write(*each("train"))
    (ROOT / name).symlink_to("/nowhere")
    with pytest.raises(InputError, match=f"mine/{name} is a link to /nowhere"):
        scan(ROOT)


def test_a_class_called_folder_does_not_stand_for_the_data_set():
    write("pen", "stapler", "folder/2023", "folder/2024")
    folder = scan(ROOT)
    assert folder.class_names == ("folder", "pen", "stapler")
    assert "--data_dir mine/folder" in folder.warnings[0]


def test_copies_across_given_splits_are_counted():
    write(*each("train val test"))
    shutil.copy(ROOT / "train/cat/0.ppm", ROOT / "test/cat/copy.ppm")
    Image.open(ROOT / "train/dog/1.ppm").save(ROOT / "test/dog/other format.png")
    _, notices = read_with_notices()
    assert "2 of 12 test images are identical to train images" in notices
    assert "val images" not in notices


def test_made_splits_keep_copies_together():
    write("cat", "dog", count=10)
    for path in list(ROOT.rglob("*.ppm")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    raw = read_folder(scan(ROOT))
    splits = [raw.splits[name] for name in ("train", "val", "test")]
    contents = [{s.images.read(n) for n in range(len(s.labels))} for s in splits]
    assert [len(split.labels) for split in splits] == [28, 4, 8]
    assert [len(distinct) for distinct in contents] == [14, 2, 4]


def test_a_class_of_one_repeated_image_still_trains_with_a_warning():
    write("cat/0.ppm", "dog/0.ppm", "fox/0.ppm")
    for path in list(ROOT.rglob("*.ppm")):
        for number in range(1, 5):
            shutil.copy(path, path.with_stem(str(number)))
    _, notices = read_with_notices()
    assert "3 of 3 test images are identical to train images" in notices
    assert "no training image" not in notices


def test_a_folder_whose_name_is_not_utf8_is_refused_before_training(cli):
    write("cat", "dog")
    name = os.fsdecode(b"gr\xfcn")
    ROOT.rename(name)
    assert r"--data_dir gr\xfcn is not UTF-8" in cli.refusal(f"{TRAIN} --data_dir {name}")


# The start of the fingerprint that the first release gave each folder.
RELEASED = {
    "4f0985ed3364": ["cat", "dog", "train"],
    "3eacf08fa75a": [*each("Train valid test"), "test/unlabelled.ppm"],
    "1bcb95640d38": each("cat dog", "2023 2024"),
    "d7c2f6e7ac52": each("cat dog", "images"),
    "b574d27e5b01": ["toy_train/red", "toy_train/blue", "car", "bus"],
    "dce8520e419e": [*each("folder"), "cifar10/train/ship"],
    "65354e212f47": ["10", "9", "cat ", "class_1/deep/er"],
    "32a4270c4cc4": each("cat dog fox", "indoor outdoor"),
    "a6d34fa411eb": each("train test dev"),
    "0d508c3b327d": [*each("train"), "test"],
}


@pytest.mark.parametrize("fingerprint", RELEASED)
def test_a_folder_that_was_read_rightly_keeps_its_fingerprint(fingerprint):
    write(*RELEASED[fingerprint])
    assert read_folder(scan(ROOT)).fingerprint[:12] == fingerprint


def test_a_folder_that_was_read_rightly_keeps_its_runs_name(cli):
    write("cat", "dog")
    (ROOT / "credits.csv").write_text("file,author\ncat/0.ppm,Ann\ncat/1.ppm,Bo\ndog/0.ppm,Ann\n")
    assert Path(cli.json(TRAIN)["run_dir"]).name == "dense-folder-simple-seed0-7fd1cf81164c"


@pytest.mark.parametrize(
    ("places", "flag"),
    [
        (each("train valid test", "images masks"), '"train=train,val=valid,test=test"'),
        (each("images annotations", "train val"), "--class_folders"),
        (["JPEGImages/a.ppm", "labels/a_mask.ppm"], "--class_folders"),
    ],
)
def test_images_with_their_masks_are_refused(places, flag):
    write(*places)
    with pytest.raises(InputError, match=f"FILE.py:FACTORY.*{flag}"):
        scan(ROOT)


def test_a_flag_makes_classes_of_images_and_masks():
    write(*each("train", "images masks"))
    by_splits = scan(ROOT, choices=LayoutChoices(split_folders=(("train", "train"),)))
    by_classes = scan(ROOT / "train", choices=LayoutChoices(class_folders=True))
    assert by_splits.class_names == by_classes.class_names == ("images", "masks")


@pytest.mark.parametrize(
    "places",
    [["mask", "no_mask"], ["face_images", "mask_images"], ["photo", "label", "label/x.ppm"]],
)
def test_classes_that_only_resemble_images_and_masks_are_kept(places):
    write(*places)
    assert set(scan(ROOT).class_names) == set(places[:2])


@pytest.mark.parametrize("wrapper", ["PetImages", "archive/Animals"])
def test_a_single_folder_around_the_classes_is_passed_through(wrapper):
    write(*each(wrapper))
    folder = scan(ROOT)
    assert folder.splits == scan(ROOT / wrapper).splits and folder.class_names == ("cat", "dog")
    assert f"mine/{wrapper} holds all the images" in folder.summary()[0]
    assert len(scan(ROOT, choices=LayoutChoices(class_folders=True)).class_names) == 1


def test_a_single_class_sorted_by_date_is_no_wrapper():
    write(*each("cat", "2023 2024"))
    assert scan(ROOT, whole=True).class_names == ("cat",)


def test_given_splits_get_no_notice_of_copies():
    write(*each("train val test"))
    assert "Each copy" not in read_with_notices()[1]
