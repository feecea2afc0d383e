"""Tables of labels, as Kaggle gives them and as spreadsheets save them."""

import pytest

from tests.support.image_folders import ROOT, labels_by_split, read_with_notices, write
from utilities.data.folder.layout import LayoutChoices
from utilities.data.folder.scan import scan
from utilities.errors import InputError

TRAIN = "--dataset folder --data_dir mine --num_workers 0 --arch Simple --n_epochs 1"
LABELS = ["dog", "cat", "cat", "dog", "cat", "dog", "dog", "cat"]
PATHS = [f"images_part_{1 + n // 4}/{n + 1:03}.ppm" for n in range(8)]
EXPECTED = dict(zip(PATHS, LABELS, strict=True))


def table(header, row="{name},{label}", end="\n", numbers=range(8)):
    def line(n):
        ticks = {name: int(LABELS[n] == name) for name in ("cat", "dog")}
        names = {"name": f"{n + 1:03}.ppm", "id": n + 1, "path": PATHS[n]}
        return row.format(n=n, label=LABELS[n], Label=LABELS[n].upper(), **names, **ticks)

    return end.join([*filter(None, [header]), *map(line, numbers), ""])


def read(text, name="labels.csv"):
    write(*PATHS)
    (ROOT / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return scan(ROOT, whole=True)


CLEAN = table("image,label")
SAVED = {
    "semicolons": table("Image;Label", "{name};{label}", "\r\n"),
    "tabs": table("file\tclass", "{name}\t{label}"),
    "spaces": table("", "{name} {label}"),
    "padded": table(" image , label ", ' {name} , "{label}"'),
    "byte order mark": "\ufeff" + CLEAN,
    "upper case": CLEAN.upper(),
    "empty rows": table("\n,\nimage,label", end="\n,\n\n"),
    "title": table("Our pets, by kind\nExported,2024-01-01\n\nBild,Tier"),
    "padded title": table("sep=;\nPets;\n;\nimage;label", "{name};{label}"),
    "no header": table(""),
    "repeated header and row": CLEAN + table("image,label", numbers=[0]),
    "other order": table("label,image", "{label},{name}", numbers=range(7, -1, -1)),
    "numbers for names": table(",id,label", "{n},{id},{label}"),
    "windows paths": table("path,label", "C:/pets/{path},{label}").replace("/", "\\"),
    "other columns": table("lesion_id,image_id,dx,age", "L{n},{id:03},{label},4{n}"),
    "number and name": table("file,class_id,class_name", "{name},{dog},{label}"),
    "one-hot": table("image,dog,cat", "{name},{dog}.0,{cat}.0"),
    "full-width": CLEAN.replace("2.ppm,cat", "2.ppm,\uff43\uff41\uff54"),
    "full stop": CLEAN.replace("2.ppm,cat", "2.ppm,cat."),
    "one-hot with exponents": table("image;dog;cat", "{name};{dog},0E+00;{cat},0E+00"),
    "one-hot and more": table("image,age,dog,cat", "{name},4{n},{dog},{cat}"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_gives_the_same_data_however_it_was_saved(form):
    read(CLEAN)
    clean, _ = read_with_notices()
    folder = read(SAVED[form])
    labels = {path: name.lower() for path, name in labels_by_split(folder)["test"].items()}
    assert (labels, folder.warnings) == (EXPECTED, [])
    assert read_with_notices()[0].fingerprint == clean.fingerprint


def test_labels_in_mixed_case_are_one_class_but_letters_are_two():
    mixed = CLEAN.replace("001.ppm,dog", "001.ppm,Dog ")
    assert labels_by_split(read(mixed))["test"] == EXPECTED
    assert read(CLEAN.replace("cat", "a").replace("dog", "A")).class_names == ("A", "a")


def test_rows_and_images_that_are_left_out_are_named():
    folder = read(table("image,label\ngone.ppm,cat\n008.ppm,", numbers=range(6)))
    assert labels_by_split(folder)["test"] == {path: EXPECTED[path] for path in PATHS[:6]}
    assert "1 row of mine/labels.csv, line 2 (gone.ppm)" in folder.warnings[0]
    assert "2 images, mine/images_part_2/007.ppm, mine/images_part_2/008.ppm" in folder.warnings[1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (table("image,kind,age", "{name},{label},4{n}"), "image, kind, age with --label_column"),
        (table("a,b,label", "{id},{n},{label}"), "a, b with --file_column"),
        (table("image,weight", "{name},{id}.5"), "do not look like classes"),
        (table("image", "{name}"), "no column of labels"),
        (table("image,cat,dog", "{name},1,{dog}"), "line 2: the image is marked as cat and dog"),
        (table("id,cat,dog\n1,#REF!,1", "{id},{cat},{dog}"), "line 2: cat is #REF!"),
        (table("id,label,split\n1,dog,2", "{id},{label},train"), "line 2: 2 is no split"),
        (CLEAN + "001.ppm,cat\n", "line 10: .*001.ppm is cat here and dog elsewhere"),
        (CLEAN.replace("2.ppm,cat", "2.ppm,cat, big"), "line 3: the cells do not line up"),
        (CLEAN.replace("2.ppm,cat", '2.ppm,"cat'), "close every quote"),
        (CLEAN.replace("cat", "Kätzchen").encode("cp1252"), "Save it as CSV UTF-8"),
        (CLEAN.encode("utf-16"), "Save it as CSV UTF-8"),
        (table("image,label", "x{name},{label}"), "No cell of mine/labels.csv names an image"),
    ],
)
def test_an_unclear_table_is_refused_with_the_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_a_total_is_no_image_and_a_lone_label_is_named():
    folder = read(SAVED["one-hot"] + "Total,4,4\n")
    assert labels_by_split(folder)["test"] == EXPECTED and "line 10 (Total)" in folder.warnings[0]
    assert "these labels: cta." in read(CLEAN.replace("2.ppm,cat", "2.ppm,cta")).warnings[0]


@pytest.mark.parametrize("labels", ["+ - x", "EU NA AS", "eu na as", "! ? a"])
def test_a_mark_that_is_plainly_a_class_is_kept(labels):
    names = labels.split()
    rows = "".join(f"{path},{names[n % 3]}\n" for n, path in enumerate(PATHS))
    folder = read(f"image,label\n{rows}")
    assert (sorted(folder.class_names), folder.warnings) == (sorted(names), [])


@pytest.mark.parametrize("mark", ["-", "NA", "null", "#REF!"])
def test_a_mark_of_a_missing_label_is_counted_and_the_flag_keeps_it(mark):
    folder = read(table(f"image,label\n007.ppm,{mark}\n008.ppm,{mark}", numbers=range(6)))
    assert folder.class_names == ("cat", "dog")
    assert f'"{mark}", the label of 2 rows, is taken for a missing label' in folder.warnings[0]
    kept = scan(ROOT, True, LayoutChoices(label_column="label"))
    assert set(kept.class_names) == {"cat", "dog", mark} and "for a class" in kept.warnings[0]


@pytest.mark.parametrize(
    ("one", "other", "are_classes"),
    [
        ("fake_images", "real_images", True),
        ("grade_1_images", "grade_2_images", True),
        ("HAM10000_images_part_1", "HAM10000_images_part_2", False),
        ("images1", "images2", False),
    ],
)
def test_only_folders_that_name_no_subject_give_way_to_a_table(one, other, are_classes):
    write(*(f"{one if n < 4 else other}/{n + 1:03}.ppm" for n in range(8)))
    (ROOT / "meta.csv").write_text(table("file,camera"))
    assert scan(ROOT).class_names == ((one, other) if are_classes else ("cat", "dog"))


def test_a_test_table_of_placeholders_is_set_aside_by_name():
    write(*PATHS)
    (ROOT / "train.csv").write_text(table("image,label", "{name},{dog}", numbers=range(6)))
    (ROOT / "test.csv").write_text(table("image,label", "{name},0", numbers=[6, 7]))
    folder = scan(ROOT)
    assert sorted(p for split in labels_by_split(folder).values() for p in split) == PATHS[:6]
    assert "label 0, as placeholders do: the test images of mine/test.csv" in folder.warnings[0]
    alone = scan(ROOT, True, LayoutChoices(label_table="test.csv"))
    assert labels_by_split(alone) == {"test": dict.fromkeys(PATHS[6:], "0")}


@pytest.mark.parametrize("form", ["{:.18e}", "{:.0E}", "{:.2f}"])
def test_whole_numbers_are_labels_in_any_format(form):
    rows = "".join(f"{path},{form.format((0, 2, 10)[n % 3])}\n" for n, path in enumerate(PATHS))
    assert read(f"image,label\n{rows}").class_names == ("0", "2", "10")


def test_a_workbook_is_named():
    with pytest.raises(InputError, match=r"labels\.xlsx is a workbook"):
        read(b"PK", "labels.xlsx")


def test_flags_name_the_columns_and_the_run_remembers_them(cli):
    write(*PATHS)
    (ROOT / "labels.csv").write_text(table("a,b,Kind,age", "{id},{n},{label},4{n}"))
    assert "no columns called sort" in cli.refusal(f"{TRAIN} --file_column a --label_column sort")
    run = cli.json(f"{TRAIN} --file_column a --label_column kind")
    assert "2: cat, dog" in cli.last.err and "their classes in Kind" in cli.last.err
    again = cli.json(f"evaluate --checkpoint {run['run_dir']} --num_workers 0")
    assert again["final"]["test"]["loss"] == run["final"]["test"]["loss"]
    assert "is for --dataset folder" in cli.refusal("--dataset digits --label_column kind")


TRAINED = table("id,label", "{id:03},{label}", numbers=range(6))
TESTED = table("id,label", "{id:03},{label}", numbers=[6, 7])
BY_COLUMN = table("id,label,split", "{id},{label},train").replace("7,dog,train", "7,dog,Test")


@pytest.mark.parametrize(
    ("places", "tables"),
    [
        (("train", "test"), {"labels.csv": CLEAN}),
        (("train/images", "test/images"), {"labels.csv": CLEAN}),
        (("images", "images"), {"train.csv": TRAINED, "test.csv": TESTED}),
        (("train", "test"), {"train/metadata.csv": TRAINED, "test/metadata.csv": TESTED}),
        ((".", "."), {"all.tsv": BY_COLUMN.replace("8,cat,train", "8,cat,test")}),
        ((".", "."), {"all.csv": BY_COLUMN.replace("8,cat,train", "8,cat,\uff54est")}),
    ],
)
def test_a_tables_splits_come_from_its_column_its_name_or_the_folders(places, tables):
    write(*(f"{places[n >= 6]}/{n + 1:03}.ppm" for n in range(8)))
    for name, text in tables.items():
        (ROOT / name).write_text(text)
    labels = labels_by_split(scan(ROOT))
    assert {path[-7:]: c for path, c in labels["test"].items()} == {
        "007.ppm": "dog",
        "008.ppm": "cat",
    }
    assert [c for _, c in sorted((labels["train"] | labels["val"]).items())] == LABELS[:6]


def test_a_competitions_test_images_and_form_are_left_out():
    write(*(f"{split}/{n}.ppm" for split in ("train", "test") for n in range(1, 9)))
    (ROOT / "trainLabels.csv").write_text(table("id,label", "{id},{label}"))
    (ROOT / "test.csv").write_text(table("id", "{id}"))
    (ROOT / "sampleSubmission.csv").write_text(table("id,label", "{id},cat"))
    (ROOT / "classes.txt").write_text("1 cat\n2 dog\n")
    folder = scan(ROOT, whole=True)
    expected = {f"train/{n}.ppm": label for n, label in enumerate(LABELS, 1)}
    assert labels_by_split(folder) == {"test": expected}
    assert all(name in " ".join(folder.warnings) for name in ("Submission", "test.csv", "8 images"))

    (ROOT / "trainLabels.csv").rename(ROOT / "labels.csv")
    with pytest.raises(InputError, match=r"line 2: 1 could be mine/test/1\.ppm or mine/train/1"):
        scan(ROOT)


def test_folders_and_a_table_that_disagree_are_refused():
    write(*(f"{'Bonn' if n < 4 else 'Ulm'}/{n + 1:03}.ppm" for n in range(8)))
    (ROOT / "labels.csv").write_text(CLEAN)
    with pytest.raises(InputError, match=r"--class_folders or --label_table labels\.csv"):
        scan(ROOT)


@pytest.mark.parametrize("folder", ["", "train/", "images/", "pets/"])
@pytest.mark.parametrize(
    ("text", "cause"), [("", "is empty"), (",\n\n", "is empty"), ("id,y\n", "has only a header")]
)
def test_a_table_without_rows_is_named_as_the_cause(cli, folder, text, cause):
    write(*(f"{folder}{number}.ppm" for number in range(8)))
    (ROOT / "labels.csv").write_text(text)
    message = cli.refusal(TRAIN)
    assert f"mine/labels.csv {cause}" in message and "split" not in message
