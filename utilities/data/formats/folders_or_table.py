"""Deciding whether the folders or a table give the images' classes."""

from pathlib import Path

from utilities.data.formats.class_folders import AmbiguousFoldersError, read_class_folders
from utilities.data.formats.folder_names import are_containers, is_split_like
from utilities.data.formats.label_table import LABEL_HEADER
from utilities.data.formats.labelled_images import Tables
from utilities.data.formats.layout import Layout, LayoutChoices
from utilities.data.formats.segmentation import refuse_segmentation
from utilities.data.formats.tree import Node
from utilities.errors import InputError
from utilities.names import listing


def read_layout(root: Node, choices: LayoutChoices, table_paths: list[Path]) -> Layout:
    """The layout by the class folders under `root`. The tables at `table_paths` give it instead
    if `choices` ask for that, or if the folders are no classes, as `images_part_1/` is none.
    """
    tables = Tables.read(root, choices, table_paths) if table_paths else None
    problems = "".join(f" {problem}" for problem in tables.problems) if tables else ""
    if choices.asks_for_table and not (tables and tables.usable):
        raise InputError(problems.strip() or f"{root.path} has no table. Give --label_table.")
    try:
        layout = read_class_folders(root, choices)
    except AmbiguousFoldersError:
        if not (tables and tables.usable):
            raise
        layout = Layout(root.path)
    names = layout.class_names
    are_no_classes = are_containers(names) and not choices.class_folders
    if tables and tables.usable:
        if choices.asks_for_table or len(names) < 2:
            return tables.layout()
        if are_no_classes:
            layout = tables.layout()
            layout.notes.append(f"{listing(names)} are no classes, unless --class_folders says so.")
            return layout
        _compare_with_tables(layout, tables)
    elif problems and (len(names) < 2 or are_no_classes) and not choices.class_folders:
        raise InputError(
            f"{problems.strip()} The images need a table of their labels, since {root.path} has no "
            "folder for each class. If its folders are classes, pass --class_folders."
        )
    elif not names:
        raise InputError(
            f"{root.path} has no images in class folders. It should hold CLASS/IMAGE, or "
            "train/CLASS/IMAGE with any of val/ and test/ beside it, or images and a table of "
            "their labels. Check --data_dir."
        )
    elif are_no_classes and all(map(is_split_like, names)):
        raise InputError(
            f"{listing(names)} in {root.path} look like splits or parts, not classes. Give each a "
            "folder for each class, or add a table of labels; if they are classes, pass "
            "--class_folders."
        )
    elif are_no_classes:
        layout.warnings.append(f"The classes are {listing(names)}, for want of a table of labels.")
    elif problems:
        layout.notes.append(f"The classes are the folders.{problems}")
    refuse_segmentation(layout, choices)
    return layout


def _compare_with_tables(layout: Layout, tables: Tables) -> None:
    """A table beside class folders mostly repeats them, or holds other facts."""
    main = max(tables.usable, key=lambda table: table.n_images)
    hint = f"The classes are the folders. For those in {main.path}, give --label_column."
    try:
        columns = main.label_columns(None)
        by_table = {path: name for files in tables.layout().splits.values() for path, name in files}
    except InputError:
        layout.warnings.append(hint)
        return
    by_folder = (file for files in layout.splits.values() for file in files)
    pairs = {(name, by_table[path]) for path, name in by_folder if path in by_table}
    sizes = len({name for name, _ in pairs}), len({label for _, label in pairs})
    is_labels = len(columns) > 1 or columns[0] in main.columns_like(LABEL_HEADER)
    if len(pairs) > max(sizes) and is_labels and not layout.has_splits:
        raise InputError(
            f"The folders {listing(layout.class_names)} and the table {main.path} give the images "
            f"different classes. Choose with --class_folders or --label_table {main.path.name}."
        )
    (layout.notes if len(pairs) == min(sizes) else layout.warnings).append(hint)
