"""The layouts in which tables give the images' classes, as in Kaggle's data sets."""

import os
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from utilities.data.class_names import class_key
from utilities.data.formats.class_folders import chosen_splits
from utilities.data.formats.folder_names import may_be_container, split_named
from utilities.data.formats.folders import is_image
from utilities.data.formats.label_table import ImageIndex, Row, Table, read_table
from utilities.data.formats.layout import Layout, LayoutChoices
from utilities.data.formats.tree import Node
from utilities.errors import InputError
from utilities.files import expanded_path
from utilities.names import counted, listing

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
# What spreadsheets, R and pandas write where a value is missing.
NO_LABEL = (
    *("na", "n/a", "nan", "null", "?", "-"),
    *("#n/a", "#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!"),
)
# A number as NumPy's `savetxt` or a spreadsheet's number format writes it: `2.0e+00`, `2,00`.
FORMATTED_NUMBER = re.compile(r"\d([.,]\d+)?[eE]\+\d\d|\d+[.,]00")


def table_files(root: Node, choices: LayoutChoices) -> list[Path]:
    """The table that `choices` name, or else the files under `root` that could be tables."""
    if choices.label_table:
        given = expanded_path(choices.label_table)
        if path := next((p for p in (root.path / given, given) if p.is_file()), None):
            return [path]
        raise InputError(f"--label_table {given} is no file, in {root.path} or from here.")
    places = [node for node in root.folders if may_be_container(node.name) or not node.has_images]
    # Text files among the images are captions or boxes.
    inner = [f for n in places if os.access(n.path, os.R_OK) for f in n.files if f[-4:] != ".txt"]
    files = (Path(file) for file in (*root.files, *inner))
    suffixes = (*TABLE_SUFFIXES, *WORKBOOK_SUFFIXES)
    return [file for file in files if file.suffix.lower() in suffixes and file.is_file()]


