"""The layouts in which CSV or TSV files give the images' classes, as in Kaggle's data sets.

A table's separator and its column of names are the ones under which the cells name images on disk.
"""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from utilities.data.folder.layout import Directory, Folder, LayoutChoices
from utilities.data.folder.names import (
    as_text,
    class_key,
    is_image,
    may_be_container,
    plain_name,
    split_named,
)
from utilities.errors import InputError
from utilities.files import expanded_path
from utilities.names import counted, listing

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
SEPARATORS = "\t;,| "
# Headers, as `plain_name` writes them.
FILE_HEADER = re.compile("(image|img|file|photo|picture)s?(name|path|id|file)?|id|path|name")
LABEL_HEADER = re.compile(
    "(label|class|category|target|dx|diagnosis|breed|species)(s|es|name|id|index)?|y"
)
SPLIT_HEADER = re.compile("(data)?(split|set|subset)|partition|usage|phase")
TICK_WORDS = {"true": 1, "x": 1, "false": 0, "": 0}
# What spreadsheets, R and pandas write where a value is missing.
NO_LABEL = (
    *("na", "n/a", "nan", "null", "?", "-"),
    *("#n/a", "#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!"),
)
# A number as NumPy's `savetxt` or a spreadsheet's number format writes it: `2.0e+00`, `2,00`.
FORMATTED_NUMBER = re.compile(r"\d([.,]\d+)?[eE]\+\d\d|\d+[.,]00")


class ImageIndex:
    """Finds an image by its name or path, with or without its ending and leading zeros."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = list(paths)
        self._by_name: dict[tuple[str, str], list[str]] = {}
        for path in self.paths:
            *_, parent, name = "", *as_text(path).split(os.sep)
            for place in {"", parent.casefold()}:
                self._by_name.setdefault((place, _name_key(name)), []).append(path)
        self._parents = {place for place, _ in self._by_name}

    def find(self, cell: str) -> list[str]:
        """Return the images that fit best: several, if the cell does not tell them apart."""
        parts = ["", *unicodedata.normalize("NFC", cell).replace("\\", "/").split("/")]
        # A folder that is not here belongs to the machine on which the table was written.
        place = parts[-2].casefold() if parts[-2].casefold() in self._parents else ""
        found = self._by_name.get((place, _name_key(parts[-1])), [])
        if len(found) < 2:
            return found
        fits = [_fit(parts, as_text(path).split(os.sep)) for path in found]
        best = max(fits)
        return [path for path, fit in zip(found, fits, strict=True) if fit == best]


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if is_image(name) else name


def _name_key(name: str) -> str:
    stem = _stem(name).strip().casefold()
    return class_key(stem) if re.fullmatch(r"[\d.,]+", stem) else stem


def _fit(cell: list[str], path: list[str]) -> tuple[int, bool, bool]:
    pairs = zip(reversed(cell[:-1]), reversed(path[:-1]), strict=False)
    n_folders = sum(one.casefold() == other.casefold() for one, other in pairs)
    return n_folders, _stem(cell[-1]) == _stem(path[-1]), cell[-1].lower() == path[-1].lower()


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]

    def __getitem__(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True, eq=False)
class Table:
    """A file's rows below its header, with the column that names the images."""

    path: Path
    header: list[str]  # the columns' numbers, from 1, if the file has none
    rows: list[Row]  # those that name an image
    other_rows: list[Row]
    file_column: int
    n_images: int  # that its rows name

    @cached_property
    def split_column(self) -> int | None:
        titled = self.columns_like(SPLIT_HEADER)
        return next((n for n in titled if any(split_named(row[n]) for row in self.rows)), None)

    def columns_like(self, pattern: re.Pattern[str]) -> list[int]:
        named = (n for n, title in enumerate(self.header) if pattern.fullmatch(plain_name(title)))
        return [n for n in named if n != self.file_column and any(row[n] for row in self.rows)]

    def stated_split(self, row: Row) -> str | None:
        if self.split_column is None or not (cell := row[self.split_column]):
            return None
        if split := split_named(cell):
            return split
        raise self.error(
            row, f"{cell} is no split. Write train, val or test, or leave the row's label empty."
        )

    def label_columns(self, wanted: str | None) -> list[int]:
        """Return one column of labels, or a column of ticks for each class."""
        if wanted:
            is_one = plain_name(wanted) in map(plain_name, self.header)
            titles = [wanted] if is_one else wanted.strip("[]").split(",")
            return [_column(self.path, self.header, title, "label_column") for title in titles]
        named, taken = self.columns_like(LABEL_HEADER), (self.file_column, self.split_column)
        # pandas saves its index as a column without a title.
        titled = (n for n, title in enumerate(self.header) if title and n not in taken)
        others = [n for n in titled if any(row[n] for row in self.rows)]
        # A few damaged cells leave it a column of ticks, so that their lines can be named.
        n_ticks = {n: sum(_tick(row[n]) is not None for row in self.rows) for n in others}
        ticked = [n for n in others if n_ticks[n] > 0.75 * len(self.rows)]
        if named and all(self._are_equivalent(named[0], other) for other in named):
            # `class_name` is preferred to `class_id`.
            return [min(named, key=lambda n: all(row[n].isdecimal() for row in self.rows))]
        if len(others) == 1 or (len(others) > 1 and ticked == others):
            return others
        if len(ticked) > 1 and all(len(self._ticks(row, ticked)) == 1 for row in self.rows):
            return ticked
        raise InputError(
            f"It is unclear which column of {self.path} holds the labels. Name one of "
            f"{listing(self.header, most=20)} with --label_column."
            if others
            else f"{self.path} names images, but has no column of labels."
        )

    def label(self, row: Row, columns: Sequence[int]) -> str | None:
        """Return the text in one column, or the title of the ticked one of several, if any."""
        if any(row.cells[len(self.header) :]) or "\n" in row[columns[0]]:
            raise self.error(
                row,
                "the cells do not line up with the header. Put a label that holds the separator "
                "in quotes, and close every quote.",
            )
        if len(columns) == 1:
            # Asian keyboards type full-width letters, and fixed-width exports pad with NUL.
            text = unicodedata.normalize("NFKC", row[columns[0]]).replace("\0", "")
            return " ".join(text.split()) or None
        if len(ticks := self._ticks(row, columns)) > 1:
            raise self.error(
                row,
                f"the image is marked as {' and '.join(ticks)}, and a classifier takes one class. "
                "Choose the columns with --label_column.",
            )
        return ticks[0] if ticks else None

    def error(self, row: Row, problem: str) -> InputError:
        return InputError(f"{self.path}, line {row.line}: {problem}")

    def _ticks(self, row: Row, columns: Sequence[int]) -> list[str]:
        for n in (n for n in columns if _tick(row[n]) is None):
            raise self.error(
                row,
                f"{self.header[n]} is {row[n]}, where a one-hot column has 0 or 1. Correct it, or "
                "name another --label_column.",
            )
        return [self.header[n] for n in columns if _tick(row[n])]

    def _are_equivalent(self, one: int, other: int) -> bool:
        pairs = {(class_key(row[one]), class_key(row[other])) for row in self.rows}
        return len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})


