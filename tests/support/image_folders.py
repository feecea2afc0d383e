"""Folders of small images that all differ, with bytes that no library's version changes."""

import hashlib
from pathlib import Path
from unittest import TestCase

from utilities.data.folder.content import read_folder
from utilities.data.folder.scan import scan

ROOT = Path("mine")


def write(*patterns, count=5):
    """`a/b` is a folder of `count` images, and `a/b.ppm` is one. Those of a dog are brighter."""
    for pattern in patterns:
        names = [pattern] if "." in pattern[-5:] else [f"{pattern}/{n}.ppm" for n in range(count)]
        for name in names:
            noise = hashlib.shake_128(name.encode()).digest(8 * 8 * 3)
            level = 190 if "dog" in name.lower() else 10
            (ROOT / name).parent.mkdir(parents=True, exist_ok=True)
            (ROOT / name).write_bytes(b"P6 8 8 255\n" + bytes(level + v % 50 for v in noise))


def each(outer, inner="cat dog"):
    return [f"{one}/{other}" for one in outer.split() for other in inner.split()]


def labels_by_split(folder):
    return {
        split: {str(Path(path).relative_to(ROOT)): name for path, name in files}
        for split, files in folder.splits.items()
    }


def read_with_notices(**options):
    """The folder's content, and all that reading it logs."""
    with TestCase().assertLogs("prunelab") as logs:
        content = read_folder(scan(ROOT), **options)
    return content, "\n".join(logs.output)