@dataclass
class Tables:
    """The tables of a folder that name its images, and why any other is of no use."""

    root: Node
    choices: LayoutChoices
    index: ImageIndex
    usable: list[Table] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, root: Node, choices: LayoutChoices, paths: list[Path]) -> "Tables":
        tables = cls(root, choices, ImageIndex(filter(is_image, root.walk())))
        for path in paths:
            try:
                tables.usable += filter(None, [tables._read(path)])
            except InputError as error:
                tables.problems.append(str(error))
        # A list of numbered classes seems to name numbered images, but only a few.
        most = max((table.n_images for table in tables.usable), default=0)
        for table in [t for t in tables.usable if 2 * t.n_images < most and not tables._split(t)]:
            tables.usable.remove(table)
            tables.problems.append(f"{table.path} names few of the images.")
        return tables

    def _read(self, path: Path) -> Table | None:
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            raise InputError(f"{path} is a workbook. If it holds labels, save it as CSV UTF-8.")
        if "submission" in path.name.lower() and not self.choices.label_table:
            raise InputError(f"{path} is a competition's form, whose labels are not real.")
        if table := read_table(path, self.index, self.choices.file_column):
            return table
        if path.suffix.lower() == ".txt" and not self.choices.label_table:
            return None  # a README or a licence
        lines = [line for line in path.read_text("utf-8-sig").splitlines() if line.strip(" \t,;")]
        if len(lines) < 2:
            raise InputError(f"{path} {'has only a header' if lines else 'is empty'}.")
        raise InputError(f"No cell of {path} names an image in {self.root.path}.")

    def layout(self) -> Layout:
        layout = Layout(self.root.path, has_table=True)
        layout.warnings += [f"Not read: {problem}" for problem in self.problems]
        main = max(self.usable, key=lambda t: (self._split(t) in (None, "train"), t.n_images))
        titles = [main.header[n] for n in main.label_columns(self.choices.label_column)]
        labelled = [(main, main.label_columns(self.choices.label_column))]
        for table in (table for table in self.usable if table is not main):
            try:
                labelled.append((table, table.label_columns(",".join(titles))))
            except InputError:
                layout.warnings.append(f"Not read: {table.path} has no column {listing(titles)}.")
        labels: dict[str, str] = {}
        splits: dict[str, str] = {}
        missing = self._missing_marks(labelled, layout)
        for table, columns in labelled:
            self._take(table, columns, missing, len(labelled) > 1, labels, splits, layout)
        if not labels:
            raise InputError(f"{main.path} gives no image a label. Check --label_column.")
        names = _one_spelling_each(list(labels.values()))
        if not self.choices.label_column:
            _refuse_measurements(main, titles[0], set(names.values()), len(labels))
        for path in sorted(labels, key=lambda path: (class_key(names[labels[path]]), path)):
            split = splits.get(path) or self._split_of_folder(path) or "train"
            layout.splits.setdefault(split, []).append((path, names[labels[path]]))
        layout.has_splits = list(layout.splits) != ["train"]
        own_tables = {self._split(table): table.path for table, _ in labelled}
        layout.places = {
            split: f"the {split} images of {own_tables.get(split, main.path)}"
            for split in layout.splits
        }
        sizes = Counter(names[label] for label in labels.values())
        if rare := [name for name, size in sizes.items() if size == 1]:
            layout.warnings.append(
                f"Only one image has each of these labels: {listing(rare)}. "
                "--class_map merges a misspelt one."
            )
        if others := [path for path in self.index.paths if path not in labels]:
            count = counted(len(others), "image")
            layout.warnings.append(f"Left out, for want of a label: {count}, {listing(others, 3)}.")
        return layout

    def _missing_marks(self, labelled: list[tuple[Table, list[int]]], layout: Layout) -> set[str]:
        """The labels, such as `NA`, that stand for a missing value and not for a class."""
        cells = (t.label(row, ns) for t, ns in labelled if len(ns) == 1 for row in t.rows)
        counts = Counter(filter(None, cells))
        marks = [label for label in counts if label.lower() in NO_LABEL]
        classes = [label for label in counts if label not in marks]
        doubtful = [mark for mark in marks if not _looks_like(mark, classes)]
        table, columns = labelled[0]
        for mark in doubtful:
            finding = f'"{mark}", the label of {counted(counts[mark], "row")}, is taken for'
            layout.warnings.append(
                f"{finding} a class, since --label_column is given. If it marks a missing label, "
                "empty those cells."
                if self.choices.label_column
                else f"{finding} a missing label. If it is a class, pass --label_column "
                f'"{table.header[columns[0]]}".'
            )
        return set() if self.choices.label_column else set(doubtful)

    def _take(
        self,
        table: Table,
        columns: list[int],
        missing: set[str],
        is_one_of_several: bool,
        labels: dict[str, str],
        splits: dict[str, str],
        layout: Layout,
    ) -> None:
        """Add a table's rows to `labels` and `splits`, which go by the image's path."""
        layout.notes.append(
            f"{table.path} names the images in its column {table.header[table.file_column]} and "
            f"their classes in {listing([table.header[n] for n in columns])}."
        )
        for row in table.rows:
            place = f"{table.path}, line {row.line}"
            if (label := table.label(row, columns)) and label not in missing:
                stated = self._stated_split(table, row)
                path = self._image(table, row, stated or self._split(table))
                if _label_key(labels.setdefault(path, label)) != _label_key(label):
                    raise InputError(
                        f"{place}: {path} is {label} here and {labels[path]} elsewhere, and a "
                        "classifier takes one class. Keep one, or choose a --label_table."
                    )
                split = stated or (self._split(table) if is_one_of_several else None)
                if split and splits.setdefault(path, split) != split:
                    raise InputError(
                        f"{place}: {path} is in both {splits[path]} and {split}. Keep it in one, "
                        "or choose a --label_table."
                    )
        if lost := [f"line {row.line} ({row[table.file_column]})" for row in table.other_rows]:
            layout.warnings.append(
                f"Left out, as naming no image: {counted(len(lost), 'row')} of {table.path}, "
                f"{listing(lost, 3)}."
            )

    def _stated_split(self, table: Table, row: Row) -> str | None:
        if table.split_column is None or not (cell := row[table.split_column]):
            return None
        if split := split_named(cell):
            return split
        raise InputError(
            f"{table.path}, line {row.line}: {cell} is no split. Write train, val or test, or "
            "leave the row's label empty."
        )

    def _image(self, table: Table, row: Row, split: str | None) -> str:
        """Kaggle's `train/` and `test/` often both have a `1.png`."""
        found = self.index.find(row[table.file_column])
        if len(found) > 1:
            found = [
                path for path in found if Path(path).is_relative_to(table.path.parent)
            ] or found
            found = [path for path in found if self._split_of_folder(path) == split] or found
        if len(found) > 1:
            raise InputError(
                f"{table.path}, line {row.line}: {row[table.file_column]} could be "
                f"{' or '.join(found[:2])}. Write the folder and the ending in the table, or name "
                "the table after its split, as train.csv."
            )
        return found[0]

    def _split(self, table: Table) -> str | None:
        is_inside = table.path.is_relative_to(self.root.path)
        of_folder = self._split_of_folder(str(table.path)) if is_inside else None
        return split_named(table.path.stem) or of_folder

    def _split_of_folder(self, path: str) -> str | None:
        parents = Path(path).relative_to(self.root.path).parts[:-1]
        if self.choices.split_folders:
            places = chosen_splits(self.root, self.choices.split_folders)
            return next((s for s, node in places.items() if parents[:1] == (node.path.name,)), None)
        return next(filter(None, map(split_named, parents)), None)


def _looks_like(mark: str, classes: list[str]) -> bool:
    """Whether a mark such as `-` is plainly one more class: beside `+`, or `NA` beside `EU`."""
    if len(mark) == 1:
        return any(len(name) == 1 and not name.isalnum() for name in classes)
    are_codes = all(len(name) == 2 and name.isalpha() for name in classes)
    return len(mark) == 2 and len(classes) > 1 and are_codes


def _label_key(label: str) -> str:
    """Equal for two spellings of one label. A letter's two cases are two labels."""
    if FORMATTED_NUMBER.fullmatch(label) and (value := float(label.replace(",", "."))).is_integer():
        return str(int(value))
    return label if len(label) == 1 else class_key(label.rstrip(".") or label)


def _one_spelling_each(labels: list[str]) -> dict[str, str]:
    """For each label, the most frequent spelling of it."""
    counts = Counter(labels)
    chosen: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        key = _label_key(label)
        chosen.setdefault(key, key if key.isdecimal() else label)
    return {label: chosen[_label_key(label)] for label in counts}


def _refuse_measurements(table: Table, title: str, names: set[str], n_images: int) -> None:
    has_fractions = any(re.fullmatch(r"-?\d*[.,]\d+", name) for name in names)
    if has_fractions or len(names) > max(10, 0.9 * n_images):
        raise InputError(
            f"The column {title} of {table.path} has {len(names):,} values for "
            f"{counted(n_images, 'image')} ({listing(sorted(names), 3)}), which do not look like "
            "classes. If they are, or another column is, name it with --label_column."
        )