def _tick(cell: str) -> bool | None:
    """Read 0 or 1 in any spelling, and return None for anything else."""
    try:
        value = float(TICK_WORDS.get(cell.lower(), cell.replace(",", ".")))
    except ValueError:
        return None
    return bool(value) if value in (0, 1) else None


def _parse_table(path: Path, text: str, index: ImageIndex, file_column: str | None) -> Table | None:
    """Find a table's separator, header and column of names. Return None if it names no image."""
    readings = [_rows(text, separator) for separator in SEPARATORS if separator in text]
    scored = [(rows, _images_by_column(rows, index)) for rows in readings or [_rows(text, ",")]]
    rows, counts = max(scored, key=lambda pair: (max(pair[1], default=0), len(pair[1]) > 1))
    if not any(counts):
        return None
    header, rows = _header_and_body(rows, counts.index(max(counts)), index)
    if file_column:
        column = _column(path, header, file_column, "file_column")
    else:
        column = _file_column(path, header, rows, index)
    images = {row.line: index.find(row[column]) for row in rows}
    named = [row for row in rows if images[row.line]]
    others = [row for row in rows if not images[row.line]]
    n_images = len({image for found in images.values() for image in found})
    return Table(path, header, named, others, column, n_images) if named else None


def _rows(text: str, separator: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = (Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [row for row in rows if any(row.cells)]


def _images_by_column(rows: list[Row], index: ImageIndex) -> list[int]:
    width = max((len(row.cells) for row in rows), default=0)
    return [sum(bool(index.find(cell)) for cell in {row[n] for row in rows}) for n in range(width)]


def _header_and_body(
    rows: list[Row], column: int, index: ImageIndex
) -> tuple[list[str], list[Row]]:
    """Pick the header from the rows above the first image, past titles and rows of lost images."""
    first = next(number for number, row in enumerate(rows) if index.find(row[column]))
    least_width = min(2, sum(map(bool, rows[first].cells)))

    def likeness(number: int) -> tuple[int, int, int]:
        titles = [plain_name(cell) for cell in rows[number].cells if cell]
        n_known = sum(bool(FILE_HEADER.fullmatch(t) or LABEL_HEADER.fullmatch(t)) for t in titles)
        return n_known, len(titles), number

    candidates = [
        number
        for number, row in enumerate(rows[:first])
        if sum(map(bool, row.cells)) >= least_width and not re.search(r"\d|\.\w+$", row[column])
    ]
    if not candidates:
        return [str(n) for n in range(1, len(rows[first].cells) + 1)], rows
    top = max(candidates, key=likeness)
    header = [" ".join(cell.split()) for cell in rows[top].cells]
    return header, [row for row in rows[top + 1 :] if row.cells != rows[top].cells]


def _file_column(path: Path, header: list[str], rows: list[Row], index: ImageIndex) -> int:
    """Pick the column of names. With numbered files, a row number or a label can pass for it."""
    counts = _images_by_column(rows, index)[: len(header)]
    columns = [n for n, count in enumerate(counts) if 2 * count > max(counts)]
    for is_likelier in (
        lambda n: any(is_image(row[n]) for row in rows),
        lambda n: FILE_HEADER.fullmatch(plain_name(header[n])),
        lambda n: header[n] and not LABEL_HEADER.fullmatch(plain_name(header[n])),
    ):
        columns = list(filter(is_likelier, columns)) or columns
    if len({tuple(tuple(index.find(row[n])) for row in rows) for n in columns}) != 1:
        raise InputError(
            f"It is unclear which column of {path} names the images. Name one of "
            f"{listing([header[n] for n in columns] or header)} with --file_column."
        )
    return columns[0]


def _column(path: Path, header: list[str], title: str, flag: str) -> int:
    found = [n for n, own in enumerate(header) if plain_name(own) == plain_name(title)]
    if len(found) != 1:
        raise InputError(
            f"--{flag}: {path} has {len(found) or 'no'} columns called {title.strip()}. Its "
            f"columns are {listing(header, most=20)}."
        )
    return found[0]


def table_files(root: Directory, choices: LayoutChoices) -> list[Path]:
    """Return the table that `choices` name, or else the files under `root` that could be tables."""
    if choices.class_folders:
        return []
    if choices.label_table:
        given = expanded_path(choices.label_table)
        if path := next((p for p in (root.path / given, given) if p.is_file()), None):
            return [path]
        raise InputError(f"--label_table {given} is no file, in {root.path} or from here.")
    places = [f for f in root.folders if may_be_container(f.name) or not f.has_images]
    # Text files among the images are captions or boxes.
    inner = [f for p in places if os.access(p.path, os.R_OK) for f in p.files if f[-4:] != ".txt"]
    suffixes = TABLE_SUFFIXES + WORKBOOK_SUFFIXES
    return [
        Path(f) for f in root.files + inner if f.lower().endswith(suffixes) and os.path.isfile(f)
    ]


class LabelTables:
    """The tables of a folder that name its images, and why any other is of no use."""

    def __init__(self, root: Directory, choices: LayoutChoices) -> None:
        self.root, self.choices, self.paths = root, choices, table_files(root, choices)
        self.index = ImageIndex(root.images() if self.paths else ())
        self.usable: list[Table] = []
        self.problems: list[str] = []
        for path in self.paths:
            try:
                self.usable += filter(None, [self._read(path)])
            except InputError as error:
                self.problems.append(str(error))
        # A list of numbered classes seems to name numbered images, but only a few.
        most = max((table.n_images for table in self.usable), default=0)
        for table in [t for t in self.usable if 2 * t.n_images < most and not self._split(t)]:
            self.usable.remove(table)
            self.problems.append(f"{table.path} names few of the images.")

    def _read(self, path: Path) -> Table | None:
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            raise InputError(f"{path} is a workbook. If it holds labels, save it as CSV UTF-8.")
        if "submission" in path.name.lower() and not self.choices.label_table:
            raise InputError(f"{path} is a competition's form, whose labels are not real.")
        try:
            text = path.read_text(encoding="utf-8-sig")
            table = _parse_table(path, text, self.index, self.choices.file_column)
        except UnicodeError:
            raise InputError(f"{path} is not in UTF-8. Save it as CSV UTF-8.") from None
        except csv.Error as error:
            raise InputError(f"{path} is no table ({error}). Close every quote in it.") from None
        if table or (path.suffix.lower() == ".txt" and not self.choices.label_table):
            return table  # a text file that names no image is a README or a licence
        lines = [line for line in text.splitlines() if line.strip(" \t,;")]
        if len(lines) < 2:
            raise InputError(f"{path} {'has only a header' if lines else 'is empty'}.")
        raise InputError(f"No cell of {path} names an image in {self.root.path}.")

    def layout(self) -> Folder:
        """Give each image the class and the split that the tables state."""
        folder = Folder(self.root.path, has_table=True)
        folder.warnings += [f"Not read: {problem}" for problem in self.problems]
        main = max(self.usable, key=lambda t: (self._split(t) in (None, "train"), t.n_images))
        columns = {main: main.label_columns(self.choices.label_column)}
        titles = [main.header[n] for n in columns[main]]
        for table in (table for table in self.usable if table is not main):
            try:
                columns[table] = table.label_columns(",".join(titles))
            except InputError:
                folder.warnings.append(f"Not read: {table.path} has no column {listing(titles)}.")
        labels, splits = self._labels_and_splits(columns, titles[0], folder)
        if not labels:
            raise InputError(f"{main.path} gives no image a label. Check --label_column.")
        labels = _with_one_spelling_each(labels)
        sizes = Counter(labels.values())
        has_fractions = any(re.fullmatch(r"-?\d*[.,]\d+", name) for name in sizes)
        are_measurements = has_fractions or len(sizes) > max(10, 0.9 * len(labels))
        if are_measurements and not self.choices.label_column:
            raise InputError(
                f"The column {titles[0]} of {main.path} has {len(sizes):,} values for "
                f"{counted(len(labels), 'image')} ({listing(sorted(sizes), 3)}), which do not look "
                "like classes. If they are, or another column is, name it with --label_column."
            )
        own_tables = {self._split(table): table.path for table in columns}
        for path in sorted(labels, key=lambda path: (class_key(labels[path]), path)):
            split = splits.get(path) or self._split_of_folder(path) or "train"
            folder.splits.setdefault(split, []).append((path, labels[path]))
        for split in folder.splits:
            folder.places[split] = f"the {split} images of {own_tables.get(split, main.path)}"
        folder.has_splits = list(folder.splits) != ["train"]
        if rare := [name for name, size in sizes.items() if size == 1]:
            folder.warnings.append(
                f"Only one image has each of these labels: {listing(rare)}. "
                "--class_map merges a misspelt one."
            )
        if others := [path for path in self.index.paths if path not in labels]:
            count = counted(len(others), "image")
            folder.warnings.append(f"Left out, for want of a label: {count}, {listing(others, 3)}.")
        return folder

    def compare_with(self, folder: Folder) -> None:
        """Mention the tables beside class folders, and refuse labels that contradict those."""
        main = max(self.usable, key=lambda table: table.n_images)
        hint = f"The classes are the folders. For those in {main.path}, give --label_column."
        try:
            columns, by_table = main.label_columns(None), dict(self.layout().files)
        except InputError:
            folder.warnings.append(hint)
            return
        pairs = {(name, by_table[path]) for path, name in folder.files if path in by_table}
        sizes = len({name for name, _ in pairs}), len({label for _, label in pairs})
        is_labels = len(columns) > 1 or columns[0] in main.columns_like(LABEL_HEADER)
        if len(pairs) > max(sizes) and is_labels and not folder.has_splits:
            raise InputError(
                f"The folders {listing(folder.class_names)} and the table {main.path} give the "
                "images different classes. Choose with --class_folders or --label_table "
                f"{main.path.name}."
            )
        (folder.notes if len(pairs) == min(sizes) else folder.warnings).append(hint)

    def _labels_and_splits(
        self, columns: dict[Table, list[int]], title: str, folder: Folder
    ) -> tuple[dict[str, str], dict[str, str]]:
        """Read each table's `columns`. Return the labels, and the stated splits, by image path."""
        labels: dict[str, str] = {}
        splits: dict[str, str] = {}
        missing = self._missing_marks(columns, title, folder)
        for table, own in columns.items():
            folder.notes.append(
                f"{table.path} names the images in its column {table.header[table.file_column]} "
                f"and their classes in {listing([table.header[n] for n in own])}."
            )
            table_split = self._split(table)
            for row in table.rows:
                if not (label := table.label(row, own)) or label in missing:
                    continue
                stated = table.stated_split(row)
                path = self._image(table, row, stated or table_split)
                if _label_key(labels.setdefault(path, label)) != _label_key(label):
                    raise table.error(
                        row,
                        f"{path} is {label} here and {labels[path]} elsewhere, and a classifier "
                        "takes one class. Keep one, or choose a --label_table.",
                    )
                split = stated or (table_split if len(columns) > 1 else None)
                if split and splits.setdefault(path, split) != split:
                    raise table.error(
                        row,
                        f"{path} is in both {splits[path]} and {split}. Keep it in one, or choose "
                        "a --label_table.",
                    )
            if lost := [f"line {row.line} ({row[table.file_column]})" for row in table.other_rows]:
                folder.warnings.append(
                    f"Left out, as naming no image: {counted(len(lost), 'row')} of {table.path}, "
                    f"{listing(lost, 3)}."
                )
        return labels, splits

    def _missing_marks(
        self, columns: dict[Table, list[int]], title: str, folder: Folder
    ) -> list[str]:
        """Return the labels, such as `NA`, that stand for a missing value and not for a class."""
        cells = (t.label(row, own) for t, own in columns.items() if len(own) == 1 for row in t.rows)
        counts = Counter(filter(None, cells))
        classes = [label for label in counts if label.lower() not in NO_LABEL]
        marks = [m for m in counts if m.lower() in NO_LABEL and not _looks_like(m, classes)]
        for mark in marks:
            finding = f'"{mark}", the label of {counted(counts[mark], "row")}, is taken for'
            folder.warnings.append(
                f"{finding} a class, since --label_column is given. If it marks a missing label, "
                "empty those cells."
                if self.choices.label_column
                else f'{finding} a missing label. If it is a class, pass --label_column "{title}".'
            )
        return [] if self.choices.label_column else marks

    def _image(self, table: Table, row: Row, split: str | None) -> str:
        """Find the row's one image. Kaggle's `train/` and `test/` often both have a `1.png`."""
        found = self.index.find(row[table.file_column])
        if len(found) > 1:
            found = [p for p in found if Path(p).is_relative_to(table.path.parent)] or found
            found = [p for p in found if self._split_of_folder(p) == split] or found
        if len(found) > 1:
            raise table.error(
                row,
                f"{row[table.file_column]} could be {' or '.join(found[:2])}. Write the folder and "
                "the ending in the table, or name the table after its split, as train.csv.",
            )
        return found[0]

    def _split(self, table: Table) -> str | None:
        is_inside = table.path.is_relative_to(self.root.path)
        of_folder = self._split_of_folder(str(table.path)) if is_inside else None
        return split_named(table.path.stem) or of_folder

    def _split_of_folder(self, path: str) -> str | None:
        parents = Path(path).relative_to(self.root.path).parts[:-1]
        if self.choices.split_folders:
            places = self.choices.chosen_splits(self.root)
            return next((s for s, f in places.items() if parents[:1] == (f.path.name,)), None)
        return next(filter(None, map(split_named, parents)), None)


def _looks_like(mark: str, classes: list[str]) -> bool:
    """Tell whether a mark is plainly one more class, as `-` is beside `+`, or `NA` beside `EU`."""
    if len(mark) == 1:
        return any(len(name) == 1 and not name.isalnum() for name in classes)
    are_codes = all(len(name) == 2 and name.isalpha() for name in classes)
    return len(mark) == 2 and len(classes) > 1 and are_codes


def _label_key(label: str) -> str:
    """Return one key for all spellings of a label. A letter's two cases are two labels."""
    if FORMATTED_NUMBER.fullmatch(label) and (value := float(label.replace(",", "."))).is_integer():
        return str(int(value))
    return label if len(label) == 1 else class_key(label.rstrip(".") or label)


def _with_one_spelling_each(labels: dict[str, str]) -> dict[str, str]:
    """Replace each image's label by the most frequent spelling of it."""
    counts = Counter(labels.values())
    keys = {label: _label_key(label) for label in sorted(counts, key=lambda n: (-counts[n], n))}
    chosen: dict[str, str] = {}
    for label, key in keys.items():
        chosen.setdefault(key, key if key.isdecimal() else label)
    return {path: chosen[keys[label]] for path, label in labels.items()}
